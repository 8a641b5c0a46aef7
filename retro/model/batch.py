"""The arguments of a pass over whole sequences, made ready on the model's device."""

import torch
from torch import Tensor

from retro.attention.context import Context
from retro.attention.local import LocalContext, LocalNeighbors
from retro.attention.ring import RingContext, RingNeighbors
from retro.config import IGNORED, RetroConfig
from retro.ops import masks
from retro.ops.attention import AttentionMetadata
from retro.ops.tensors import to_device
from retro.parallel.groups import Group


def documents_of(config: RetroConfig, input_ids: Tensor, given: Tensor | None = None) -> Tensor:
    """Return each position's document number [b, n], or `masks.PADDING`."""
    if given is not None:
        return (given.long() - given.min()).masked_fill(input_ids == config.pad_id, masks.PADDING)
    eos_id = config.eos_id if config.eos_separates_documents else None
    return masks.document_ids(input_ids, config.pad_id, eos_id)


def count_targets(config: RetroConfig, input_ids: Tensor, targets: Tensor) -> int:
    """Return how many of `targets` count towards the loss, as `Batch.counted` decides."""
    is_real = (targets != config.pad_id) & (input_ids != config.pad_id)
    return int((is_real & (targets != IGNORED)).sum())


class Batch:
    """Sequences [b, n], which context parallelism cuts over the `ring`.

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
        self.ids = self.context.own(self._tokens)  # this rank's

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
        is_real = (targets != self._config.pad_id) & (self._documents != masks.PADDING)
        return targets.where(is_real, IGNORED)
