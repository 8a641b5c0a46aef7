"""The Triton kernels, as a `retro.ops.kernels.Kernels`."""

from retro.ops.backends.cuda.kernels.log_sum_exp import log_sum_exp, log_sum_exp_backward
from retro.ops.backends.cuda.kernels.paged_attention import paged_attention
from retro.ops.backends.cuda.kernels.rotary import rotate
from retro.ops.backends.cuda.kernels.softmax import softmax, softmax_backward

__all__ = [
    "NAME",
    "log_sum_exp",
    "log_sum_exp_backward",
    "paged_attention",
    "rotate",
    "softmax",
    "softmax_backward",
]

NAME = "Triton"
