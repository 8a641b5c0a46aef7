"""Contexts whose keys all come from the pass itself: training, scoring and the encoder."""

import torch
from torch import Tensor

from retro.attention.context import (
    AttentionContext,
    ChunkLayout,
    WindowText,
    long_rows,
    positions_of,
)
from retro.config import RetroConfig
from retro.ops import chunks
from retro.ops.attention import AttentionMetadata, AttentionParams
from retro.ops.backends import backend_for
from retro.ops.masks import PADDING, continues_document


class LocalContext(AttentionContext):
    """Whole sequences, in which a position sees its own document up to itself."""

    def __init__(
        self, config: RetroConfig, metadata: AttentionMetadata, training: bool = False
    ) -> None:
        documents = metadata.documents
        super().__init__(config, positions_of(config, documents), long_rows(config, documents))
        self._metadata, self._training = metadata, training
        if config.key_offset:
            self._has_previous = continues_document(documents)[..., None, None]

    def previous(self, layer: int, x: Tensor) -> Tensor:
        return x.roll(1, dims=1) * self._has_previous

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams
    ) -> Tensor:
        backend = backend_for(query, self._training)
        return backend.causal_attention(query, key, value, self._metadata, params)


class LocalChunkLayout(ChunkLayout):
    """One window for each complete chunk of the whole sequences `tokens` [b, n].

    Neighbours are given as [b, n // m, r, l].
    """

    def __init__(self, chunk_size: int, tokens: Tensor, documents: Tensor) -> None:
        super().__init__(chunk_size)
        self._length = tokens.shape[1]
        self.chunk_is_token = chunks.to_chunks(documents, chunk_size) != PADDING
        self.text = WindowText(
            chunks=chunks.to_chunks(tokens, chunk_size),
            owners=chunks.chunk_owners(documents, chunk_size).flatten(),
            documents=chunks.to_windows(documents, chunk_size, fill=PADDING),
            offsets=torch.arange(chunk_size, device=tokens.device),
            recent=chunks.to_windows(chunks.recent_tokens(tokens, documents), chunk_size),
        )

    def select_ids(self, neighbor_ids: Tensor) -> tuple[Tensor, Tensor]:
        ids = neighbor_ids.flatten(0, 1)
        return ids, ids

    def to_windows(self, x: Tensor) -> Tensor:
        return chunks.to_windows(x, self.chunk_size)

    def from_windows(self, x: Tensor) -> Tensor:
        return chunks.from_windows(x, self._length)


class EncoderContext(AttentionContext):
    """One neighbour in each row, whose tokens all see each other.

    `is_token` [c * r, l] is false at padding.
    """

    def __init__(self, config: RetroConfig, is_token: Tensor, rotary_size: int) -> None:
        positions = torch.arange(is_token.shape[1], device=is_token.device)
        super().__init__(config, positions, rotary_size=rotary_size)
        self._is_token = is_token

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams
    ) -> Tensor:
        return backend_for(query).masked_attention(query, key, value, self._is_token, None, params)
