"""Context parallelism: every rank is given whole sequences, and computes two pieces of each.

`parallel/zigzag.py` says which pieces those are.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from retro.attention.context import (
    AttentionContext,
    ChunkLayout,
    Projections,
    WindowText,
    long_rows,
    positions_of,
)
from retro.attention.ring_attention import ring_attention
from retro.config import RetroConfig
from retro.ops import chunks
from retro.ops.attention import AttentionParams
from retro.ops.masks import PADDING, continues_document
from retro.ops.tensors import to_device
from retro.parallel.groups import Group
from retro.parallel.zigzag import from_previous_pieces, zigzag_gather, zigzag_split


class RingContext(AttentionContext):
    """This rank's two pieces of the sequences whose document ids are `documents` [b, n]."""

    def __init__(
        self, config: RetroConfig, group: Group, documents: Tensor, device: torch.device
    ) -> None:
        on_device = to_device(documents, device)
        positions = zigzag_split(positions_of(config, on_device), group)
        super().__init__(config, positions, long_rows(config, on_device))
        self._group, self._documents = group, documents.cpu()
        if config.key_offset:
            has_previous = to_device(continues_document(documents), device)
            self._has_previous = self.shard(has_previous)[..., None, None]

    def previous(self, layer: int, x: Tensor) -> Tensor:
        pieces = x.unflatten(1, (2, -1))
        leading = from_previous_pieces(pieces[:, :, -1], self._group)
        shifted = torch.cat([leading[:, :, None], pieces[:, :, :-1]], dim=2)
        return shifted.flatten(1, 2) * self._has_previous

    def shard(self, x: Tensor) -> Tensor:
        return zigzag_split(x, self._group)

    def gather(self, x: Tensor) -> Tensor:
        return zigzag_gather(x, self._group)

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams
    ) -> Tensor:
        return ring_attention(
            query, key, value, self._group, params, is_causal=True, documents=self._documents
        )


class RingChunkLayout(ChunkLayout):
    """The windows of this rank's two pieces of the whole sequences `tokens` [b, n].

    Neighbours are given as [b, n // m, r, l], and a rank encodes only those of its own chunks. But
    a piece's first m - 1 positions read the chunk before the piece. So each piece has a leading
    window, whose projections come from the rank that encoded that chunk.
    """

    def __init__(
        self, config: RetroConfig, group: Group, tokens: Tensor, documents: Tensor
    ) -> None:
        size = config.chunk_size
        super().__init__(size)
        self._group, self._rows, self._pad_id = group, len(tokens), config.pad_id
        self._piece_length = tokens.shape[1] // (2 * group.size)
        local_documents = zigzag_split(documents, group)
        self.chunk_is_token = chunks.to_chunks(local_documents, size) != PADDING
        self.text = WindowText(
            chunks=self._for_each_window(tokens.unflatten(1, (-1, size)), config.pad_id),
            owners=self._for_each_window(chunks.chunk_owners(documents, size), PADDING),
            documents=self.to_windows(local_documents, PADDING),
            offsets=torch.arange(size, device=tokens.device),
            recent=self.to_windows(zigzag_split(chunks.recent_tokens(tokens, documents), group)),
        )

    def select_ids(self, neighbor_ids: Tensor) -> tuple[Tensor, Tensor]:
        new_ids = zigzag_split(neighbor_ids, self._group).flatten(0, 1)
        return self._for_each_window(neighbor_ids, self._pad_id), new_ids

    def to_windows(self, x: Tensor, fill: int = 0) -> Tensor:
        pieces = x.reshape(-1, self._piece_length, *x.shape[2:])
        # A chunk of filling before each piece gives it its leading window.
        padded = chunks.pad_positions(pieces, self.chunk_size, 0, fill)
        return chunks.to_windows(padded, self.chunk_size, fill)

    def from_windows(self, x: Tensor) -> Tensor:
        padded = chunks.from_windows(x, self.chunk_size + self._piece_length)
        return padded[:, self.chunk_size :].reshape(self._rows, -1, *x.shape[2:])

    def update_projections(self, layer: int, project: Callable[[], Projections]) -> Projections:
        local = [x.unflatten(0, (self._rows, 2, -1)) for x in project()]  # [b, piece, chunk, ...]
        last_chunks = torch.stack([x[:, :, -1] for x in local], 2)
        leading = from_previous_pieces(last_chunks, self._group).split(1, 2)
        return tuple(torch.cat(pair, 2).flatten(0, 2) for pair in zip(leading, local, strict=True))

    def _for_each_window(self, x: Tensor, fill: int) -> Tensor:
        """Give each window its chunk's entry of `x` [b, n // m, ...]. Returns [w, ...]."""
        previous = chunks.pad_positions(x[:, :-1], 1, 0, fill)
        leading = zigzag_split(previous, self._group).unflatten(1, (2, -1))[:, :, :1]
        local = zigzag_split(x, self._group).unflatten(1, (2, -1))
        return torch.cat([leading, local], 2).flatten(0, 2)
