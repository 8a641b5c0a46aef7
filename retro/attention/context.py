"""What the layers ask of a forward pass: where its positions lie, and what they may read.

A layer projects, and the pass's `AttentionContext` attends. So training, the ring of context
parallelism and the paged cache are three contexts for one model. If the pass retrieves, its context
also carries `Neighbors`, which are plain data, and a `ChunkLayout`, which says who reads them.

The letters in shapes, here and in the model:

    b, n   rows, and the positions in each
    m      the tokens in a chunk
    r, l   a chunk's neighbours, and the tokens in each (2m); k = r * l
    c      the chunks whose neighbours are encoded in this pass, called the new chunks
    w, s   windows, and the positions in each. A window is all that reads one chunk's neighbours
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from retro.config import RetroConfig
from retro.ops.attention import AttentionParams
from retro.ops.chunks import to_chunks
from retro.ops.masks import PADDING, document_positions
from retro.ops.rotary import Rotation, rotation_for, unscaled_rotation

Projections = tuple[Tensor, ...]  # what a layer makes of neighbour tokens, such as keys and values


class AttentionContext(ABC):
    """The positions of one forward pass through a stack, and the keys that they may see."""

    neighbors: "Neighbors | None" = None  # None with retrieval off

    def __init__(
        self,
        config: RetroConfig,
        positions: Tensor,
        is_long: Tensor | None = None,
        rotary_size: int | None = None,
    ) -> None:
        self.positions = positions  # [b or 1, n], or [n]
        self.rotation = rotation_for(config, positions, rotary_size, is_long)
        self.local_rotation = self.rotation  # for the layers with a sliding window
        if config.local_rotary_base:
            base = config.local_rotary_base
            self.local_rotation = unscaled_rotation(positions, config.rotary_width, base)

    @abstractmethod
    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams
    ) -> Tensor:
        """Run a `layer`'s self-attention, and return the shape of `query` [b, n, heads, size].

        `key` and `value` [b, n, kv heads, size] belong to the same positions. The context adds
        those of any other positions that they see.
        """

    def previous(self, layer: int, x: Tensor) -> Tensor:
        """Give each position the entry of `x` [b, n, kv heads, size] before it in its document.

        A document's first position gets zeros. Only a decoder with `key_offset` calls this.
        """
        raise NotImplementedError

    def shard(self, x: Tensor) -> Tensor:
        """Return the positions of whole sequences `x` [b, length, ...] that this rank computes."""
        return x

    def gather(self, x: Tensor) -> Tensor:
        """Undo `shard`."""
        return x


def positions_of(config: RetroConfig, documents: Tensor) -> Tensor:
    """Number the positions of whole sequences, given their document ids [b, n].

    Returns [b, n], or [1, n] if all rows are numbered alike.
    """
    if config.positions_restart:
        return document_positions(documents)
    return torch.arange(documents.shape[1], device=documents.device)[None]


def long_rows(config: RetroConfig, documents: Tensor) -> Tensor | None:
    """Return whether LongRoPE takes each row of `documents` [b, n] for a long text, as [b, 1].

    Padding does not count, so the other rows of a batch make no difference.
    """
    if config.rotary_short_length is None:
        return None
    return (documents != PADDING).sum(1, keepdim=True) > config.rotary_short_length


class WindowText(NamedTuple):
    """The text around each window, which decides what it may read and what its tokens match."""

    chunks: Tensor  # [w, m]: the tokens of the chunk that retrieved the window's neighbours
    owners: Tensor  # [w]: the document that may read them, from `chunk_owners`
    documents: Tensor  # [w, s]: the document of each position
    offsets: Tensor  # [s] or [w, s]: how far each position is past that chunk's last token
    recent: Tensor  # [w, s, MAX_MATCH]: each position's latest tokens, from `recent_tokens`


class ChunkLayout(ABC):
    """How a pass's positions form windows, and where each window's keys and values come from.

    Each kind of context has its own. The defaults suit a pass in which every window's chunk is new.
    """

    text: WindowText
    chunk_is_token: Tensor  # [c, m], for the encoder: false where a new chunk has padding
    is_cached = False  # whether `update_projections` keeps its results for later passes

    def __init__(self, chunk_size: int) -> None:
        self.chunk_size = chunk_size

    @abstractmethod
    def select_ids(self, neighbor_ids: Tensor) -> tuple[Tensor, Tensor]:
        """Return the `neighbor_ids` of the windows [w, r, l], and of the new chunks [c, r, l]."""

    @abstractmethod
    def to_windows(self, x: Tensor) -> Tensor:
        """Arrange the positions of `x` [b, n, ...] as windows, [w, s, ...]."""

    @abstractmethod
    def from_windows(self, x: Tensor) -> Tensor:
        """Undo `to_windows`, with zeros at the positions that are in no window."""

    def update_chunk_states(self, states: Tensor) -> Tensor:
        """Return the decoder's states [c, m, d] for the new chunks, given this pass's [b, n, d].

        A layout with a cache stores `states` first, so every pass must call this.
        """
        return to_chunks(states, self.chunk_size)

    def update_projections(self, layer: int, project: Callable[[], Projections]) -> Projections:
        """Return a `layer`'s projections [w, k, ...] for every window.

        `project` computes those of the new chunks, [c, k, ...]. It is not called if there are none.
        A layout with a cache stores them for later passes.
        """
        return project()


class Neighbors(NamedTuple):
    """The retrieved passages of one forward pass. `model.inputs.build_neighbors` makes them."""

    layout: ChunkLayout
    new_ids: Tensor  # [c, r, l]: the neighbours to encode in this pass
    tokens: Tensor  # [w, k]: each window's neighbour tokens, with 0 for padding
    is_token: Tensor  # [w, k]: false at padding
    ranks: Tensor  # [k]: the neighbour that each token is in, 0 for the nearest
    reads: Tensor  # [w, s]: whether a position may read its window's neighbours, and there are any
    query_rotation: Rotation
    match: Tensor | None  # [w, s, k]: the `match_lengths`, if the model uses them
    overlap: Tensor | None  # [w, r]: the `shared_pairs`, if the model uses them


class CrossStates(NamedTuple):
    """The states from which cross-attention makes its keys and values.

    The decoder reads the new chunks' encoded neighbours, [c, r, l, width]. The encoder reads the
    decoder's states for those chunks, [c, m, width].
    """

    states: Tensor
    is_token: Tensor  # [c, r, l] or [c, m]: false at padding
    rotation: Rotation  # of the keys
    rows: Tensor | None = None  # if given, `states` is a table, and these [c, r, l] index it
