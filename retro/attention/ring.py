"""The context of context parallelism. Every rank is given whole sequences, and runs its pieces."""

from collections.abc import Callable

import torch
from torch import Tensor

from retro.attention.context import Context, Neighbors, Projections, positions_of
from retro.attention.ring_attention import ring_attention
from retro.config import RetroConfig
from retro.ops import chunks
from retro.ops.attention import AttentionParams
from retro.ops.masks import PADDING
from retro.ops.tensors import to_device
from retro.parallel.groups import Group
from retro.parallel.zigzag import from_previous_pieces, join_pieces, own_pieces


class RingContext(Context):
    """This rank's two pieces of sequences whose positions have the ids `documents` [b, n]."""

    def __init__(
        self, config: RetroConfig, group: Group, documents: Tensor, device: torch.device
    ) -> None:
        positions = positions_of(config, to_device(documents, device))
        super().__init__(config, own_pieces(positions, group))
        self._group, self._documents = group, documents.cpu()

    def shard(self, x: Tensor) -> Tensor:
        return own_pieces(x, self._group)

    def gather(self, x: Tensor) -> Tensor:
        return join_pieces(x, self._group)

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams
    ) -> Tensor:
        return ring_attention(
            query, key, value, self._group, params, is_causal=True, documents=self._documents
        )


class RingNeighbors(Neighbors):
    """Encodes only this rank's chunks of the neighbours `ids` [b, n // m, r, l].

    A piece's first m - 1 positions read the chunk before it. So each piece has a leading window,
    whose projections come from the rank that encoded that chunk.
    """

    def __init__(
        self, config: RetroConfig, group: Group, tokens: Tensor, documents: Tensor, ids: Tensor
    ) -> None:
        self._group, self._rows, self._chunk_size = group, len(tokens), config.chunk_size
        self._piece_length = tokens.shape[1] // (2 * group.size)
        own_documents = own_pieces(documents, group)
        self.new_ids = own_pieces(ids, group).flatten(0, 1)
        self.chunk_is_token = chunks.to_chunks(own_documents, config.chunk_size) != PADDING
        super().__init__(
            config,
            self._of_windows(ids, config.pad_id),
            self._of_windows(tokens.unflatten(1, (-1, config.chunk_size)), config.pad_id),
            self._of_windows(chunks.chunk_owners(documents, config.chunk_size), PADDING),
            self.to_windows(own_documents, PADDING),
            torch.arange(config.chunk_size, device=tokens.device),
            self.to_windows(own_pieces(chunks.recent_tokens(tokens, documents), group)),
        )

    def _of_windows(self, x: Tensor, fill: int) -> Tensor:
        """From an entry for each chunk, [b, n // m, ...], those of the windows: [w, ...]."""
        previous = chunks.pad_positions(x[:, :-1], 1, 0, fill)
        own, previous = (own_pieces(y, self._group).unflatten(1, (2, -1)) for y in (x, previous))
        return torch.cat([previous[:, :, :1], own], 2).flatten(0, 2)

    def projections(self, layer: int, project: Callable[[], Projections]) -> Projections:
        own = [x.unflatten(0, (self._rows, 2, -1)) for x in project()]
        last = torch.stack([x[:, :, -1] for x in own], 2)
        leading = from_previous_pieces(last, self._group).split(1, 2)
        return tuple(torch.cat(pair, 2).flatten(0, 2) for pair in zip(leading, own, strict=True))

    def to_windows(self, x: Tensor, fill: int = 0) -> Tensor:
        pieces = x.reshape(-1, self._piece_length, *x.shape[2:])
        led = chunks.pad_positions(pieces, self._chunk_size, 0, fill)
        return chunks.to_windows(led, self._chunk_size, fill)

    def from_windows(self, x: Tensor) -> Tensor:
        led = chunks.from_windows(x, self._chunk_size + self._piece_length)
        return led[:, self._chunk_size :].reshape(self._rows, -1, *x.shape[2:])
