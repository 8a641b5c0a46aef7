"""Scoring a model's answers to questions: with passages, with neighbours alone, and with none."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from retro.answering.matching import declines, holds_answer
from retro.corpus.questions import Question
from retro.evaluation.answers import match_and_f1
from retro.evaluation.intervals import interval_of_mean
from retro.inference.answers import Answer
from retro.inference.engine import Engine
from retro.inference.sampler import SamplingParams
from retro.model.retro import RetroModel
from retro.parallel.collectives import all_gather_object
from retro.progress import progress
from retro.retrieval.database import Database
from retro.store.arrays import Array
from retro.tokenizer.template import Message

log = logging.getLogger(__name__)

_PARAMS = SamplingParams(temperature=0, max_new_tokens=64)
_METRICS = ("exact_match", "f1", "contained")
_BATCH_SIZE = 32
_QUESTIONS_AT_ONCE = 4 * _BATCH_SIZE  # so that the batch stays full while answers end


def score_questions(
    model: RetroModel,
    db: Database,
    questions: Sequence[Question],
    k: int | None,
    rerank: bool | str,
) -> dict[str, Any]:
    """Return the figures that `retro eval --json` prints for questions.

    Data-parallel ranks share the questions.
    """
    groups = model.groups
    shard = questions[groups.data.rank :: groups.data.size]
    model.tokenizer = model.tokenizer or db.tokenizer
    engine = Engine(model, db, _BATCH_SIZE)

    def answers(name: str, **search: Any) -> list[Answer]:
        starts = range(0, len(shard), _QUESTIONS_AT_ONCE)
        is_quiet = groups.data.rank > 0 or groups.tensor.rank > 0
        found = []
        for start in progress(f"Answering ({name})", starts, unit="batch", disable=is_quiet):
            batch = [question.messages for question in shard[start : start + _QUESTIONS_AT_ONCE]]
            found += _short_answers(engine, batch, search)
        if count := sum(answer.ended_in_thinking for answer in found):
            message = "%d of %d replies (%s) ended while the model was thinking, and count as wrong"
            log.warning(message, count, len(found), name)
        return found

    replies = {"ask": answers("ask", k=k, rerank=rerank)}
    if model.config.retrieves and db.suits(model.config, model.tokenizer):
        replies["neighbors"] = answers("neighbors", k=0)
    engine.db = None
    replies["off"] = answers("off")

    def gathered(rows: list[Any]) -> Array:
        """Return all ranks' rows, sorted so that the resamples do not depend on the ranks."""
        return np.array(sorted(x for own in all_gather_object(rows, groups.data) for x in own))

    summary: dict[str, Any] = {}
    for name, found in replies.items():
        scores = gathered([_scores(x.text, y.answers) for x, y in zip(found, shard, strict=True)])
        summary[name] = _estimates(dict(zip(_METRICS, scores.T, strict=True)))
    asked = zip(replies["ask"], shard, strict=True)
    recalled = gathered([_is_recalled(x, y.answers) for x, y in asked if y.answers])
    search = _estimates({"recall": recalled if len(recalled) else np.zeros(1)})
    return summary | search | {"questions": len(questions), "precision": model.precision}


def _short_answers(
    engine: Engine, conversations: Sequence[Sequence[Message]], search: dict[str, Any]
) -> list[Answer]:
    """Answer within a few tokens. Where thinking has used them up, ask again with room for it."""
    answers = engine.chat_batch(conversations, params=_PARAMS, **search)
    cut_off = [n for n, x in enumerate(answers) if x.thinking and x.finish_reason == "length"]
    if cut_off:
        again = engine.chat_batch([conversations[n] for n in cut_off], **search)
        for number, answer in zip(cut_off, again, strict=True):
            answers[number] = answer
    return answers


def _scores(reply: str, answers: Sequence[str]) -> tuple[float, float, float]:
    """Return the `_METRICS` by the nearest answer. Where there is none, declining is right."""
    if not answers:
        is_right = float(declines(reply))
        return is_right, is_right, is_right
    matches, f1s = zip(*(match_and_f1(reply, answer) for answer in answers), strict=True)
    return max(matches), max(f1s), float(holds_answer(reply, answers))


def _is_recalled(answer: Answer, right: Sequence[str]) -> bool:
    return any(holds_answer(passage.text, right) for passage in answer.passages)


def _estimates(columns: dict[str, Array]) -> dict[str, Any]:
    """Return the mean of each column, and its 95% interval."""
    intervals = {name: interval_of_mean(values) for name, values in columns.items()}
    return {name: float(x.mean()) for name, x in columns.items()} | {"intervals": intervals}
