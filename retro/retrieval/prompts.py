"""Aligning a prompt and finding its neighbours, in the same way for fine-tuning and generation."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from retro.config import RetroConfig
from retro.retrieval.database import Database, Passage, Prefixes
from retro.store.arrays import ABSENT, Array
from retro.tokenizer import Tokenizer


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
    if not config.retrieves:
        return list(prompt)
    return [config.pad_id] * (-len(prompt) % config.chunk_size) + prompt


def search_passages(
    config: RetroConfig,
    database: Database,
    chunks: Sequence[Sequence[int]],
    document_prefixes: Prefixes = None,
) -> list[list[Passage]]:
    """Return the neighbours of each of `chunks`, found in one search."""
    if not chunks:
        return []
    queries = np.array(chunks)
    if config.eos_separates_documents:  # a chunk that spans documents has no neighbours
        queries[(queries[:, :-1] == config.eos_id).any(axis=1)] = ABSENT
    # Stored neighbours were found without padding or `bos_id`, so these are left out here too.
    queries[(queries == config.pad_id) | (queries == config.bos_id)] = ABSENT
    return database.search_chunks(queries, config.num_neighbors, document_prefixes)


def given_passages(
    config: RetroConfig,
    tokenizer: Tokenizer | None,
    contexts: Sequence[list[int]],
    prompt: list[int],
) -> list[Passage]:
    """Cut `contexts` into neighbours of two chunks, in their order.

    If those are more than the model reads, they overlap by a chunk as a database's do, and the
    ones most like the prompt are kept, best first.
    """
    size, count = config.chunk_size, config.num_neighbors

    def cut(stride: int) -> list[tuple[int, list[int]]]:
        return [
            (number, tokens[start : start + 2 * size])
            for number, tokens in enumerate(contexts, start=1)
            for start in range(0, len(tokens), stride)
            if not start or start + 2 * size - stride < len(tokens)
        ]

    candidates = cut(2 * size)
    are_too_many = len(candidates) > count
    if are_too_many:
        candidates = cut(size)
    scores = _likeness([tokens for _, tokens in candidates], prompt)
    scored = list(zip(candidates, scores, strict=True))
    if are_too_many:
        scored.sort(key=lambda entry: -entry[1])
    passages = []
    for (number, ids), score in scored[:count]:
        text = tokenizer.decode_excerpt(ids) if tokenizer else ""
        passages.append(Passage(f"context {number}", text, ids, score))
    return passages


def _likeness(candidates: list[list[int]], prompt: list[int]) -> list[float]:
    """Score each candidate by the tokens and bigrams that it shares with `prompt`, by rarity."""

    def terms(tokens: list[int]) -> set[object]:
        return {*tokens, *itertools.pairwise(tokens)}

    wanted = terms(prompt)
    shared = [terms(candidate) & wanted for candidate in candidates]
    counts = Counter(term for found in shared for term in found)
    return [math.fsum(math.log1p(len(candidates) / counts[x]) for x in found) for found in shared]


def neighbor_ids(config: RetroConfig, chunks: Sequence[Sequence[Passage]]) -> Array:
    """Return the passages' tokens [chunks, r, 2m], with padding where there are too few."""
    shape = len(chunks), config.num_neighbors, 2 * config.chunk_size
    ids = np.full(shape, config.pad_id, dtype=np.int64)
    for chunk, passages in enumerate(chunks):
        for rank, passage in enumerate(passages):
            ids[chunk, rank, : len(passage.token_ids)] = passage.token_ids
    return ids
