"""Contexts whose keys all come from the pass itself: training, scoring and the encoder."""

import torch
from torch import Tensor

from retro.attention.context import Context, Neighbors, positions_of
from retro.config import RetroConfig
from retro.ops import chunks
from retro.ops.attention import AttentionMetadata, AttentionParams
from retro.ops.backends import backend_for
from retro.ops.masks import PADDING


class LocalNeighbors(Neighbors):
    """The neighbours `ids` [b, n // m, r, l] of whole sequences."""

    def __init__(self, config: RetroConfig, tokens: Tensor, documents: Tensor, ids: Tensor) -> None:
        self._length = tokens.shape[1]
        self.new_ids = ids.flatten(0, 1)
        self.chunk_is_token = chunks.to_chunks(documents, config.chunk_size) != PADDING
        super().__init__(
            config,
            self.new_ids,
            chunks.to_chunks(tokens, config.chunk_size),
            chunks.chunk_owners(documents, config.chunk_size).flatten(),
            chunks.to_windows(documents, config.chunk_size, fill=PADDING),
            torch.arange(config.chunk_size, device=tokens.device),
            chunks.to_windows(chunks.recent_tokens(tokens, documents), config.chunk_size),
        )

    def to_windows(self, x: Tensor) -> Tensor:
        return chunks.to_windows(x, self._chunk_size)

    def from_windows(self, x: Tensor) -> Tensor:
        return chunks.from_windows(x, self._length)


class LocalContext(Context):
    """Whole sequences, whose documents lie as `metadata` says."""

    def __init__(
        self, config: RetroConfig, metadata: AttentionMetadata, training: bool = False
    ) -> None:
        super().__init__(config, positions_of(config, metadata.documents))
        self.metadata, self._training = metadata, training

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams
    ) -> Tensor:
        backend = backend_for(query, self._training)
        return backend.causal_attention(query, key, value, self.metadata, params)


class EncoderContext(Context):
    """Neighbours, whose tokens are `is_token` [c * r, l]. Each sees all of itself, and no other."""

    def __init__(self, config: RetroConfig, is_token: Tensor, rotary_size: int) -> None:
        super().__init__(
            config, torch.arange(is_token.shape[1], device=is_token.device), rotary_size
        )
        self._real = is_token

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams
    ) -> Tensor:
        return backend_for(query).masked_attention(query, key, value, self._real, None, params)
