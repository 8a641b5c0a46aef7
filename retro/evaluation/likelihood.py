"""The likelihood of given tokens, with neighbours that are searched for as in generation."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from retro.config import IGNORED
from retro.model.copy_head import Candidates
from retro.model.inputs import Batch, check_inputs
from retro.model.retro import RetroModel
from retro.retrieval.database import Database
from retro.retrieval.passages.passage import Passage
from retro.retrieval.prompts import neighbor_ids, search_passages

_POSITIONS_PER_PASS = 512  # through the head, as a long window's logits would fill the memory


class TokenWindow(NamedTuple):
    """Tokens to score, of which the first few may be only context."""

    tokens: list[int]  # the inputs, and the last one's target
    scored: int  # the first position that counts


class Likelihood(NamedTuple):
    """The score of one window."""

    log_probability: float
    is_greedy: bool  # whether greedy decoding would give the same tokens
    passages: list[list[Passage]]  # for each complete chunk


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
    neighbors = None
    count = inputs.shape[1] // size  # complete chunks in a row
    if db and count:
        found = search_passages(config, db, inputs[:, : count * size].reshape(-1, size).tolist())
        passages = [found[start : start + count] for start in range(0, len(found), count)]
        neighbors = torch.from_numpy(np.stack([neighbor_ids(config, row) for row in passages]))

    log_probabilities, misses = _log_probabilities_and_misses(
        model, inputs, neighbors, targets
    ).tolist()
    are_greedy = [num_misses == 0 for num_misses in misses]
    return list(map(Likelihood, log_probabilities, are_greedy, passages))


def _log_probabilities_and_misses(
    model: RetroModel, inputs: Tensor, neighbors: Tensor | None, targets: Tensor
) -> Tensor:
    """Return each row's log-probability, and how many targets are not the likeliest: [2, b]."""
    check_inputs(model.config, model.groups.layout, inputs, neighbors, targets, None)
    batch = Batch(model.config, model.groups.context, model.device, inputs, None, training=False)
    batch.set_neighbors(neighbors)
    context, candidates = batch.context, model.candidates(batch.context.neighbors)
    hidden_states, _ = model.run_layers(model.embed(batch.ids, context.positions), context)

    sums = torch.zeros(2, len(inputs), dtype=torch.float64)
    for positions in (targets != IGNORED).nonzero().split(_POSITIONS_PER_PASS):
        rows, columns = positions.T
        copyable = candidates and Candidates(*(x[rows, columns][None] for x in candidates))
        logits = model.logits(hidden_states[rows, columns][None], copyable)[0].float()
        wanted = targets[rows, columns].to(logits.device)
        chosen = logits.log_softmax(-1).gather(1, wanted[:, None])[:, 0]
        sums.index_add_(1, rows, torch.stack([chosen, logits.argmax(-1) != wanted]).to(sums))
    return sums
