"""What the layers ask of a context.

Shapes: b rows of n positions; c chunks of m tokens whose r neighbours of l tokens are encoded in
this pass; w windows of s positions, each reading the k = r * l neighbour tokens of one chunk.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor

from retro.config import RetroConfig
from retro.ops.chunks import match_lengths, shared_pairs, to_chunks
from retro.ops.masks import PADDING, document_positions
from retro.ops.rotary import Rotation, rotation_for

Projections = tuple[Tensor, ...]  # of neighbour tokens: keys, if a layer has any, and values


def positions_of(config: RetroConfig, documents: Tensor) -> Tensor:
    """For whole sequences with the ids `documents` [b, n]: [b, n], or [1, n] for every row."""
    if config.positions_restart:
        return document_positions(documents)
    return torch.arange(documents.shape[1], device=documents.device)[None]


class Context(ABC):
    """The positions of one forward pass through a stack, and the keys that they may see."""

    neighbors: "Neighbors | None" = None

    def __init__(self, config: RetroConfig, positions: Tensor) -> None:
        self.positions = positions  # [b or 1, n], or [n]
        self.rotation = rotation_for(config, positions)

    def own(self, x: Tensor) -> Tensor:
        """From whole sequences [b, length, ...], the positions of this pass."""
        return x

    def whole(self, x: Tensor) -> Tensor:
        """The inverse of `own`."""
        return x

    @abstractmethod
    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, dropout: float
    ) -> Tensor:
        """Self-attention: [b, n, heads, size] over these [b, n, kv heads, size] and any earlier."""


class Neighbors(ABC):
    """The retrieved passages of one forward pass, and which positions read which of them."""

    new_ids: Tensor  # [c, r, l]: the neighbours to encode now
    new_real_context: Tensor  # [c, m]: the real tokens of the chunks that retrieved them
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
        real = ids != config.pad_id
        owner = owners[:, None]
        self.tokens = (ids * real).flatten(1)  # [w, k], with 0 for padding
        self.real = real.flatten(1)  # [w, k]
        self.ranks = torch.arange(self.real.shape[1], device=ids.device) // ids.shape[-1]  # [k]
        self.reads = (  # [w, s]
            (reading_documents == owner) & (owner != PADDING) & self.real.any(-1, keepdim=True)
        )
        wants_matches = config.match_bias or config.match_attention or config.copy_head
        self.match = match_lengths(recent, ids, real) if wants_matches else None  # [w, s, k]
        self.overlap = shared_pairs(chunks, ids, real) if config.match_attention else None  # [w, r]

        self.query_rotation = rotation_for(config, slots)

    @property
    def key_rotation(self) -> Rotation:
        """A window starts at its chunk's last token, level with the neighbour's token m - 1."""
        config, ids = self._config, self.new_ids
        lead = config.chunk_size - 1 if config.align_continuation else 0
        return rotation_for(config, torch.arange(ids.shape[-1], device=ids.device) - lead)

    @property
    def new_real(self) -> Tensor:
        return self.new_ids != self._config.pad_id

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
