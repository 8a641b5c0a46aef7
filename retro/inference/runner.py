"""Running the model on one step's pieces, in this process."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from retro.attention.paged import InputBatch, PagedCache, PagedContext
from retro.attention.paged_neighbors import (
    CachedNeighbors,
    NeighborSlots,
    PackedWindows,
    chunks_read,
)
from retro.config.serving import EngineConfig
from retro.errors import RetroError, require
from retro.inference.graphs import GraphRunner
from retro.inference.sampler import logprobs, penalised, sample
from retro.inference.step_batch import ScheduledRequest, StepOutput
from retro.model.copy_head import Candidates
from retro.model.inputs import documents_of
from retro.model.retro import NEEDS_WHOLE_MODEL, RetroModel
from retro.ops.backends.cpu.backend import FEW_ROWS
from retro.ops.paged import Indexes, PagedMetadata, on
from retro.ops.tensors import wide_dtype
from retro.retrieval.prompts import neighbor_ids

_SCORED_AT_ONCE = 256  # positions, whose logits all exist together
_WIDTH_STEP = 256

LogitsAt = Callable[[Sequence[int]], Tensor]


class _ModelInput(NamedTuple):
    """All that the model needs to know of a step."""

    ids: Tensor  # [1, t]
    positions: Tensor  # [1, t]
    paged: PagedMetadata
    neighbors: tuple[PackedWindows, Tensor, NeighborSlots] | None

    @property
    def is_routine(self) -> bool:
        """There are few pieces, each of one token, and nothing is encoded."""
        encodes = self.neighbors and len(self.neighbors[2].new)
        return self.paged.is_decoding and self.ids.shape[1] <= FEW_ROWS and not encodes

    @property
    def inputs(self) -> list[Hashable]:
        inputs: list[Hashable] = [self.ids, self.positions, self.paged.slots, *self.paged.indexes]
        if self.neighbors:
            windows, ids, batch_slots = self.neighbors
            inputs += (*windows, ids, batch_slots.own)
        return inputs


class ModelRunner:
    def __init__(self, model: RetroModel, engine_config: EngineConfig) -> None:
        self.model, self.config = model, model.config
        groups = model.groups
        require(groups.pipeline.size == groups.sequence.size == 1, NEEDS_WHOLE_MODEL)
        self._graphs = GraphRunner(model)
        sizes = engine_config.blocks, engine_config.block_size, engine_config.max_batch_size
        projections = {
            block.spec.index: len(block.cross_attention.projections)
            for block in model.layers
            if block.cross_attention
        }
        try:
            like = model.embedding.weight
            self.cache = PagedCache(self.config, groups.tensor, *sizes, like, projections)
        except RuntimeError as error:
            raise RetroError(
                f"a cache of {engine_config.cache_tokens:,} tokens and {engine_config.max_batch_size:,} "
                "requests does not fit in memory; ask for fewer"
            ) from error

    @torch.inference_mode()
    def run(self, requests: list[ScheduledRequest]) -> list[StepOutput]:
        if not requests:
            return []
        logits_at = self._forward(requests)
        outputs = [StepOutput() for _ in requests]
        ends = np.cumsum([len(request.tokens) - request.start for request in requests]).tolist()
        drawing = [n for n, request in enumerate(requests) if request.random_state is not None]
        if drawing:
            logits = logits_at([ends[n] - 1 for n in drawing])
            for n, row, is_finite in zip(drawing, logits, _are_finite(logits), strict=True):
                outputs[n] = _draw(row, requests[n]) if is_finite else StepOutput(is_finite=False)
        for request, end, output in zip(requests, ends, outputs, strict=True):
            _score(logits_at, request, end - len(request.tokens) + request.first_scored, output)
        return outputs

    def close(self) -> None:
        """It has started nothing."""

    def _forward(self, requests: list[ScheduledRequest]) -> LogitsAt:
        """Fill the cache. The result gives logits [n, vocabulary] for n of the packed tokens."""
        if any(request.start < request.prompt_length for request in requests):
            self._graphs.check_model()
        model_input = self._prepare_input(requests)
        if (
            self._graphs.are_possible
            and model_input.is_routine
            and not torch.is_autocast_enabled("cpu")
        ):
            logits = self._graphs.run(
                lambda: self._logits(*self._decode(model_input)), model_input.inputs
            )
            return lambda indexes: logits if len(indexes) == len(logits) else logits[list(indexes)]
        hidden, candidates = self._decode(model_input)

        def logits_at(indexes: Sequence[int]) -> Tensor:
            wanted = torch.tensor(indexes, device=hidden.device)
            own = candidates and Candidates(*(x[:, wanted] for x in candidates))
            return self._logits(hidden[:, wanted], own)

        return logits_at

    def _decode(self, model_input: _ModelInput) -> tuple[Tensor, Candidates | None]:
        config, cache = self.config, self.cache
        context = PagedContext(config, cache, model_input.paged, model_input.positions)
        if model_input.neighbors:
            context.neighbors = CachedNeighbors(
                config, *model_input.neighbors, cache, model_input.paged.slots
            )
        with _evaluating(self.model):
            hidden, _ = self.model.run_layers(
                self.model.embed(model_input.ids, model_input.positions), context
            )
        return hidden, self.model.candidates(context.neighbors)

    def _logits(self, hidden: Tensor, candidates: Candidates | None) -> Tensor:
        logits = self.model.logits(hidden, candidates)[0]
        return logits.to(wide_dtype(logits))

    def _prepare_input(self, requests: list[ScheduledRequest]) -> _ModelInput:
        config, cache = self.config, self.cache
        # A width that seldom changes lets one recording serve many steps.
        width = -(-max(len(request.tokens) for request in requests) // _WIDTH_STEP) * _WIDTH_STEP
        tokens = _padded([request.tokens for request in requests], width, config.pad_id)
        batch = InputBatch(
            tokens,
            documents_of(config, torch.from_numpy(tokens)).numpy(),
            np.array([request.start for request in requests]),
            np.array([len(request.tokens) for request in requests]),
            _padded([request.blocks for request in requests], -(-width // cache.block_size), 0),
        )
        reads = any(request.neighbor_ids is not None for request in requests)
        return _ModelInput(
            on(cache.device, batch.pack(tokens)[None]),
            on(cache.device, batch.positions(config)[None]),
            batch.metadata(cache),
            self._neighbors(requests, batch) if reads else None,
        )

    def _neighbors(
        self, requests: list[ScheduledRequest], batch: InputBatch
    ) -> tuple[PackedWindows, Tensor, NeighborSlots]:
        ids, new, size, cache = [], [], self.config.chunk_size, self.cache
        for request in requests:
            if request.neighbor_ids is None:
                windows = len(chunks_read(request.start, len(request.tokens), size))
                ids.append(neighbor_ids(self.config, [[]] * windows))
                new += [False] * windows
            else:
                ids.append(request.neighbor_ids)
                new += request.new_neighbors
        batch_slots = np.array([request.lane for request in requests])
        return (
            PackedWindows.of(batch, size, cache.device),
            on(cache.device, np.concatenate(ids)),
            NeighborSlots.of(batch, size, np.array(new), batch_slots, cache),
        )


def _draw(logits: Tensor, request: ScheduledRequest) -> StepOutput:
    params, generator = request.params, None
    if params.temperature:
        generator = torch.Generator(logits.device)
        if isinstance(request.random_state, int):
            generator.manual_seed(request.random_state)
        else:
            generator.set_state(torch.from_numpy(request.random_state))
    token = sample(
        penalised(logits, params, request.tokens, request.prompt_length), params, generator
    )
    output = StepOutput(token, random_state=generator.get_state().numpy() if generator else 0)
    if params.logprobs is not None:
        (output.logprob,) = logprobs(logits[None], [token], params.logprobs)
    return output


def _score(logits_at: LogitsAt, request: ScheduledRequest, first: int, output: StepOutput) -> None:
    for start in range(0, len(request.targets), _SCORED_AT_ONCE):
        targets = request.targets[start : start + _SCORED_AT_ONCE]
        logits = logits_at(range(first + start, first + start + len(targets)))
        output.is_finite &= all(_are_finite(logits))
        output.prompt_logprobs += logprobs(logits, targets, request.params.prompt_logprobs or 0)


def _are_finite(logits: Tensor) -> list[bool]:
    return [math.isfinite(x) for x in logits.amax(-1).tolist()]


def _padded(rows: Sequence[Sequence[int]], width: int, fill: int) -> Indexes:
    """[rows, width]. A prompt that is computed in pieces already has its later blocks."""
    padded = np.full((len(rows), width), fill, dtype=np.int64)
    for number, row in enumerate(rows):
        padded[number, : len(row)] = row[:width]
    return padded


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    if not model.training:
        yield
        return
    model.eval()
    try:
        yield
    finally:
        model.train()
