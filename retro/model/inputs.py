"""Turning the model's inputs into a context and neighbours on its device, and checking them."""

import torch
from torch import Tensor

from retro.attention.context import AttentionContext, ChunkLayout, Neighbors
from retro.attention.local import LocalChunkLayout, LocalContext
from retro.attention.ring import RingChunkLayout, RingContext
from retro.config import IGNORED, ParallelConfig, RetroConfig
from retro.errors import RetroError
from retro.model.cross_attention import cross_attention_class
from retro.model.suffix_head import Continuations
from retro.ops import masks
from retro.ops.attention import AttentionMetadata
from retro.ops.chunks import match_lengths, shared_pairs
from retro.ops.rotary import rotation_for
from retro.ops.tensors import to_device
from retro.parallel.groups import Group


class Batch:
    """Whole sequences [b, n] on the model's device, and the `context` for a pass over them.

    `ids` are the tokens that this rank computes: all of them, unless context parallelism splits
    them over the `ring`. Documents are worked out before the copy to the device, so inputs on the
    host never wait for a GPU.
    """

    context: AttentionContext
    continuations: Continuations | None = None  # of the positions in `ids`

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
        self.ids = self.context.shard(self._tokens)

    def set_neighbors(self, neighbor_ids: Tensor | None) -> None:
        """Give the context the neighbours [b, n // m, r, l] to read, or none."""
        config = self._config
        self.context.neighbors = None
        if neighbor_ids is None or not config.reads_neighbors or not neighbor_ids.numel():
            return
        layout: ChunkLayout
        if self._ring.size > 1:
            layout = RingChunkLayout(config, self._ring, self._tokens, self._documents)
        else:
            layout = LocalChunkLayout(config.chunk_size, self._tokens, self._documents)
        neighbor_ids = to_device(neighbor_ids, self._device).long()
        self.context.neighbors = build_neighbors(config, layout, neighbor_ids)

    def set_suffix_matches(self, suffix_matches: Tensor | None) -> None:
        """Give the suffix head the look-ups [b, n, k, 7] to read, or none."""
        self.continuations = None
        if suffix_matches is None or not self._config.suffix_head:
            return
        shape = [*self._tokens.shape, len(Continuations._fields)]
        given = list(suffix_matches.shape)
        if given[:2] + given[3:] != shape or not given[2] or suffix_matches.is_floating_point():
            raise RetroError(
                f"suffix_matches has shape {given} and dtype {suffix_matches.dtype}; give integers "
                f"[{shape[0]}, {shape[1]}, any, {shape[2]}], as `Database.model_inputs` does"
            )
        check_ids("suffix_matches", suffix_matches[..., 0], self._config.vocab_size)
        matches = self.context.shard(to_device(suffix_matches, self._device))
        self.continuations = Continuations(*matches.unbind(-1))

    def counted(self, targets: Tensor) -> Tensor:
        """Return `targets` [b, n], with `IGNORED` for padding and for what follows padding."""
        targets = to_device(targets, self._device).long()
        is_counted = (targets != self._config.pad_id) & (self._documents != masks.PADDING)
        return targets.where(is_counted, IGNORED)


def count_targets(config: RetroConfig, input_ids: Tensor, targets: Tensor) -> int:
    """Return how many of `targets` count towards the loss, as `Batch.counted` decides."""
    is_counted = (targets != config.pad_id) & (input_ids != config.pad_id) & (targets != IGNORED)
    return int(is_counted.sum())


def documents_of(config: RetroConfig, input_ids: Tensor, given: Tensor | None = None) -> Tensor:
    """Return each position's document id [b, n], or `masks.PADDING`.

    They follow the `given` ids, or else the end-of-text tokens.
    """
    if given is not None:
        return (given.long() - given.min()).masked_fill(input_ids == config.pad_id, masks.PADDING)
    eos_id = config.eos_id if config.eos_separates_documents else None
    return masks.document_ids(input_ids, config.pad_id, eos_id)


