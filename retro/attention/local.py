"""Contexts whose keys all come from the pass itself: training, scoring and the encoder."""

import torch
from torch import Tensor

from retro.attention.context import Context, Neighbors, positions_of
from retro.config import RetroConfig
from retro.ops import chunks
from retro.ops.attention import attention
from retro.ops.causal import causal_attention
from retro.ops.masks import PADDING
from retro.ops.rotary import rotation_for


class LocalNeighbors(Neighbors):
    """The neighbours `ids` [b, n // m, r, l] of whole sequences."""

    def __init__(self, config: RetroConfig, tokens: Tensor, documents: Tensor, ids: Tensor) -> None:
        self._length = tokens.shape[1]
        self.new_ids = ids.flatten(0, 1)
        self.new_real_context = chunks.to_chunks(documents, config.chunk_size) != PADDING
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
    """Whole sequences, whose positions have the document ids `documents` [b, n]."""

    def __init__(
        self,
        config: RetroConfig,
        documents: Tensor,
        neighbors: Neighbors | None,
        trains: bool = False,
    ) -> None:
        super().__init__(config, positions_of(config, documents))
        self.neighbors, self._trains = neighbors, trains
        self._documents = documents.cpu()

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, dropout: float
    ) -> Tensor:
        return causal_attention(query, key, value, self._documents, dropout, self._trains)


class EncoderContext(Context):
    """Neighbours, whose tokens are `real` [c * r, l], and their chunks: `real_context` [c, m]."""

    def __init__(self, config: RetroConfig, real: Tensor, real_context: Tensor) -> None:
        super().__init__(config, torch.arange(real.shape[1], device=real.device))
        self.context_rotation = rotation_for(
            config, torch.arange(real_context.shape[1], device=real.device)
        )
        self.real, self.real_context = real, real_context

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, dropout: float
    ) -> Tensor:
        return attention(query, key, value, self.real, dropout=dropout)
