"""Cross-attention in generation: which of a step's packed tokens read which neighbours.

A prompt has a window for each chunk that it reads. `PackedWindows` and `NeighborSlots` work those
out in NumPy, before the model runs.

In decoding, each token is a window of its own, whose projections are in its request's batch slot.
That layout is worked out on the device with fixed shapes, so that a step can be replayed.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from retro.attention.context import ChunkLayout, Projections, WindowText
from retro.attention.paged import InputBatch, PagedCache
from retro.ops.chunks import MAX_MATCH, chunk_owners, recent_tokens
from retro.ops.masks import PADDING
from retro.ops.paged import (
    CacheIndexes,
    Indexes,
    cache_slots,
    on,
    packed_positions,
    read_cache,
    write_cache,
)

_HISTORY = MAX_MATCH - 1  # the tokens before a position on which its match lengths depend


def chunks_read(start: int, length: int, chunk_size: int) -> range:
    """Return the chunks whose neighbours are read by the positions from `start` up to `length`.

    Positions before the end of the first chunk count as reading chunk -1, which has no neighbours.
    """
    return range((start + 1) // chunk_size - 1, length // chunk_size)


def _rows_and_chunks(batch: InputBatch, chunk_size: int) -> tuple[Indexes, Indexes]:
    """Return each window's sequence and chunk, both [w]. This is `chunks_read` for a batch."""
    first_chunks = (batch.num_computed_tokens + 1) // chunk_size - 1
    return packed_positions(first_chunks, batch.seq_lens // chunk_size)


class PackedWindows(NamedTuple):
    """A window for each of each sequence's `chunks_read`, padded to the fullest one."""

    tokens: Tensor  # [w, history + s]: a window's tokens, after those that a match looks back on
    documents: Tensor  # [w, history + s]
    chunk_tokens: Tensor  # [w, m]: the chunk that retrieved the window's neighbours
    chunk_documents: Tensor  # [w, 2m]: the documents of that chunk and the next
    offsets: Tensor  # [w, s]: how far each position is past that chunk's last token
    token_indexes: Tensor  # [w, s]: where each position lies among the step's t tokens
    used: Tensor | None  # [t]: where each token lies in [w * s]. None if no window is padded

    @classmethod
    def of(cls, batch: InputBatch, chunk_size: int, device: torch.device) -> "PackedWindows":
        """Work out the windows of a step."""
        rows, chunks = _rows_and_chunks(batch, chunk_size)
        seq_lens = batch.seq_lens[rows]
        chunk_starts = chunks * chunk_size
        window_starts = chunk_starts + chunk_size - 1
        # The step may begin or end part of the way through a window.
        starts = np.maximum(window_starts, batch.num_computed_tokens[rows])
        counts = np.minimum(window_starts + chunk_size, seq_lens) - starts
        steps = np.arange(counts.max())
        is_used = steps < counts[:, None]

        def spans(first: Indexes, count: int, *arrays: Indexes) -> list[Tensor]:
            """Cut [w, count] out of each of `arrays` [b, n], with `PADDING` outside a sequence."""
            positions = first[:, None] + np.arange(count)
            is_inside = (positions >= 0) & (positions < seq_lens[:, None])
            flat = np.where(is_inside, positions, 0) + rows[:, None] * batch.tokens.shape[1]
            return [on(device, np.where(is_inside, x.take(flat), PADDING)) for x in arrays]

        width = _HISTORY + len(steps)
        tokens, documents = spans(starts - _HISTORY, width, batch.tokens, batch.documents)
        (chunk_tokens,) = spans(chunk_starts, chunk_size, batch.tokens)
        (chunk_documents,) = spans(chunk_starts, 2 * chunk_size, batch.documents)
        first_indexes = counts.cumsum() - counts
        return cls(
            tokens,
            documents,
            chunk_tokens,
            chunk_documents,
            offsets=on(device, (starts - window_starts)[:, None] + steps),
            token_indexes=on(device, first_indexes[:, None] + np.where(is_used, steps, 0)),
            used=None if is_used.all() else on(device, np.flatnonzero(is_used)),
        )


class NeighborSlots(NamedTuple):
    """Where in the cache a step reads and writes for its windows.

    A sequence's batch slot is left with the projections of its last new window.
    """

    batch_slots: Tensor  # [w]: each window's
    new_windows: Tensor  # [c]: the windows whose neighbours are to be encoded
    chunk_slots: Tensor  # [c, m]: where the states of their chunks lie in the cache
    last_new: Tensor  # the indices in `new_windows` of each sequence's last
    slots_to_overwrite: Tensor  # the batch slots of those sequences

    @classmethod
    def of(
        cls,
        batch: InputBatch,
        chunk_size: int,
        is_new: Indexes,
        batch_slots: Indexes,
        cache: PagedCache,
    ) -> "NeighborSlots":
        """Work them out from the windows' flags `is_new` [w] and the sequences' `batch_slots`."""
        rows, chunks = _rows_and_chunks(batch, chunk_size)
        window_slots, new, device = batch_slots[rows], np.flatnonzero(is_new), cache.device
        new_rows = rows[new]
        positions = chunks[new, None] * chunk_size + np.arange(chunk_size)
        chunk_slots = cache_slots(
            batch.block_tables, new_rows[:, None], positions, cache.block_size
        )
        last_new = np.flatnonzero(np.diff(new_rows, append=-1))  # the next is of another sequence
        arrays = window_slots, new, chunk_slots, last_new, batch_slots[new_rows[last_new]]
        return cls(*(on(device, x) for x in arrays))


def window_text(windows: PackedWindows, chunk_size: int) -> WindowText:
    """Describe the text around packed `windows`."""
    return WindowText(
        chunks=windows.chunk_tokens,
        owners=chunk_owners(windows.chunk_documents, chunk_size)[:, 0],
        documents=windows.documents[:, _HISTORY:],
        offsets=windows.offsets,
        recent=recent_tokens(windows.tokens, windows.documents)[:, _HISTORY:],
    )


class PagedChunkLayout(ChunkLayout):
    """The windows of a prefill's tokens [1, t], which lie in the cache at `slot_mapping` [t].

    Neighbours are given for each window, as [w, r, l]. Only those of new windows are encoded, and
    the others' projections are read from the batch slots.
    """

    is_cached = True

    def __init__(
        self,
        chunk_size: int,
        windows: PackedWindows,
        slots: NeighborSlots,
        cache: PagedCache,
        slot_mapping: Tensor,
    ) -> None:
        super().__init__(chunk_size)
        self._windows, self._slots = windows, slots
        self._cache, self._slot_mapping = cache, slot_mapping
        self.text = window_text(windows, chunk_size)
        self.chunk_is_token = windows.chunk_documents[slots.new_windows, :chunk_size] != PADDING

    def select_ids(self, neighbor_ids: Tensor) -> tuple[Tensor, Tensor]:
        return neighbor_ids, neighbor_ids[self._slots.new_windows]

    def to_windows(self, x: Tensor) -> Tensor:
        token_indexes = self._windows.token_indexes
        if self._windows.used is None:
            return x.reshape(*token_indexes.shape, *x.shape[2:])
        return x.flatten(0, 1)[token_indexes]

    def from_windows(self, x: Tensor) -> Tensor:
        if self._windows.used is None:
            return x.reshape(1, -1, *x.shape[2:])
        return x.flatten(0, 1).index_select(0, self._windows.used)[None]

    def update_chunk_states(self, states: Tensor) -> Tensor:
        # A chunk may have begun in an earlier step, so every step's states go through the cache.
        write_cache(self._cache.states, self._slot_mapping, states.flatten(0, 1))
        return read_cache(self._cache.states, self._slots.chunk_slots)

    def update_projections(self, layer: int, project: Callable[[], Projections]) -> Projections:
        stored, slots = self._cache.neighbors[layer], self._slots
        windows = stored.index_select(1, slots.batch_slots)
        if len(slots.new_windows):
            projected = torch.stack(project()).to(stored.dtype)
            windows.index_copy_(1, slots.new_windows, projected)
            stored.index_copy_(
                1, slots.slots_to_overwrite, projected.index_select(1, slots.last_new)
            )
        return windows.unbind()


def chunk_columns(positions: Tensor, chunk_size: int) -> Tensor:
    """Return the positions [t, m] of the chunk whose neighbours each of `positions` [t] reads.

    Those before the end of the first chunk get that chunk, though they read nothing.
    """
    starts = ((positions + 1) // chunk_size - 1).clamp(min=0) * chunk_size
    return starts[:, None] + torch.arange(chunk_size, device=positions.device)


def decoding_text(
    tokens: Tensor, indexes: CacheIndexes, documents: Tensor, owners: Tensor, chunk_size: int
) -> WindowText:
    """Describe the text around t decoded tokens, given their `documents` and `owners` [t].

    The texts are the rows of `tokens` [b, n], which `indexes` point into.
    """
    rows, positions = indexes.rows[:, None], indexes.positions[:, None]
    history = positions + torch.arange(-_HISTORY, 1, device=positions.device)
    is_inside, history = history >= 0, history.clamp(min=0)
    recent_documents = indexes.documents[rows, history].where(is_inside, PADDING)
    return WindowText(
        chunks=tokens[rows, chunk_columns(indexes.positions, chunk_size)],
        owners=owners,
        documents=documents[:, None],
        offsets=(positions + 1) % chunk_size,
        recent=recent_tokens(tokens[rows, history], recent_documents)[:, _HISTORY:],
    )


class DecodingChunkLayout(ChunkLayout):
    """A window for each of a step's tokens [1, t], whose neighbours [t, r, l] are encoded already.

    Their projections are in the `batch_slots` [t], or with None in the first t slots.
    """

    is_cached = True

    def __init__(
        self, chunk_size: int, text: WindowText, cache: PagedCache, batch_slots: Tensor | None
    ) -> None:
        super().__init__(chunk_size)
        self.text, self._cache, self._batch_slots = text, cache, batch_slots

    def select_ids(self, neighbor_ids: Tensor) -> tuple[Tensor, Tensor]:
        return neighbor_ids, neighbor_ids[:0]

    def to_windows(self, x: Tensor) -> Tensor:
        return x.reshape(-1, 1, *x.shape[2:])

    def from_windows(self, x: Tensor) -> Tensor:
        return x.reshape(1, -1, *x.shape[2:])

    def update_projections(self, layer: int, project: Callable[[], Projections]) -> Projections:
        stored = self._cache.neighbors[layer]
        if self._batch_slots is None:
            return stored[:, : len(self.text.owners)].unbind()
        return tuple(x.index_select(0, self._batch_slots) for x in stored)
