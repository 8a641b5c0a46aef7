"""Looking up the suffixes of the positions whose logits a step needs."""

import dataclasses
from collections import defaultdict

import numpy as np

from retro.config import RetroConfig
from retro.errors import RetroError
from retro.inference.request import Request, SearchError
from retro.inference.step_batch import ScheduledRequest
from retro.retrieval.database import Database
from retro.retrieval.prompts import as_text_tokens
from retro.retrieval.suffixes.index import SuffixIndex
from retro.retrieval.suffixes.sorting import MAX_SUFFIX
from retro.store.arrays import ABSENT

_LONG_MATCH = 8  # tokens, from which on a match's document is named among the sources

# The index of a request's contexts, or else its filter on the database.
_Source = SuffixIndex | tuple[str, ...] | None


def add_suffix_matches(
    scheduled: dict[Request, ScheduledRequest], config: RetroConfig, db: Database | None
) -> None:
    """Give the `scheduled` requests their `suffix_matches`. A failure ends only those it concerns.

    Nothing is remembered between steps, so an edit of the database applies to the next token.
    """
    by_source: dict[_Source, list[Request]] = defaultdict(list)
    for request, share in scheduled.items():
        prompt = request.prompt
        if share.needs_logits and prompt.context_index:
            by_source[prompt.context_index].append(request)
        elif share.needs_logits and prompt.searches and db:
            by_source[prompt.document_prefixes].append(request)
    for source, requests in by_source.items():
        if not isinstance(source, SuffixIndex):
            assert db is not None
            try:
                source = db.suffix_index(source)
            except RetroError as error:
                for request in requests:
                    request.error = SearchError(*error.args)
                continue
        _look_up(scheduled, requests, config, source)


def _look_up(
    scheduled: dict[Request, ScheduledRequest],
    requests: list[Request],
    config: RetroConfig,
    index: SuffixIndex,
) -> None:
    ends = [(x.tokens, position + 1) for x in requests for position in scheduled[x].needs_logits]
    suffixes = np.full((len(ends), MAX_SUFFIX), ABSENT)
    for row, (tokens, end) in zip(suffixes, ends, strict=True):
        row[-end:] = tokens[max(0, end - MAX_SUFFIX) : end]
    matches, positions = index.look_up(as_text_tokens(config, suffixes))

    stop = 0
    for request in requests:
        share = scheduled[request]
        start, stop = stop, stop + len(share.needs_logits)
        scheduled[request] = dataclasses.replace(share, suffix_matches=matches[start:stop])
        length = int(matches[stop - 1, 0, 1])
        if length >= _LONG_MATCH and share.random_state is not None:
            request.note_match(index, int(positions[stop - 1, 0]), length)
