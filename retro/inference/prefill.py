"""The pass that computes parts of prompts, packed into one row. It is never captured."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from retro.attention.context import Neighbors
from retro.attention.paged import InputBatch, PagedCache, PagedContext
from retro.attention.paged_neighbors import (
    NeighborSlots,
    PackedWindows,
    PagedChunkLayout,
    chunks_read,
)
from retro.inference.scheduled import ScheduledRequest
from retro.inference.step_batch import StepBatch
from retro.model.inputs import build_neighbors, documents_of
from retro.model.mixture import Mixture
from retro.model.retro import RetroModel
from retro.model.suffix_head import Continuations
from retro.ops.paged import on, padded_rows
from retro.retrieval.prompts import neighbor_ids


class Prefilled(NamedTuple):
    """The last layer's states [1, t, hidden]. The head runs on only the tokens asked for."""

    model: RetroModel
    hidden: Tensor
    mixture: Mixture | None
    ends: list[int]  # where each request's tokens end among the t

    def logits_at(self, indexes: Sequence[int]) -> Tensor:
        """Return the logits [n, vocabulary] of n of the packed tokens."""
        wanted = on(self.hidden.device, np.array(indexes))
        chosen = self.mixture and self.mixture.at(torch.zeros_like(wanted), wanted)
        return self.model.logits(self.hidden[:, wanted], chosen)[0]


class PrefillPass:
    """Computes the scheduled parts of prompts, and stores them in the cache."""

    def __init__(self, model: RetroModel, cache: PagedCache, batch: StepBatch) -> None:
        self._model, self._config, self._cache, self._batch = model, model.config, cache, batch

    def run(self, requests: list[ScheduledRequest]) -> Prefilled:
        """Run the layers on the tokens of `requests`."""
        model, config, cache = self._model, self._config, self._cache
        admitted = [self._batch.requests[request.batch_slot] for request in requests]
        texts = [x.tokens[: request.end] for x, request in zip(admitted, requests, strict=True)]
        tokens = padded_rows(texts, config.pad_id)
        batch = InputBatch(
            tokens=tokens,
            documents=documents_of(config, torch.from_numpy(tokens)).numpy(),
            num_computed_tokens=np.array([request.start for request in requests]),
            seq_lens=np.array([request.end for request in requests]),
            block_tables=padded_rows([x.block_table for x in admitted], 0),
        )
        metadata, positions = batch.metadata(cache), on(cache.device, batch.positions(config)[None])
        is_long = None
        if config.rotary_short_length:
            counts = batch.seq_lens - batch.num_computed_tokens
            is_long = on(cache.device, np.repeat([x.is_long for x in admitted], counts)[None])
        context = PagedContext(config, cache, metadata, positions, is_long)
        if any(request.neighbor_ids is not None for request in requests):
            context.neighbors = self._neighbors(requests, batch, metadata.slot_mapping)

        embedded = model.embed(on(cache.device, batch.pack(tokens)[None]), positions)
        hidden, _ = model.run_layers(embedded, context)
        ends = list(itertools.accumulate(request.end - request.start for request in requests))
        mixture = model.mixture(context.neighbors, self._continuations(requests, ends))
        return Prefilled(model, hidden, mixture, ends)

    def _neighbors(
        self, requests: list[ScheduledRequest], batch: InputBatch, slot_mapping: Tensor
    ) -> Neighbors:
        """Join the requests' neighbours. One with retrieval off gets windows of padding."""
        config, cache, chunk_size = self._config, self._cache, self._config.chunk_size
        ids, is_new = [], []
        for request in requests:
            if request.neighbor_ids is None:
                windows = len(chunks_read(request.start, request.end, chunk_size))
                ids.append(neighbor_ids(config, [[]] * windows))
                is_new += [False] * windows
            else:
                ids.append(request.neighbor_ids)
                is_new += request.needs_encoding
        batch_slots = np.array([request.batch_slot for request in requests])
        latest = on(cache.device, np.stack([own[-1] for own in ids]))
        self._batch.neighbor_ids.index_copy_(0, on(cache.device, batch_slots), latest)
        layout = PagedChunkLayout(
            chunk_size,
            PackedWindows.of(batch, chunk_size, cache.device),
            NeighborSlots.of(batch, chunk_size, np.array(is_new), batch_slots, cache),
            cache,
            slot_mapping,
        )
        return build_neighbors(config, layout, on(cache.device, np.concatenate(ids)))

    def _continuations(
        self, requests: list[ScheduledRequest], ends: list[int]
    ) -> Continuations | None:
        """Put each request's look-ups at the last of its packed tokens, and zeros elsewhere."""
        packed = None
        for request, end in zip(requests, ends, strict=True):
            matches = request.suffix_matches
            if matches is None:
                continue
            if packed is None:
                packed = np.zeros((1, ends[-1], *matches.shape[1:]), matches.dtype)
            packed[0, end - len(matches) : end] = matches
        if packed is None:
            return None
        return Continuations(*on(self._cache.device, packed).unbind(-1))