def build_neighbors(config: RetroConfig, layout: ChunkLayout, neighbor_ids: Tensor) -> Neighbors:
    """Work out the masks and match features that all cross-attention layers of a pass share.

    `neighbor_ids` has the shape that the `layout` takes.
    """
    ids, new_ids = layout.select_ids(neighbor_ids)
    text, is_token = layout.text, ids != config.pad_id
    flat_is_token, owners = is_token.flatten(1), text.owners[:, None]
    may_read = (text.documents == owners) & (owners != masks.PADDING)

    match = overlap = None
    uses_matches = cross_attention_class(config).uses_matches
    if uses_matches or config.match_bias or config.copy_head:
        match = match_lengths(text.recent, ids, is_token)
    if uses_matches:
        overlap = shared_pairs(text.chunks, ids, is_token)
    return Neighbors(
        layout=layout,
        new_ids=new_ids,
        tokens=(ids * is_token).flatten(1),
        is_token=flat_is_token,
        ranks=torch.arange(flat_is_token.shape[1], device=ids.device) // ids.shape[-1],
        reads=may_read & flat_is_token.any(-1, keepdim=True),
        query_rotation=rotation_for(config, text.offsets),
        match=match,
        overlap=overlap,
    )


def check_inputs(
    config: RetroConfig,
    parallel: ParallelConfig,
    input_ids: Tensor,
    neighbor_ids: Tensor | None,
    targets: Tensor | None,
    document_ids: Tensor | None,
) -> None:
    """Refuse arguments of `RetroModel.forward` with a wrong shape, length or id."""
    shape = list(input_ids.shape)
    if len(shape) != 2 or 0 in shape:
        raise RetroError(f"input_ids has shape {shape}; give [batch, length], neither empty")
    for name, tensor in (("targets", targets), ("document_ids", document_ids)):
        if tensor is not None and list(tensor.shape) != shape:
            raise RetroError(f"{name} has shape {list(tensor.shape)}; give input_ids' {shape}")
    if parallel.size > 1:
        parallel.check_length(config, "the length of input_ids", shape[1])
    check_length(config, "input_ids", shape[1])
    _check_tokens(config, "input_ids", input_ids)

    if neighbor_ids is not None:
        rows, chunks = shape[0], shape[1] // config.chunk_size
        if neighbor_ids.ndim != 4 or neighbor_ids.shape[:2] != (rows, chunks):
            raise RetroError(
                f"neighbor_ids has shape {list(neighbor_ids.shape)}; for input_ids {shape} and "
                f"chunks of {config.chunk_size}, give [{rows}, {chunks}, neighbours, tokens]"
            )
        if parallel.size > 1:
            parallel.check_neighbor_length(neighbor_ids.shape[-1])
        check_length(config, "neighbor_ids", neighbor_ids.shape[-1])
        _check_tokens(config, "neighbor_ids", neighbor_ids)
    if targets is not None:
        _check_tokens(config, "targets", targets.where(targets != IGNORED, 0))


def check_length(config: RetroConfig, name: str, length: int) -> None:
    """Refuse a sequence that is longer than the model's learned positions."""
    if config.learned_positions and length > config.learned_positions:
        raise RetroError(
            f"{name} has {length} tokens, and the model has learned {config.learned_positions} "
            "positions; shorten it"
        )


def _check_tokens(config: RetroConfig, name: str, ids: Tensor) -> None:
    check_ids(name, ids.where(ids != config.pad_id, 0), config.vocab_size)


def check_ids(name: str, ids: Tensor, vocab_size: int) -> None:
    """Refuse ids outside the vocabulary, which a sharded embedding would silently accept."""
    is_valid = ((ids >= 0) & (ids < vocab_size)).all()
    message = f"{name} holds ids outside the vocabulary; use the model's own tokenizer"
    if torch.compiler.is_compiling() or not ids.is_cpu:
        torch._assert_async(is_valid, message)  # reading the answer would stall the device
    elif not is_valid:
        raise RetroError(message)
