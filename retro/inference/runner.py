"""Running the model on one step's pieces, in this process."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from retro.attention.paged import PagedCache, PagedContext, Pieces
from retro.attention.paged_neighbors import CachedNeighbors, Lanes, Windows, chunks_read
from retro.config.serving import EngineConfig
from retro.errors import RetroError, require
from retro.inference.graphs import Replays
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


class _Plan(NamedTuple):
    """All that the model needs to know of a step."""

    ids: Tensor  # [1, t]
    positions: Tensor  # [1, t]
    paged: PagedMetadata
    neighbors: tuple[Windows, Tensor, Lanes] | None

    @property
    def is_routine(self) -> bool:
        """There are few pieces, each of one token, and nothing is encoded."""
        encodes = self.neighbors and len(self.neighbors[2].new)
        return self.paged.is_decoding and self.ids.shape[1] <= FEW_ROWS and not encodes

    @property
    def inputs(self) -> list[Hashable]:
        inputs: list[Hashable] = [self.ids, self.positions, self.paged.slots, *self.paged.indexes]
        if self.neighbors:
            windows, ids, lanes = self.neighbors
            inputs += (*windows, ids, lanes.own)
        return inputs


class ModelRunner:
    def __init__(self, model: RetroModel, capacity: EngineConfig) -> None:
        self.model, self.config = model, model.config
        groups = model.groups
        require(groups.pipeline.size == groups.sequence.size == 1, NEEDS_WHOLE_MODEL)
        self._replays = Replays(model)
        sizes = capacity.blocks, capacity.block_size, capacity.max_batch_size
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
                f"a cache of {capacity.cache_tokens:,} tokens and {capacity.max_batch_size:,} "
                "requests does not fit in memory; ask for fewer"
            ) from error

    @torch.inference_mode()
    def run(self, pieces: list[ScheduledRequest]) -> list[StepOutput]:
        if not pieces:
            return []
        logits_at = self._forward(pieces)
        outcomes = [StepOutput() for _ in pieces]
        ends = np.cumsum([len(piece.tokens) - piece.start for piece in pieces]).tolist()
        drawing = [n for n, piece in enumerate(pieces) if piece.random_state is not None]
        if drawing:
            logits = logits_at([ends[n] - 1 for n in drawing])
            for n, row, is_finite in zip(drawing, logits, _are_finite(logits), strict=True):
                outcomes[n] = _draw(row, pieces[n]) if is_finite else StepOutput(is_finite=False)
        for piece, end, outcome in zip(pieces, ends, outcomes, strict=True):
            _score(logits_at, piece, end - len(piece.tokens) + piece.first_scored, outcome)
        return outcomes

    def close(self) -> None:
        """It has started nothing."""

    def _forward(self, pieces: list[ScheduledRequest]) -> LogitsAt:
        """Fill the cache. The result gives logits [n, vocabulary] for n of the packed tokens."""
        if any(piece.start < piece.prompt_length for piece in pieces):
            self._replays.check_model()
        plan = self._plan(pieces)
        if self._replays.are_possible and plan.is_routine and not torch.is_autocast_enabled("cpu"):
            logits = self._replays.run(lambda: self._logits(*self._decode(plan)), plan.inputs)
            return lambda places: logits if len(places) == len(logits) else logits[list(places)]
        hidden, candidates = self._decode(plan)

        def logits_at(places: Sequence[int]) -> Tensor:
            wanted = torch.tensor(places, device=hidden.device)
            own = candidates and Candidates(*(x[:, wanted] for x in candidates))
            return self._logits(hidden[:, wanted], own)

        return logits_at

    def _decode(self, plan: _Plan) -> tuple[Tensor, Candidates | None]:
        config, cache = self.config, self.cache
        context = PagedContext(config, cache, plan.paged, plan.positions)
        if plan.neighbors:
            context.neighbors = CachedNeighbors(config, *plan.neighbors, cache, plan.paged.slots)
        with _evaluating(self.model):
            hidden, _ = self.model.run_layers(self.model.embed(plan.ids, plan.positions), context)
        return hidden, self.model.candidates(context.neighbors)

    def _logits(self, hidden: Tensor, candidates: Candidates | None) -> Tensor:
        logits = self.model.logits(hidden, candidates)[0]
        return logits.to(wide_dtype(logits))

    def _plan(self, pieces: list[ScheduledRequest]) -> _Plan:
        config, cache = self.config, self.cache
        # A width that seldom changes lets one recording serve many steps.
        width = -(-max(len(piece.tokens) for piece in pieces) // _WIDTH_STEP) * _WIDTH_STEP
        tokens = _padded([piece.tokens for piece in pieces], width, config.pad_id)
        batch = Pieces(
            tokens,
            documents_of(config, torch.from_numpy(tokens)).numpy(),
            np.array([piece.start for piece in pieces]),
            np.array([len(piece.tokens) for piece in pieces]),
            _padded([piece.blocks for piece in pieces], -(-width // cache.block_size), 0),
        )
        reads = any(piece.neighbor_ids is not None for piece in pieces)
        return _Plan(
            on(cache.device, batch.pack(tokens)[None]),
            on(cache.device, batch.positions(config)[None]),
            batch.metadata(cache),
            self._neighbors(pieces, batch) if reads else None,
        )

    def _neighbors(
        self, pieces: list[ScheduledRequest], batch: Pieces
    ) -> tuple[Windows, Tensor, Lanes]:
        ids, new, size, cache = [], [], self.config.chunk_size, self.cache
        for piece in pieces:
            if piece.neighbor_ids is None:
                windows = len(chunks_read(piece.start, len(piece.tokens), size))
                ids.append(neighbor_ids(self.config, [[]] * windows))
                new += [False] * windows
            else:
                ids.append(piece.neighbor_ids)
                new += piece.new_neighbors
        lanes = np.array([piece.lane for piece in pieces])
        return (
            Windows.of(batch, size, cache.device),
            on(cache.device, np.concatenate(ids)),
            Lanes.of(batch, size, np.array(new), lanes, cache),
        )


def _draw(logits: Tensor, piece: ScheduledRequest) -> StepOutput:
    params, generator = piece.params, None
    if params.temperature:
        generator = torch.Generator(logits.device)
        if isinstance(piece.random_state, int):
            generator.manual_seed(piece.random_state)
        else:
            generator.set_state(torch.from_numpy(piece.random_state))
    token = sample(penalised(logits, params, piece.tokens, piece.prompt_length), params, generator)
    outcome = StepOutput(token, random_state=generator.get_state().numpy() if generator else 0)
    if params.logprobs is not None:
        (outcome.logprob,) = logprobs(logits[None], [token], params.logprobs)
    return outcome


def _score(logits_at: LogitsAt, piece: ScheduledRequest, first: int, outcome: StepOutput) -> None:
    for start in range(0, len(piece.targets), _SCORED_AT_ONCE):
        targets = piece.targets[start : start + _SCORED_AT_ONCE]
        logits = logits_at(range(first + start, first + start + len(targets)))
        outcome.is_finite &= all(_are_finite(logits))
        outcome.prompt_logprobs += logprobs(logits, targets, piece.params.prompt_logprobs or 0)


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
