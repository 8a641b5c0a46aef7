"""Scoring a model's answers to prompts, against their completions."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from retro.answering.matching import normalized_words
from retro.datasets.packed import Condition
from retro.datasets.pairs import PairDataset
from retro.evaluation.scores import CONDITIONS, losses_under, require_finite
from retro.inference.engine import Engine
from retro.inference.sampler import SamplingParams
from retro.model.retro import RetroModel
from retro.parallel.collectives import raw_all_reduce
from retro.progress import progress
from retro.store.arrays import Array

_BATCH_SIZE = 16
_SPARE_TOKENS = 8  # beyond the longest completion, so that an answer that rambles on is wrong


def match_and_f1(answer: str, reference: str) -> tuple[float, float]:
    """Return an answer's exact match and F1.

    If `reference` is one line, only the answer's first line of text counts.
    """
    if "\n" not in reference.strip():
        answer = answer.strip().partition("\n")[0]
    found, wanted = normalized_words(answer), normalized_words(reference)
    if found == wanted:
        return 1.0, 1.0
    shared = (Counter(found) & Counter(wanted)).total()
    return 0.0, 2 * shared / (len(found) + len(wanted))


def score_answers(model: RetroModel, pairs: PairDataset, name: str = "the model") -> dict[str, Any]:
    """Return the figures that `retro eval --json` prints for pairs. `name` is for errors."""
    conditions: Sequence[Condition] = CONDITIONS if model.config.retrieves else ("off",)
    sums = dict(zip(conditions, _sum_scores(model, pairs, conditions, name), strict=True))
    num_tokens = pairs.count_targets(np.arange(len(pairs)))
    num_bytes = sum(len(pair.completion.encode()) for pair in pairs.pairs)

    summary: dict[str, Any] = {}
    for condition in CONDITIONS:
        loss, matches, f1 = sums.get(condition, sums["off"])
        summary[condition] = {
            "exact_match": matches / len(pairs),
            "f1": f1 / len(pairs),
            "loss": loss / num_tokens,
            "perplexity": math.exp(loss / num_tokens),
            "bits_per_byte": loss / math.log(2) / num_bytes,
        }
    return summary | {
        "pairs": len(pairs),
        "tokens": num_tokens,
        "bytes": num_bytes,
        "retrieved": pairs.has_passages,
        "precision": model.precision,
    }


def _sum_scores(
    model: RetroModel, pairs: PairDataset, conditions: Sequence[Condition], name: str
) -> list[list[float]]:
    """Return the sums of loss, exact matches and F1 over all pairs: [conditions, 3].

    Data-parallel ranks share the pairs.
    """
    groups = model.groups
    shard = np.arange(len(pairs))[groups.data.rank :: groups.data.size]
    batches = [shard[start : start + _BATCH_SIZE] for start in range(0, len(shard), _BATCH_SIZE)]
    answerer = _Answerer(model, pairs)
    sums = torch.zeros(len(conditions), 3, dtype=torch.float64)
    is_quiet = groups.data.rank > 0 or groups.tensor.rank > 0
    for batch in progress("Answering", batches, unit="batch", disable=is_quiet):
        with torch.no_grad():
            losses = losses_under(model, [pairs.read(batch, x) for x in conditions])
        by_condition = losses.sum((1, 2)).cpu()
        require_finite(float(by_condition.max()) / max(1, pairs.count_targets(batch)), model, name)
        sums[:, 0] += by_condition
        for row, condition in enumerate(conditions):
            for index, answer in zip(batch, answerer.answers(batch, condition), strict=True):
                sums[row, 1:] += torch.tensor(match_and_f1(answer, pairs.pairs[index].completion))
    return raw_all_reduce(sums.to(model.device), groups.data).tolist()


class _Answerer:
    """Generates greedy answers, with the real neighbours, another pair's, or none."""

    def __init__(self, model: RetroModel, pairs: PairDataset) -> None:
        self._pairs = pairs
        longest = max(len(x.tokens) - x.prompt_length for x in pairs.encoded)
        self._params = SamplingParams(max_new_tokens=longest + _SPARE_TOKENS, temperature=0)
        length = max(x.prompt_length for x in pairs.encoded) + self._params.max_new_tokens
        model.tokenizer = pairs.tokenizer
        self._searching, self._alone = (
            Engine(model, db, _BATCH_SIZE, block_size=1, cache_tokens=_BATCH_SIZE * length)
            for db in (pairs.database, None)
        )

    def answers(self, batch: Array, condition: Condition) -> list[str]:
        pairs = self._pairs
        prompts = [pairs.pairs[index].prompt for index in batch]
        contexts: Any = None
        if condition == "retrieval":
            contexts = [pairs.pairs[index].contexts for index in batch]
        elif condition == "random":
            contexts = [pairs.unrelated_passages(index) for index in batch]
        engine = self._searching if condition == "retrieval" else self._alone
        completions = engine.generate(prompts, self._params, align=True, contexts=contexts)
        return [completion.text for completion in completions]
