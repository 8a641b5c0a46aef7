"""Scoring a model's answers to prompts, against their completions."""

import math
import string
import unicodedata
from collections import Counter
from typing import Any

import numpy as np
import torch

from retro.datasets.packed import Condition
from retro.datasets.pairs import PairDataset
from retro.evaluation.scores import CONDITIONS, losses_under, require_finite
from retro.inference.engine import Engine
from retro.inference.sampler import SamplingParams
from retro.model.retro import RetroModel
from retro.parallel.collectives import raw_all_reduce
from retro.progress import progress
from retro.store.arrays import Array

_ARTICLES = {"a", "an", "the"}
_BATCH_SIZE = 16
_SPARE_TOKENS = 8  # beyond the longest completion, so that an answer that rambles on is wrong


def _normalize_answer(text: str) -> list[str]:
    """As SQuAD compares answers: without letter case, punctuation or English articles."""
    plain = "".join(x for x in text.casefold() if not _is_punctuation(x))
    words = [word for word in plain.split() if word not in _ARTICLES]
    return words or plain.split() or text.split()  # as for the answers "A" and "-"


def _is_punctuation(character: str) -> bool:
    return character in string.punctuation or unicodedata.category(character).startswith("P")


def match_and_f1(answer: str, reference: str) -> tuple[float, float]:
    """A `reference` of one line is held against the answer's first line that has text."""
    if "\n" not in reference.strip():
        answer = answer.strip().partition("\n")[0]
    found, wanted = _normalize_answer(answer), _normalize_answer(reference)
    if found == wanted:
        return 1.0, 1.0
    return 0.0, 2 * (Counter(found) & Counter(wanted)).total() / (len(found) + len(wanted))


def score_answers(model: RetroModel, pairs: PairDataset, name: str = "the model") -> dict[str, Any]:
    """Return the figures that `retro eval --json` prints. Data-parallel ranks share the pairs."""
    groups, conditions = model.groups, CONDITIONS if model.config.retrieves else CONDITIONS[-1:]
    indices = np.arange(len(pairs))[groups.data.rank :: groups.data.size]
    batches = [
        indices[start : start + _BATCH_SIZE] for start in range(0, len(indices), _BATCH_SIZE)
    ]
    answerer = _Answerer(model, pairs)
    sums = torch.zeros(len(conditions), 3, dtype=torch.float64)  # loss, exact matches, F1
    is_quiet = groups.data.rank or groups.tensor.rank
    for batch in batches if is_quiet else progress("Answering", batches, unit="batch"):
        with torch.no_grad():
            losses = losses_under(model, [pairs.read(batch, x) for x in conditions])
        by_condition = losses.sum((1, 2)).cpu()
        require_finite(float(by_condition.max()) / max(1, pairs.count_targets(batch)), model, name)
        sums[:, 0] += by_condition
        for row, condition in enumerate(conditions):
            for index, answer in zip(batch, answerer.answers(batch, condition), strict=True):
                sums[row, 1:] += torch.tensor(match_and_f1(answer, pairs.pairs[index].completion))
    totals = dict(
        zip(conditions, raw_all_reduce(sums.to(model.device), groups.data).tolist(), strict=True)
    )
    tokens = pairs.count_targets(np.arange(len(pairs)))
    size = sum(len(pair.completion.encode()) for pair in pairs.pairs)

    def figures(loss: float, matches: float, f1: float) -> dict[str, float]:
        return {
            "exact_match": matches / len(pairs),
            "f1": f1 / len(pairs),
            "loss": loss / tokens,
            "perplexity": math.exp(loss / tokens),
            "bits_per_byte": loss / math.log(2) / size,
        }

    return {
        **{str(x): figures(*totals.get(x) or totals["off"]) for x in CONDITIONS},
        "pairs": len(pairs),
        "tokens": tokens,
        "bytes": size,
        "retrieved": pairs.has_passages,
        "precision": model.precision,
    }


class _Answerer:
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
