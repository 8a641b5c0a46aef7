"""The Triton kernels: those of the `Kernels` protocol, and window attention."""

from retro.ops.backends.cuda.kernels.logsumexp import logsumexp, logsumexp_backward
from retro.ops.backends.cuda.kernels.paged_attention import paged_attention
from retro.ops.backends.cuda.kernels.rotary import rotate
from retro.ops.backends.cuda.kernels.sample import sample
from retro.ops.backends.cuda.kernels.softmax import softmax, softmax_backward
from retro.ops.backends.cuda.kernels.window_attention import (
    window_attention,
    window_attention_backward,
)

__all__ = [
    "logsumexp",
    "logsumexp_backward",
    "paged_attention",
    "rotate",
    "sample",
    "softmax",
    "softmax_backward",
    "window_attention",
    "window_attention_backward",
]
