"""The pass that decodes, as graphs that are captured once and then replayed.

A RETRO's pass has two halves, which meet before its first cross-attention. Between them, the
neighbours of any chunks that have just ended are encoded into their requests' batch slots. So the
halves do the same work whichever requests end a chunk.
"""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from retro.attention.paged import PagedCache, PagedContext
from retro.attention.paged_neighbors import DecodingChunkLayout, chunk_columns, decoding_text
from retro.inference.graphs import GraphRunner
from retro.inference.scheduled import ScheduledTokens
from retro.inference.step_batch import StepBatch, StepInput, padded_size
from retro.model.inputs import build_neighbors
from retro.model.retro import RetroModel
from retro.model.suffix_head import Continuations
from retro.ops.masks import PADDING
from retro.ops.paged import cache_slots, read_cache, write_cache
from retro.store.arrays import Array


class DecodingPass:
    """Computes each decoding request's newest token and its draft, and stores them in the cache."""

    def __init__(self, model: RetroModel, cache: PagedCache, batch: StepBatch) -> None:
        self._model, self._config, self._cache, self._batch = model, model.config, cache, batch
        self.graphs = GraphRunner(model)
        self._table_width = batch.width

    def run(self, scheduled: ScheduledTokens) -> tuple[Tensor, Array]:
        """Return logits [padded size, vocabulary], and the rows [t] of the scheduled tokens.

        The next step overwrites the logits.
        """
        step, places = self._batch.load(scheduled)
        if self._batch.width != self._table_width:
            self._table_width = self._batch.width
            self.graphs.clear()
        size, run = len(step.rows), self.graphs.run
        if not scheduled.reads_neighbors:
            return run(("whole", step.shape), size, partial(self._whole, step)), places
        shape, dtype = (2, 1, size, self._config.hidden_size), self._cache.states.dtype
        states = self._batch.buffer("states", shape, dtype)
        run(("lower", size, step.reach), size, partial(self._lower_half, step, states))
        if scheduled.chunk_ends:
            self._encode_new_neighbors(scheduled)
        return run(("upper", step.shape), size, partial(self._upper_half, step, states)), places

    def _whole(self, step: StepInput) -> Tensor:
        self._batch.write(step)
        context = self._context(step)
        embedded = self._model.embed(step.ids[None], context.positions)
        return self._logits(step, context, self._model.run_layers(embedded, context)[0])

    def _lower_half(self, step: StepInput, states: Tensor) -> Tensor:
        """Fill `states` with the residual stream, and the first cross-attention's input."""
        self._batch.write(step)
        context = self._context(step)
        embedded = self._model.embed(step.ids[None], context.positions)
        x, cross_input = self._model.layers.run_to_encoder(embedded, context)
        write_cache(self._cache.states, step.slot_mapping, cross_input[0])
        return states.copy_(torch.stack([x, cross_input]))

    def _upper_half(self, step: StepInput, states: Tensor) -> Tensor:
        config, batch, context = self._config, self._batch, self._context(step)
        indexes = batch.metadata(step).indexes
        text = decoding_text(batch.tokens, indexes, step.documents, step.owners, config.chunk_size)
        batch_slots = None if step.is_by_slot else step.rows
        layout = DecodingChunkLayout(config.chunk_size, text, self._cache, batch_slots)
        neighbor_ids = batch.neighbor_ids.index_select(0, step.rows)
        context.neighbors = build_neighbors(config, layout, neighbor_ids)
        x, cross_input = states
        hidden = self._model.layers.run_from_encoder(x, cross_input, context, None)
        return self._logits(step, context, hidden)

    def _context(self, step: StepInput) -> PagedContext:
        metadata, is_long = self._batch.metadata(step), None
        if self._config.rotary_short_length:
            is_long = step.is_long[None].bool()
        return PagedContext(self._config, self._cache, metadata, step.positions[None], is_long)

    def _logits(self, step: StepInput, context: PagedContext, hidden: Tensor) -> Tensor:
        continuations = None
        if step.suffix_matches is not None:
            continuations = Continuations(*step.suffix_matches[None].unbind(-1))
        return self._model.logits(hidden, self._model.mixture(context.neighbors, continuations))[0]

    def _encode_new_neighbors(self, scheduled: ScheduledTokens) -> None:
        ends, ids = scheduled.chunk_ends, scheduled.neighbor_ids
        places = np.stack([scheduled.batch_slots[ends], scheduled.positions[ends]])
        if self.graphs.captures(ids.size):
            # Padding repeats the last chunk, and so writes the same values to the same slot.
            chosen = np.arange(padded_size(len(ids))).clip(max=len(ids) - 1)
            places, ids = places.take(chosen, 1), ids[chosen]
        inputs = *self._batch.upload("chunk ends", places), self._batch.upload("neighbors", ids)
        self.graphs.run(("encoder", len(ids)), ids.size, partial(self._encode, *inputs))

    def _encode(self, rows: Tensor, columns: Tensor, ids: Tensor) -> Tensor:
        """Give the batch slots `rows` [c] the neighbours `ids` of the chunks that end there."""
        model, cache, batch = self._model, self._cache, self._batch
        chunks = rows[:, None], chunk_columns(columns, self._config.chunk_size)
        states = read_cache(
            cache.states, cache_slots(batch.block_tables, *chunks, cache.block_size)
        )
        encoded = model.encode_chunks(ids, states, batch.documents[chunks] != PADDING)
        for layer, cross_attention in model.cross_attention_layers().items():
            projections = cross_attention.project(encoded)
            for stored, projected in zip(cache.neighbors[layer], projections, strict=True):
                stored.index_copy_(0, rows, projected.to(stored.dtype))
        return batch.neighbor_ids.index_copy_(0, rows, ids)
