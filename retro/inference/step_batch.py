"""The tensors that a decoding step reads, which keep their addresses from step to step.

Tables on the device hold each running request's text, in the row of its batch slot. A step uploads
only its own tokens, so its cost on the host does not grow with the texts. Those tokens are padded
to one of a few sizes, so that a captured graph serves many steps.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from retro.attention.context import positions_of
from retro.attention.paged import PagedCache
from retro.config import RetroConfig
from retro.inference.scheduled import NewRequest, ScheduledTokens
from retro.model.inputs import documents_of
from retro.ops.masks import PADDING
from retro.ops.paged import CacheIndexes, DecodingMetadata, on, padded_rows
from retro.store.arrays import Array

_MIN_WIDTH = 2048  # of the tables, which double when a text outgrows them
_MIN_REACH = 512
_SIZES_PER_DOUBLING = 4  # so padding adds less than a quarter
_MIN_STEP_BETWEEN_SIZES = 4


def padded_size(count: int) -> int:
    """Round up to 1, 2, 4, 8, 12, ..., 32, 40, 48, 56, 64, 80, and so on."""
    if count <= 2:
        return count
    step = max(_MIN_STEP_BETWEEN_SIZES, (1 << count.bit_length() - 1) // _SIZES_PER_DOUBLING)
    return -(-count // step) * step


class StepInput(NamedTuple):
    """A decoding step's tokens on the device. Each tensor is [size], with padding."""

    rows: Tensor  # in the tables: the token's batch slot, or else the spare row
    columns: Tensor
    ids: Tensor
    documents: Tensor
    positions: Tensor  # as the model numbers them
    owners: Tensor  # the document that may read the latest chunk's neighbours, as in `WindowText`
    blocks: Tensor
    slot_mapping: Tensor
    is_long: Tensor  # 1 if the token's text takes the long factors of LongRoPE

    suffix_matches: Tensor | None  # [size, k, 7]
    is_by_slot: bool  # whether token i is that of batch slot i, or else padding
    reach: int  # a round number of columns that holds every text

    @property
    def shape(self) -> tuple[int, ...]:
        """All that a graph of the step has built in."""
        return len(self.rows), self.suffix_matches is None, self.is_by_slot, self.reach


