"""Aligning a prompt and finding its neighbours, in the same way for fine-tuning and generation."""

import dataclasses
import itertools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from retro.config import RetroConfig
from retro.retrieval.database import Database, Prefixes
from retro.retrieval.passages.passage import Passage
from retro.retrieval.suffixes.index import SuffixIndex, suffixes_of
from retro.store.arrays import ABSENT, Array
from retro.tokenizer import Tokenizer

T = TypeVar("T")


def with_bos(config: RetroConfig, tokens: list[int]) -> list[int]:
    """Return `tokens` after the model's `bos_id`, if it has one."""
    return tokens if config.bos_id is None else [config.bos_id, *tokens]


def restart_with_bos(config: RetroConfig, tokens: list[int]) -> list[int]:
    """Replace the first of `tokens` with any `bos_id`, for a window that starts inside a text.

    Inserting the token instead would shift the chunks.
    """
    return tokens if config.bos_id is None else [config.bos_id, *tokens[1:]]


def aligned(config: RetroConfig, prompt: list[int]) -> list[int]:
    """Pad `prompt` on the left to end with a chunk, whose neighbours the next token then reads."""
    if not config.reads_neighbors:
        return list(prompt)
    return [config.pad_id] * (-len(prompt) % config.chunk_size) + prompt


def search_passages(
    config: RetroConfig,
    database: Database,
    chunks: Sequence[Sequence[int]],
    document_prefixes: Prefixes = None,
) -> list[list[Passage]]:
    """Return the neighbours of each of `chunks`, found in one search."""
    if not (chunks and config.reads_neighbors):
        return [[] for _ in chunks]
    queries = np.array(chunks)
    if config.eos_separates_documents:  # a chunk that spans documents has no neighbours
        queries[(queries[:, :-1] == config.eos_id).any(axis=1)] = ABSENT
    # Stored neighbours were found without padding or `bos_id`, so these are left out here too.
    queries[(queries == config.pad_id) | (queries == config.bos_id)] = ABSENT
    return database.search_chunks(queries, config.num_neighbors, document_prefixes)


def as_text_tokens(config: RetroConfig, tokens: Array) -> Array:
    """Return a model's input `tokens` with `ABSENT` for those that no suffix reaches past."""
    is_break = (tokens == config.pad_id) | (tokens == config.bos_id)
    if config.eos_separates_documents:
        is_break |= tokens == config.eos_id
    return np.where(is_break, ABSENT, tokens)


def suffixes_for(config: RetroConfig, tokens: Array, documents: Array | None = None) -> Array:
    """Return the suffix to look up at each of a model's input `tokens` [..., n] in `documents`."""
    return suffixes_of(as_text_tokens(config, tokens), documents)


def index_contexts(config: RetroConfig, contexts: Sequence[Passage]) -> SuffixIndex:
    """Return what the suffix head reads in place of a database, given the model's `contexts`."""
    texts, ids = [x.token_ids for x in contexts], [x.document for x in contexts]
    return SuffixIndex.of_texts(texts, config.vocab_size, ids)


def as_context(
    number: int, context: str | list[int] | Passage, tokenizer: Tokenizer | None
) -> Passage:
    """Return the context `number` as a passage with `tokenizer`'s ids, and with any place."""
    if isinstance(context, list):
        text = tokenizer.decode_excerpt(context) if tokenizer else ""
        return Passage(f"context {number}", text, context, 0.0)
    if isinstance(context, str):
        context = Passage(f"context {number}", context, [], 0.0)
    # A neighbour may start inside a word, so its own ids are kept if they are this tokenizer's.
    if tokenizer is None or tokenizer.decode_excerpt(context.token_ids) == context.text:
        return context
    return dataclasses.replace(context, token_ids=tokenizer.encode(context.text))


def given_passages(
    config: RetroConfig,
    tokenizer: Tokenizer | None,
    contexts: Sequence[Passage],
    prompt: list[int],
) -> list[Passage]:
    """Cut `contexts`, which `as_context` gave, into neighbours of two chunks, in their order.

    If those are more than the model reads, they overlap by a chunk as a database's do, and the
    ones most like the prompt are kept, best first.
    """
    size, count = config.chunk_size, config.num_neighbors
    candidates = _cuts(contexts, size, stride=2 * size)
    are_too_many = len(candidates) > count
    if are_too_many:
        candidates = _cuts(contexts, size, stride=size)
    scores = _likeness([context.token_ids[span] for context, span in candidates], prompt)
    scored = list(zip(candidates, scores, strict=True))
    if are_too_many:
        scored.sort(key=lambda entry: -entry[1])
    return [
        dataclasses.replace(_neighbor(context, span, tokenizer), score=score)
        for (context, span), score in scored[:count]
    ]


def leading_neighbors(
    config: RetroConfig, tokenizer: Tokenizer, contexts: Sequence[Passage]
) -> list[Passage]:
    """Cut `contexts`, which `as_context` gave, into the first neighbours that the model reads."""
    if not config.reads_neighbors:
        return []
    cuts = _cuts(contexts, config.chunk_size, stride=2 * config.chunk_size)
    return [_neighbor(context, span, tokenizer) for context, span in cuts[: config.num_neighbors]]


def _cuts(contexts: Sequence[Passage], size: int, stride: int) -> list[tuple[Passage, slice]]:
    return [
        (context, slice(start, start + 2 * size))
        for context in contexts
        for start in range(0, len(context.token_ids), stride)
        if not start or start + 2 * size - stride < len(context.token_ids)
    ]


def _neighbor(context: Passage, span: slice, tokenizer: Tokenizer | None) -> Passage:
    """Return the part of `context` that holds its tokens `span`."""
    ids = context.token_ids[span]
    text = tokenizer.decode_excerpt(ids) if tokenizer else ""
    if tokenizer is None or context.start is None:
        return dataclasses.replace(context, text=text, token_ids=ids)
    # The text is cut from the context's own, as decoding may not give that back exactly.
    before = len(tokenizer.decode_excerpt(context.token_ids[: span.start]))
    start = context.text.find(text, before, before + len(text) + 2)
    start = min(before, len(context.text)) if start < 0 else start
    return context.part(start, min(start + len(text), len(context.text)), ids)


def _likeness(candidates: list[list[int]], prompt: list[int]) -> list[float]:
    """Score each candidate by the tokens and bigrams that it shares with `prompt`, by rarity."""

    def terms(tokens: list[int]) -> set[object]:
        return {*tokens, *itertools.pairwise(tokens)}

    wanted = terms(prompt)
    return overlap_scores([terms(candidate) & wanted for candidate in candidates])


def overlap_scores(
    shared: Sequence[set[T]], weight: Callable[[T], float] = lambda _: 1.0
) -> list[float]:
    """Score candidates by the terms that each has `shared` with a query, and few others have."""
    counts = Counter(term for terms in shared for term in terms)
    worth = {x: weight(x) * math.log1p(len(shared) / count) for x, count in counts.items()}
    return [math.fsum(worth[term] for term in terms) for terms in shared]


def neighbor_ids(config: RetroConfig, chunks: Sequence[Sequence[Passage]]) -> Array:
    """Return the passages' tokens [chunks, r, 2m], with padding where there are too few."""
    shape = len(chunks), config.num_neighbors, 2 * config.chunk_size
    ids = np.full(shape, config.pad_id, dtype=np.int64)
    for chunk, passages in enumerate(chunks):
        for rank, passage in enumerate(passages):
            ids[chunk, rank, : len(passage.token_ids)] = passage.token_ids
    return ids
