"""What the layers ask of a context.

Shapes: b rows of n positions; c chunks of m tokens whose r neighbours of l tokens are encoded in
this pass; w windows of s positions, each reading the k = r * l neighbour tokens of one chunk.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from retro.config import RetroConfig
from retro.ops.attention import AttentionParams
from retro.ops.chunks import match_lengths, shared_pairs, to_chunks
from retro.ops.masks import PADDING, document_positions
from retro.ops.rotary import Rotation, rotation_for

Projections = tuple[Tensor, ...]  # of neighbour tokens: keys, if a layer has any, and values


class CrossStates(NamedTuple):
    """What cross-attention makes its keys and values from.

    The decoder reads encoded neighbours [c, r, l, width], and the encoder the decoder's states for
    their chunks, [c, m, width].
    """

    states: Tensor
    mask: Tensor  # [c, r, l] or [c, m]: false at padding
    rotation: Rotation  # of the keys
    rows: Tensor | None = None  # if given, `states` is a table and these [c, r, l] index it


def positions_of(config: RetroConfig, documents: Tensor) -> Tensor:
    """For whole sequences with the ids `documents` [b, n]: [b, n], or [1, n] for every row."""
    if config.positions_restart:
        return document_positions(documents)
    return torch.arange(documents.shape[1], device=documents.device)[None]


class Context(ABC):
    """The positions of one forward pass through a stack, and the keys that they may see."""

    neighbors: "Neighbors | None" = None

    def __init__(
        self, config: RetroConfig, positions: Tensor, rotary_size: int | None = None
    ) -> None:
        self.positions = positions  # [b or 1, n], or [n]
        self.rotation = rotation_for(config, positions, rotary_size)

    def shard(self, x: Tensor) -> Tensor:
        """From whole sequences [b, length, ...], the positions of this pass."""
        return x

    def gather(self, x: Tensor) -> Tensor:
        """The inverse of `own`."""
        return x

    @abstractmethod
    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams
    ) -> Tensor:
        """Self-attention: [b, n, heads, size] over these [b, n, kv heads, size] and any earlier."""


class Neighbors(ABC):
    """The retrieved passages of one forward pass, and which positions read which of them."""

    new_ids: Tensor  # [c, r, l]: the neighbours to encode now
    chunk_is_token: Tensor  # [c, m]: the real tokens of the chunks that retrieved them
    is_cached = False

    def __init__(
        self,
        config: RetroConfig,
        ids: Tensor,
        chunks: Tensor,
        owners: Tensor,
        reading_documents: Tensor,
        slots: Tensor,
        recent: Tensor,
    ) -> None:
        """Describe the windows.

        `ids` [w, r, l] are the neighbours of their `chunks` [w, m], which the documents `owners`
        [w] may read. Their positions have `reading_documents` [w, s], lie at `slots` [s] or [w, s]
        of the window, and follow the tokens `recent` [w, s, MAX_MATCH].
        """
        self._config, self._chunk_size = config, config.chunk_size
        is_token = ids != config.pad_id
        owner = owners[:, None]
        self.tokens = (ids * is_token).flatten(1)  # [w, k], with 0 for padding
        self.is_token = is_token.flatten(1)  # [w, k]
        self.ranks = torch.arange(self.is_token.shape[1], device=ids.device) // ids.shape[-1]  # [k]
        self.reads = (  # [w, s]
            (reading_documents == owner) & (owner != PADDING) & self.is_token.any(-1, keepdim=True)
        )
        wants_matches = config.match_bias or config.match_attention or config.copy_head
        self.match = match_lengths(recent, ids, is_token) if wants_matches else None  # [w, s, k]
        self.overlap = (
            shared_pairs(chunks, ids, is_token) if config.match_attention else None
        )  # [w, r]

        self.query_rotation = rotation_for(config, slots)

    @property
    def new_is_token(self) -> Tensor:
        return self.new_ids != self._config.pad_id

    def cross_states(self, encoded: Tensor, is_table: bool = False) -> CrossStates:
        """Describe the new neighbours, given as `encoded` [c, r, l, width] or as a table by id."""
        config, ids, is_token = self._config, self.new_ids, self.new_is_token
        # A window starts at its chunk's last token, level with the neighbour's token m - 1.
        lead = config.chunk_size - 1 if config.align_continuation else 0
        rotation = rotation_for(config, torch.arange(ids.shape[-1], device=ids.device) - lead)
        return CrossStates(encoded, is_token, rotation, ids * is_token if is_table else None)

    def chunk_states(self, states: Tensor) -> Tensor:
        """From the decoder's `states` [b, n, d], those of the retrieving chunks: [c, m, d]."""
        return to_chunks(states, self._chunk_size)

    def projections(self, layer: int, project: Callable[[], Projections]) -> Projections:
        """Each window's [w, k, kv heads, size]. `project` gives those of the c new chunks."""
        return project()

    @abstractmethod
    def to_windows(self, x: Tensor) -> Tensor:
        """[b, n, ...] -> [w, s, ...]"""

    @abstractmethod
    def from_windows(self, x: Tensor) -> Tensor:
        """[w, s, ...] -> [b, n, ...], with zeros at positions that are in no window."""
