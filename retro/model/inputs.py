"""Checks on what a caller passes to the model."""

import torch
from torch import Tensor

from retro.config import IGNORED, ParallelConfig, RetroConfig
from retro.errors import RetroError


def check_inputs(
    config: RetroConfig,
    layout: ParallelConfig,
    input_ids: Tensor,
    neighbor_ids: Tensor | None,
    targets: Tensor | None,
    document_ids: Tensor | None,
) -> None:
    shape = list(input_ids.shape)
    if len(shape) != 2 or 0 in shape:
        raise RetroError(f"input_ids has shape {shape}; give [batch, length], neither empty")
    for name, tensor in (("targets", targets), ("document_ids", document_ids)):
        if tensor is not None and list(tensor.shape) != shape:
            raise RetroError(f"{name} has shape {list(tensor.shape)}; give input_ids' {shape}")
    leading = [shape[0], shape[1] // config.chunk_size]
    if neighbor_ids is not None and (
        neighbor_ids.ndim != 4 or list(neighbor_ids.shape[:2]) != leading
    ):
        raise RetroError(
            f"neighbor_ids has shape {list(neighbor_ids.shape)}; for input_ids {shape} and chunks "
            f"of {config.chunk_size}, give [{leading[0]}, {leading[1]}, neighbours, tokens]"
        )
    if layout.size > 1:
        layout.check_length(config, "the length of input_ids", shape[1])
        layout.check_neighbor_length(0 if neighbor_ids is None else neighbor_ids.shape[-1])
    for name, ids in (("input_ids", input_ids), ("neighbor_ids", neighbor_ids)):
        if ids is not None:
            check_length(config, name, ids.shape[-1])
            _check_range(config, name, ids)
    if targets is not None:
        _check_range(config, "targets", targets * (targets != IGNORED))


def check_length(config: RetroConfig, name: str, length: int) -> None:
    if 0 < config.learned_positions < length:
        raise RetroError(
            f"{name} has {length} tokens, and the model has learned {config.learned_positions} "
            "positions; shorten it"
        )
    if 0 < (config.attention_window or 0) < length:
        raise RetroError(
            f"{name} has {length} tokens, and past its sliding window of {config.attention_window} "
            "the model would compute differently here; shorten it"
        )


def _check_range(config: RetroConfig, name: str, ids: Tensor) -> None:
    check_ids(name, ids * (ids != config.pad_id), config.vocab_size)


def check_ids(name: str, ids: Tensor, vocab_size: int) -> None:
    """A sharded embedding would take a stray id for another rank's, and say nothing."""
    is_valid = ((ids >= 0) & (ids < vocab_size)).all()
    message = f"{name} holds ids outside the vocabulary; use the model's own tokenizer"
    if torch.compiler.is_compiling() or not ids.is_cpu:
        torch._assert_async(is_valid, message)  # reading the answer would stall the device
    elif not is_valid:
        raise RetroError(message)
