"""Checking the model's inputs, and making them ready on its device."""

import torch
from torch import Tensor

from retro.attention.context import Context
from retro.attention.local import LocalContext, LocalNeighbors
from retro.attention.ring import RingContext, RingNeighbors
from retro.config import IGNORED, ParallelConfig, RetroConfig
from retro.errors import RetroError
from retro.ops import masks
from retro.ops.attention import AttentionMetadata
from retro.ops.tensors import to_device
from retro.parallel.groups import Group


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


def documents_of(config: RetroConfig, input_ids: Tensor, given: Tensor | None = None) -> Tensor:
    """Return each position's document number [b, n], or `masks.PADDING`."""
    if given is not None:
        return (given.long() - given.min()).masked_fill(input_ids == config.pad_id, masks.PADDING)
    eos_id = config.eos_id if config.eos_separates_documents else None
    return masks.document_ids(input_ids, config.pad_id, eos_id)


def count_targets(config: RetroConfig, input_ids: Tensor, targets: Tensor) -> int:
    """Return how many of `targets` count towards the loss, as `Batch.counted` decides."""
    is_token = (targets != config.pad_id) & (input_ids != config.pad_id)
    return int((is_token & (targets != IGNORED)).sum())


class Batch:
    """Whole sequences [b, n], which context parallelism cuts over the `ring`.

    Attention is laid out on the host. So inputs that come from there cost no wait for the device.
    """

    context: Context

    def __init__(
        self,
        config: RetroConfig,
        ring: Group,
        device: torch.device,
        input_ids: Tensor,
        document_ids: Tensor | None,
        training: bool,
    ) -> None:
        self._config, self._ring, self._device = config, ring, device
        documents = documents_of(config, input_ids.long(), document_ids)
        if ring.size > 1:
            self._documents = to_device(documents, device)
            self.context = RingContext(config, ring, documents, device)
        else:
            metadata = AttentionMetadata.of(documents, device)
            self._documents = metadata.documents
            self.context = LocalContext(config, metadata, training)
        self._tokens = to_device(input_ids, device).long()
        self.ids = self.context.shard(self._tokens)  # this rank's

    def set_neighbors(self, neighbor_ids: Tensor | None) -> None:
        """Give the context the neighbours [b, n // m, r, l] to read, or none."""
        config, self.context.neighbors = self._config, None
        if neighbor_ids is None or not (config.retrieves and neighbor_ids.numel()):
            return
        text = self._tokens, self._documents, to_device(neighbor_ids, self._device).long()
        if self._ring.size > 1:
            self.context.neighbors = RingNeighbors(config, self._ring, *text)
        else:
            self.context.neighbors = LocalNeighbors(config, *text)

    def counted(self, targets: Tensor) -> Tensor:
        """Return `targets` [b, n], with `IGNORED` for padding and for what follows padding."""
        targets = to_device(targets, self._device).long()
        is_token = (targets != self._config.pad_id) & (self._documents != masks.PADDING)
        return targets.where(is_token, IGNORED)
