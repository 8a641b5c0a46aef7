"""Cheaper ways for a baseline to use the same database, which need no training."""

from typing import Any

import numpy as np
import torch

from retro.config import IGNORED
from retro.evaluation.intervals import margin_of_sum
from retro.evaluation.scores import Scores
from retro.model.retro import RetroModel
from retro.parallel.collectives import all_gather_object
from retro.progress import progress
from retro.retrieval.passages.search import PassageIndex
from retro.retrieval.prompts import with_bos
from retro.retrieval.suffixes.index import suffixes_of
from retro.retrieval.suffixes.sorting import MAX_SUFFIX
from retro.store.arrays import ABSENT, Array, batches

_LONGEST_SUFFIX = 16
_MOST_OCCURRENCES = 1 << 16
_WEIGHTS = np.linspace(0, 0.98, 50)
_TOKENS_PER_PASS = 1 << 15

_QUERY_TOKENS = 32
_SEARCHED_PASSAGES = 32  # of which the text's own document may have the first
_FEWEST_SAMPLED_CHUNKS = 64


def with_suffix_counts(baseline: Scores) -> Array:
    """Return the losses [chunks, m] of `baseline` mixed with suffix counts, as in infini-gram.

    A token gets its share of what followed the longest suffix before it. That has one weight for
    each length, and another if the suffix stands once. Each half of the documents is scored with
    the weights that suit the other half best.
    """
    is_scored = baseline.is_scored
    lengths, counts, target_counts = _suffix_counts(baseline)[is_scored].T
    shares, kinds = target_counts / counts.clip(1), 2 * lengths + (counts == 1)
    halves = np.broadcast_to(_halves(baseline.documents)[:, None], is_scored.shape)[is_scored]
    own = -baseline.losses["retrieval"][is_scored].astype(np.float64)

    def mixed(weight: float, tokens: Array) -> Array:
        with np.errstate(divide="ignore"):
            return np.logaddexp(np.log1p(-weight) + own[tokens], np.log(weight * shares[tokens]))

    log_p = own.copy()
    for kind in np.unique(kinds):
        sides = [np.flatnonzero((kinds == kind) & (halves == side)) for side in (0, 1)]
        for fitted, used in (sides, sides[::-1]):
            best = np.argmax([mixed(weight, fitted).sum() for weight in _WEIGHTS])
            log_p[used] = mixed(_WEIGHTS[best], used)
    losses = np.zeros(is_scored.shape)
    losses[is_scored] = -log_p
    return losses


def _suffix_counts(scores: Scores) -> Array:
    """Return `SuffixIndex.count_longest` [chunks, m, 3] for what comes before each token."""
    size = scores.tokens.shape[1]
    tokens, documents = scores.tokens.ravel(), scores.documents.repeat(size)
    counts = np.zeros((len(tokens), 3), np.int32)
    for rows in batches(len(tokens) - 1, _TOKENS_PER_PASS):
        start, targets = max(0, rows.start - _LONGEST_SUFFIX), slice(rows.start + 1, rows.stop + 1)
        read = slice(start, rows.stop)
        suffixes = suffixes_of(tokens[read], documents[read])[rows.start - start :]
        suffixes[:, : MAX_SUFFIX - _LONGEST_SUFFIX] = ABSENT
        suffixes[documents[rows] != documents[targets]] = ABSENT
        counts[targets] = scores.table.suffixes.count_longest(
            suffixes, tokens[targets], documents[rows], _MOST_OCCURRENCES
        )
    return counts.reshape(-1, size, 3)


def _halves(documents: Array) -> Array:
    """Put every other document's chunks into each half. A lone document is cut in the middle."""
    distinct, numbers = np.unique(documents, return_inverse=True)
    if len(distinct) == 1:
        return np.arange(len(documents)) >= len(documents) // 2
    return numbers % 2


@torch.inference_mode()
def with_best_passage(
    model: RetroModel, baseline: Scores, passages: PassageIndex
) -> dict[str, Any]:
    """Measure what a passage in its prompt does for `model`, as in In-Context RALM.

    For each chunk, the best passage for the tokens before it is put in front of the same context
    that `baseline` was scored with. That takes a whole pass for each chunk, so only a sample is
    read, which costs about as much as `baseline` did.

    Returns the `change` of the mean loss, its 95% `margin`, and the `tokens` that were sampled.
    """
    store, size, group = baseline.table.text, baseline.table.text.chunk_size, model.groups.data
    places = store.places(np.arange(store.num_chunks))
    targets = (store.lengths[places[:, 0]] - places[:, 1] - 1).clip(max=size)
    candidates = np.flatnonzero(targets)
    budget = store.num_tokens * baseline.sequence_length / baseline.stride
    count = int(budget / (places[:, 1] - baseline.context_starts + size).mean())
    sample = np.random.default_rng(0).permutation(candidates)[: max(count, _FEWEST_SAMPLED_CHUNKS)]

    own_losses, found = baseline.losses["retrieval"].ravel(), []
    is_quiet = group.rank > 0 or model.groups.tensor.rank > 0
    share = sample[group.rank :: group.size].tolist()
    for chunk in progress("Scoring with passages", share, unit="chunk", disable=is_quiet):
        loss = _loss_with_passage(model, baseline, passages, chunk, int(targets[chunk]))
        own = own_losses[chunk * size + 1 :][: targets[chunk]].sum()
        found.append((chunk, 0.0 if loss is None else loss - float(own)))
    by_chunk = dict(x for each in all_gather_object(found, group) for x in each)
    changes = np.array([by_chunk[chunk] for chunk in sample.tolist()])
    tokens = int(targets[sample].sum())
    margin = margin_of_sum(changes, len(candidates)) / tokens
    return {"change": float(changes.sum() / tokens), "margin": margin, "tokens": tokens}


def _loss_with_passage(
    model: RetroModel, baseline: Scores, passages: PassageIndex, chunk: int, count: int
) -> float | None:
    """Return the loss of the `count` tokens after a chunk's first, or None without a passage."""
    config, table = model.config, baseline.table
    document, offset = table.text.places(np.array(chunk)).tolist()
    tokens, tokenizer = table.text.document(document)[2], table.text.tokenizer
    query = tokenizer.decode_excerpt(
        tokens[max(0, offset + 1 - _QUERY_TOKENS) : offset + 1].tolist()
    )
    allowed = (
        passage
        for passage in passages.search(query, _SEARCHED_PASSAGES, None, "")
        if table.suffixes.may_read(document, np.array(table.source.numbers[passage.document]))
    )
    best = next(allowed, None)
    if best is None:
        return None
    room = config.max_length or max(config.trained_length, baseline.sequence_length)
    prompt = with_bos(config, tokenizer.encode(best.text + "\n\n"))[: room // 2]
    text = tokens[baseline.context_starts[chunk] : offset + count + 1].tolist()
    ids = torch.tensor([prompt + text[len(prompt) - room - 1 :]])
    targets = ids[:, 1:].clone()
    targets[:, :-count] = IGNORED
    inputs = {"input_ids": ids[:, :-1], "document_ids": torch.zeros_like(targets)}
    return float(model.forward_step(**inputs, targets=targets)[0])