class StepBatch:
    """The running requests, by batch slot. Padding uses the cache's spare slot and block."""

    def __init__(self, config: RetroConfig, cache: PagedCache, max_batch_size: int) -> None:
        self._config, self._cache = config, cache
        self.spare_slot = max_batch_size
        self.requests: dict[int, NewRequest] = {}
        num_rows, device = max_batch_size + 1, cache.device
        empty = torch.zeros(num_rows, 0, dtype=torch.long, device=device)
        self.tokens = self.documents = self.block_tables = empty
        self._make_room(0)
        self.neighbor_ids = torch.full(
            (num_rows, config.num_neighbors, 2 * config.chunk_size), config.pad_id, device=device
        )
        # What each slot's next tokens get, unless they are padding or follow an end of text.
        self._next_documents = np.full(num_rows, PADDING)
        self._position_shifts = np.zeros(num_rows, np.int64)
        self._document_starts = np.zeros(num_rows, np.int64)  # the column after the last end
        self._is_long = np.zeros(num_rows, bool)
        self._buffers: dict[tuple[object, ...], Tensor] = {}

    @property
    def width(self) -> int:
        """The columns in the tables. Whenever that changes, so do their addresses."""
        return self.tokens.shape[1]

    def admit(self, requests: Mapping[int, NewRequest]) -> None:
        """Give each batch slot to its new request."""
        self.requests.update(requests)
        self._is_long[list(requests)] = [request.is_long for request in requests.values()]
        texts = {slot: request.tokens for slot, request in requests.items()}
        tokens, documents, _ = self._number(texts)
        self._make_room(tokens.shape[1])
        blocks = padded_rows([request.block_table for request in requests.values()], 0)
        device = self._cache.device
        rows = on(device, np.array(list(requests)))
        tables = self.tokens, self.documents, self.block_tables
        for table, values in zip(tables, (tokens, documents, blocks), strict=True):
            table[rows, : values.shape[1]] = on(device, values)
        self.neighbor_ids.index_fill_(0, rows, self._config.pad_id)

    def load(self, scheduled: ScheduledTokens) -> tuple[StepInput, Array]:
        """Put a step's t tokens on the device. Also return where each stands [t] among padding."""
        slots, columns, ids = scheduled.batch_slots, scheduled.positions, scheduled.tokens
        longest = int(columns.max()) + 1
        self._make_room(longest)
        size, places, is_by_slot = self._arrange(scheduled)

        documents, positions = self._next_documents[slots], columns - self._position_shifts[slots]
        chunk_size = self._config.chunk_size
        chunk_starts = ((columns + 1) // chunk_size - 1) * chunk_size
        owners = np.where(self._document_starts[slots] <= chunk_starts, documents, PADDING)
        for n in np.flatnonzero((ids == self._config.eos_id) | (ids == self._config.pad_id)):
            documents[n], positions[n] = self._number_special(slots[n], columns[n], ids[n])
        block_size, spare_block = self._cache.block_size, self._cache.num_blocks - 1
        slot_mapping = scheduled.blocks * block_size + columns % block_size
        in_spare_block = spare_block * block_size
        padding = self.spare_slot, 0, 0, PADDING, 0, PADDING, spare_block, in_spare_block, False
        fields = np.array(padding)[:, None].repeat(size, 1)
        fields[:, places] = (
            slots,
            columns,
            ids,
            documents,
            positions,
            owners,
            scheduled.blocks,
            slot_mapping,
            self._is_long[slots],
        )

        matches = None
        if scheduled.suffix_matches is not None:
            padded = np.zeros((size, *scheduled.suffix_matches.shape[1:]), np.int32)
            padded[places] = scheduled.suffix_matches
            matches = self.upload("matches", padded)
        reach = _MIN_REACH
        while reach < longest:
            reach *= 4
        reach = min(reach, self._config.max_length or reach)
        tensors = self.upload("tokens", fields).unbind()
        return StepInput._make((*tensors, matches, is_by_slot, reach)), places

    def upload(self, name: str, values: Array) -> Tensor:
        """Copy `values` to the device, into the buffer that this name and shape always have."""
        source = torch.from_numpy(values)
        return self.buffer(name, values.shape, source.dtype).copy_(source, non_blocking=True)

    def buffer(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Return the one tensor of this name, shape and dtype."""
        key = name, shape, dtype
        if key not in self._buffers:
            self._buffers[key] = torch.empty(shape, dtype=dtype, device=self._cache.device)
        return self._buffers[key]

    def write(self, step: StepInput) -> None:
        """Add a step's tokens to the tables. This runs on the device, within the step's graph."""
        self.tokens[step.rows, step.columns] = step.ids
        self.documents[step.rows, step.columns] = step.documents
        self.block_tables[step.rows, step.columns // self._cache.block_size] = step.blocks

    def metadata(self, step: StepInput) -> DecodingMetadata:
        """Return where a step's tokens, and the keys that they see, lie in the cache."""
        documents = self.documents[:, : step.reach]
        indexes = CacheIndexes(self.block_tables, documents, step.rows, step.columns)
        return DecodingMetadata(indexes, step.slot_mapping, self._cache.block_size)

    def _arrange(self, scheduled: ScheduledTokens) -> tuple[int, Array, bool]:
        """Return the step's padded size, its tokens' places, and whether those are their slots.

        If they are, cross-attention reads the slots' keys and values without gathering a copy.
        """
        slots = scheduled.batch_slots
        size = padded_size(len(slots))
        if len(slots) <= self.spare_slot:
            size = min(size, self.spare_slot)
        has_drafts = (slots[1:] == slots[:-1]).any()
        if scheduled.reads_neighbors and not has_drafts and slots.max() < size:
            return size, slots, True
        return size, np.arange(len(slots)), False

    def _number(self, texts: Mapping[int, Array]) -> tuple[Array, Array, Array]:
        """Return the slots' `texts` with their documents and positions, [b, longest + 1] each.

        Each text is given one more, ordinary token, whose numbers its next tokens go on from.
        """
        config, slots = self._config, list(texts)
        ordinary = max(config.pad_id, config.eos_id) + 1
        tokens = padded_rows([np.append(x, ordinary) for x in texts.values()], config.pad_id)
        documents = documents_of(config, torch.from_numpy(tokens))
        positions = positions_of(config, documents).expand_as(documents).numpy()
        rows, ends = np.arange(len(slots)), np.array([len(text) for text in texts.values()])
        self._next_documents[slots] = documents.numpy()[rows, ends]
        self._position_shifts[slots] = ends - positions[rows, ends]
        if config.eos_separates_documents:
            after_ends = (tokens == config.eos_id) * np.arange(1, tokens.shape[1] + 1)
            self._document_starts[slots] = after_ends.max(1)
        return tokens, documents.numpy(), positions

    def _number_special(self, slot: int, column: int, token: int) -> tuple[int, int]:
        """Return the document and position of padding or an end of text, which no draft follows."""
        text = np.append(self.tokens[slot, :column].cpu().numpy(), token)
        _, documents, positions = self._number({slot: text})
        return documents[0, column], positions[0, column]

    def _make_room(self, length: int) -> None:
        """Widen the tables to hold `length` tokens, and a chunk at least."""
        needed = max(length, self._config.chunk_size)
        if needed <= self.width:
            return
        width = max(_MIN_WIDTH, 1 << (needed - 1).bit_length())

        def widened(table: Tensor, columns: int) -> Tensor:
            return torch.nn.functional.pad(table, (0, columns - table.shape[1]))

        self.block_tables = widened(self.block_tables, -(-width // self._cache.block_size))
        self.documents = widened(self.documents, width)
        self.tokens = widened(self.tokens, width)
