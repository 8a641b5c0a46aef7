"""Looking suffixes up, for the suffix head and for drafts. This is quick, so a step does it."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from retro.config import RetroConfig
from retro.errors import RetroError
from retro.inference.input_processor import InputProcessor
from retro.inference.request import LongMatch, SearchError
from retro.inference.scheduled import ScheduledRequest, ScheduledTokens
from retro.inference.sequence_state import SequenceState
from retro.retrieval.prompts import as_text_tokens
from retro.retrieval.suffixes.index import MATCH_SHAPE, SuffixIndex
from retro.retrieval.suffixes.sorting import MAX_SUFFIX
from retro.store.arrays import ABSENT, Array

_LONG_MATCH = 8  # tokens, from which on a match's document is named among the sources


class Query(NamedTuple):
    """The suffix of a request's tokens and draft that ends before the position `end`."""

    state: SequenceState
    end: int


class LookUps:
    """The look-ups of one step. An edit of the database applies from the next step on."""

    def __init__(self, processor: InputProcessor) -> None:
        self._config: RetroConfig = processor.model_config
        self._db = processor.db if processor.reads_db_tokens else None
        self._revision: object = None

    def add_to_decoding(self, states: list[SequenceState], scheduled: ScheduledTokens) -> None:
        """Give a suffix head its matches for the newest tokens and drafts of `states`."""
        queries = [
            Query(state, len(state.tokens) + drafted)
            for state in states
            for drafted in range(len(state.draft) + 1)
        ]
        scheduled.suffix_matches = self._for_head(queries)

    def add_to_prefills(self, prefills: dict[SequenceState, ScheduledRequest]) -> None:
        """Give a suffix head its matches for the positions whose logits are needed."""
        queries = [Query(state, n + 1) for state, x in prefills.items() for n in x.needs_logits]
        matches, stop = self._for_head(queries), 0
        if matches is None:
            return
        for scheduled in prefills.values():
            start, stop = stop, stop + len(scheduled.needs_logits)
            scheduled.suffix_matches = matches[start:stop]

    def find(self, queries: Sequence[Query]) -> tuple[Array, Array] | None:
        """Return the matches [n, k, 7] of `queries`, and where each one's best match ends [n].

        A request without an index gets zeros, and the result is None if none has an index.
        """
        by_index: dict[SuffixIndex, list[int]] = defaultdict(list)
        for number, query in enumerate(queries):
            if index := self.index_for(query.state):
                by_index[index].append(number)
        if not by_index:
            return None
        suffixes = np.full((len(queries), MAX_SUFFIX), ABSENT)
        for row, (state, end) in zip(suffixes, queries, strict=True):
            suffix = state.tokens[max(0, end - MAX_SUFFIX) : end]
            suffix.extend(state.draft[: max(0, end - len(state.tokens))])
            row[-len(suffix) :] = suffix
        suffixes = as_text_tokens(self._config, suffixes)
        matches = np.zeros((len(queries), *MATCH_SHAPE), np.int32)
        positions = np.zeros(len(queries), np.int64)
        for index, numbers in by_index.items():
            found = index.look_up(suffixes[numbers])
            matches[numbers], positions[numbers] = found.matches, found.positions[:, 0]
        return matches, positions

    def _for_head(self, queries: Sequence[Query]) -> Array | None:
        """Return the matches of `queries`, and tell the requests which long ones they may read."""
        found = self.find(queries)
        if found is None:
            return None
        matches, positions = found
        for state, _ in queries:
            state.request.long_matches = {}
        for number in np.flatnonzero(matches[:, 0, 1] >= _LONG_MATCH).tolist():
            state, end = queries[number]
            index, length = self.index_for(state), int(matches[number, 0, 1])
            assert index is not None
            state.request.long_matches[end] = LongMatch(index, int(positions[number]), length)
        return matches

    def index_for(self, state: SequenceState) -> SuffixIndex | None:
        """Return where a request's suffixes are looked up. A failure ends only that request.

        It keeps its index until an edit, as the database remembers those of only a few filters.
        """
        request, db, has_head = state.request, self._db, self._config.suffix_head
        if not request.prompt.uses_database or db is None:
            return request.prompt.context_index
        try:
            self._revision = self._revision or (db, db.fingerprint)
            if state.index_revision != self._revision:
                state.suffix_index = None
                if has_head or db.has_suffix_index:  # drafts alone are no reason to build one
                    state.suffix_index = db.suffix_index(request.prompt.document_prefixes)
                state.index_revision = self._revision
        except RetroError as error:
            if has_head:
                request.error = SearchError(*error.args)
            return None
        return state.suffix_index
