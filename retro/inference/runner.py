"""Running the model on one step's pieces, in this process."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from retro.attention.paged import PagedCache, PagedContext, Pieces
from retro.attention.paged_neighbors import CachedNeighbors, chunks_read
from retro.config.serving import Capacity
from retro.errors import RetroError, require
from retro.inference.sampling import logprobs, penalised, sample
from retro.inference.step import Outcome, Piece
from retro.model.copy_head import Candidates
from retro.model.retro import NEEDS_WHOLE_MODEL, RetroModel
from retro.ops.paged import Indexes, on
from retro.retrieval.prompts import neighbor_ids

_SCORED_AT_ONCE = 256  # positions, whose logits all exist together

LogitsAt = Callable[[Sequence[int]], Tensor]


class Runner:
    def __init__(self, model: RetroModel, capacity: Capacity) -> None:
        self.model, self.config = model, model.config
        groups = model.groups
        require(groups.pipeline.size == groups.sequence.size == 1, NEEDS_WHOLE_MODEL)
        sizes = capacity.blocks, capacity.block_size, capacity.max_batch_size
        try:
            self.cache = PagedCache(self.config, groups.tensor, *sizes, like=model.embedding.weight)
        except RuntimeError as error:
            raise RetroError(
                f"a cache of {capacity.cache_tokens:,} tokens and {capacity.max_batch_size:,} "
                "requests does not fit in memory; ask for fewer"
            ) from error

    @torch.inference_mode()
    def run(self, pieces: list[Piece]) -> list[Outcome]:
        if not pieces:
            return []
        logits_at = self._forward(pieces)
        outcomes = [Outcome() for _ in pieces]
        ends = np.cumsum([len(piece.tokens) - piece.start for piece in pieces]).tolist()
        drawing = [n for n, piece in enumerate(pieces) if piece.random_state is not None]
        if drawing:
            logits = logits_at([ends[n] - 1 for n in drawing])
            for n, row, is_finite in zip(drawing, logits, _are_finite(logits), strict=True):
                outcomes[n] = _draw(row, pieces[n]) if is_finite else Outcome(is_finite=False)
        for piece, end, outcome in zip(pieces, ends, outcomes, strict=True):
            _score(logits_at, piece, end - len(piece.tokens) + piece.first_scored, outcome)
        return outcomes

    def close(self) -> None:
        """It has started nothing."""

    def _forward(self, pieces: list[Piece]) -> LogitsAt:
        """Fill the cache. The result gives logits [n, vocabulary] for n of the packed tokens."""
        tokens = _padded([piece.tokens for piece in pieces], self.config.pad_id)
        batch = Pieces(
            tokens,
            self.model.documents_of(torch.from_numpy(tokens)).numpy(),
            np.array([piece.start for piece in pieces]),
            np.array([len(piece.tokens) for piece in pieces]),
            _padded([piece.blocks for piece in pieces], 0),
        )
        context = PagedContext(self.config, self.cache, batch)
        if any(piece.neighbor_ids is not None for piece in pieces):
            context.neighbors = self._neighbors(pieces, batch, context.paged.slots)
        with _evaluating(self.model):
            hidden = self.model.decode(on(self.cache.device, batch.pack(tokens)[None]), context)
        candidates = self.model.candidates(context.neighbors)

        def logits_at(places: Sequence[int]) -> Tensor:
            wanted = torch.tensor(places, device=hidden.device)
            own = candidates and Candidates(*(x[:, wanted] for x in candidates))
            return self.model.logits(hidden[:, wanted], own)[0]

        return logits_at

    def _neighbors(self, pieces: list[Piece], batch: Pieces, slots: Tensor) -> CachedNeighbors:
        ids, new = [], []
        for piece in pieces:
            if piece.neighbor_ids is None:
                windows = len(chunks_read(piece.start, len(piece.tokens), self.config.chunk_size))
                ids.append(neighbor_ids(self.config, [[]] * windows))
                new += [False] * windows
            else:
                ids.append(piece.neighbor_ids)
                new += piece.new_neighbors
        joined = on(self.cache.device, np.concatenate(ids))
        lanes = np.array([piece.lane for piece in pieces])
        return CachedNeighbors(self.config, batch, joined, np.array(new), lanes, self.cache, slots)


def _draw(logits: Tensor, piece: Piece) -> Outcome:
    params, generator = piece.params, None
    if params.temperature:
        generator = torch.Generator(logits.device)
        if isinstance(piece.random_state, int):
            generator.manual_seed(piece.random_state)
        else:
            generator.set_state(torch.from_numpy(piece.random_state))
    token = sample(penalised(logits, params, piece.tokens, piece.prompt_length), params, generator)
    outcome = Outcome(token, random_state=generator.get_state().numpy() if generator else 0)
    if params.logprobs is not None:
        (outcome.logprob,) = logprobs(logits[None], [token], params.logprobs)
    return outcome


def _score(logits_at: LogitsAt, piece: Piece, first: int, outcome: Outcome) -> None:
    for start in range(0, len(piece.targets), _SCORED_AT_ONCE):
        targets = piece.targets[start : start + _SCORED_AT_ONCE]
        logits = logits_at(range(first + start, first + start + len(targets)))
        outcome.is_finite &= all(_are_finite(logits))
        outcome.prompt_logprobs += logprobs(logits, targets, piece.params.prompt_logprobs or 0)


def _are_finite(logits: Tensor) -> list[bool]:
    return logits.amax(-1).isfinite().tolist()


def _padded(rows: Sequence[Sequence[int]], fill: int) -> Indexes:
    padded = np.full((len(rows), max(map(len, rows))), fill, dtype=np.int64)
    for target, row in zip(padded, rows, strict=True):
        target[: len(row)] = row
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
