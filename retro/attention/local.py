"""Contexts whose keys all come from the pass itself: training, scoring and the encoder."""

from collections.abc import Callable

import torch
from torch import Tensor

from retro.attention.context import Context, KeysAndValues, Neighbors, rotation_for
from retro.config import RetroConfig
from retro.ops import chunks
from retro.ops.attention import attention
from retro.ops.causal import causal_attention
from retro.ops.masks import PADDING


class LocalNeighbors(Neighbors):
    """The neighbours `ids` [b, n // m, r, l] of whole sequences."""

    def __init__(self, config: RetroConfig, tokens: Tensor, documents: Tensor, ids: Tensor) -> None:
        self._chunk_size, self._length = config.chunk_size, tokens.shape[1]
        retrieving = chunks.to_chunks(documents, config.chunk_size)
        self.new_ids = ids.flatten(0, 1)
        self.new_real_context = retrieving != PADDING
        super().__init__(
            config,
            self.new_ids,
            retrieving,
            chunks.to_windows(documents, config.chunk_size, fill=PADDING),
            torch.arange(config.chunk_size, device=tokens.device),
            self.to_windows(chunks.recent_tokens(tokens, documents)),
        )

    def chunk_states(self, states: Tensor) -> Tensor:
        return chunks.to_chunks(states, self._chunk_size)

    def keys_and_values(self, layer: int, project: Callable[[], KeysAndValues]) -> KeysAndValues:
        return project()

    def to_windows(self, x: Tensor) -> Tensor:
        return chunks.to_windows(x, self._chunk_size)

    def from_windows(self, x: Tensor) -> Tensor:
        return chunks.from_windows(x, self._length)


class LocalContext(Context):
    """Whole sequences, whose positions have the document ids `documents` [b, n]."""

    def __init__(self, config: RetroConfig, documents: Tensor, neighbors: Neighbors | None) -> None:
        positions = torch.arange(documents.shape[1], device=documents.device)
        self.rotation = rotation_for(config, positions)
        self.neighbors = neighbors
        self._documents = documents.cpu()

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return causal_attention(query, key, value, self._documents)


class EncoderContext(Context):
    """Neighbours, whose tokens are `real` [c * r, l], and their chunks: `real_context` [c, m]."""

    def __init__(self, config: RetroConfig, real: Tensor, real_context: Tensor) -> None:
        self.rotation = rotation_for(config, torch.arange(real.shape[1], device=real.device))
        self.context_rotation = rotation_for(
            config, torch.arange(real_context.shape[1], device=real.device)
        )
        self.real, self.real_context = real, real_context

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return attention(query, key, value, self.real)
