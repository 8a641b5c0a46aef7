"""The likelihood of given tokens, with neighbours and suffixes that are found as in generation."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from retro.config import IGNORED
from retro.model.inputs import Batch
from retro.model.retro import RetroModel
from retro.retrieval.database import Database
from retro.retrieval.passages.passage import Passage
from retro.retrieval.prompts import neighbor_ids, search_passages, suffixes_for
from retro.retrieval.suffixes.index import SuffixIndex
from retro.store.arrays import Array

_POSITIONS_PER_PASS = 512  # through the head, as a long window's logits would fill the memory


class TokenWindow(NamedTuple):
    """Tokens to score, of which the first few may be only context."""

    tokens: list[int]  # the inputs, and the last one's target
    scored: int  # the first position that counts


class Likelihood(NamedTuple):
    """The score of one window."""

    log_probability: float
    is_greedy: bool  # whether greedy decoding would give the same tokens
    passages: list[list[Passage]]  # for each complete chunk, and then any longest suffix match


@torch.inference_mode()
def likelihoods(
    model: RetroModel, db: Database | None, windows: Sequence[TokenWindow]
) -> list[Likelihood]:
    """Score a batch of `windows`. Without a `db`, retrieval is off."""
    config, size = model.config, model.config.chunk_size
    rows = [torch.tensor(window.tokens) for window in windows]
    inputs = pad_sequence([row[:-1] for row in rows], True, config.pad_id)
    targets = pad_sequence([row[1:] for row in rows], True, IGNORED)
    for row, window in zip(targets, windows, strict=True):
        row[: window.scored] = IGNORED

    passages: list[list[list[Passage]]] = [[] for _ in windows]
    neighbors = matches = None
    count = inputs.shape[1] // size  # complete chunks in a row
    if db and count:
        found = search_passages(config, db, inputs[:, : count * size].reshape(-1, size).tolist())
        passages = [found[start : start + count] for start in range(0, len(found), count)]
        neighbors = torch.from_numpy(np.stack([neighbor_ids(config, row) for row in passages]))
    if db and config.suffix_head:
        index = db.suffix_index()
        looked_up = index.look_up(suffixes_for(config, inputs.numpy()))
        matches = torch.from_numpy(looked_up.matches)
        for row, *of_row in zip(passages, *looked_up, strict=True):
            row.append(_longest_match(index, *of_row))

    batch = model.prepare_batch(inputs, neighbors, targets, None, matches)
    log_probabilities, misses = _log_probabilities_and_misses(model, batch, targets).tolist()
    are_greedy = [num_misses == 0 for num_misses in misses]
    return list(map(Likelihood, log_probabilities, are_greedy, passages))


def _longest_match(index: SuffixIndex, matches: Array, positions: Array) -> list[Passage]:
    """Return the longest of one window's `matches` [n, k, 7], if any, without its text."""
    best = matches[:, 0, 1].argmax()
    length, position = int(matches[best, 0, 1]), int(positions[best, 0])
    return [index.passage_at(position, length, None)] if length else []


def _log_probabilities_and_misses(model: RetroModel, batch: Batch, targets: Tensor) -> Tensor:
    """Return each row's log-probability, and how many targets are not the likeliest: [2, b]."""
    context, mixture = batch.context, model.mixture(batch.context.neighbors, batch.continuations)
    hidden_states, _ = model.run_layers(model.embed(batch.ids, context.positions), context)

    sums = torch.zeros(2, len(targets), dtype=torch.float64)
    for positions in (targets != IGNORED).nonzero().split(_POSITIONS_PER_PASS):
        rows, columns = positions.T
        chosen_rows = mixture and mixture.at(rows, columns)
        logits = model.logits(hidden_states[rows, columns][None], chosen_rows)[0].float()
        wanted = targets[rows, columns].to(logits.device)
        chosen = logits.log_softmax(-1).gather(1, wanted[:, None])[:, 0]
        sums.index_add_(1, rows, torch.stack([chosen, logits.argmax(-1) != wanted]).to(sums))
    return sums
