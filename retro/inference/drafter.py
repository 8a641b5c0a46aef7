"""Drafting a request's next tokens from what followed the same text before.

A token is guessed from the longest match in the request's own text, its latest passages, or the
suffix index. The next step decodes the draft along with the newest token, and draws at each
position as usual. The draft holds for as long as it equals the draws, so the output never changes.

A drafted token costs a row in the step, and saves a step if it holds. So a draft goes on while the
chance that all of it holds is worth that row. Guessing takes time too, above all beside a quick
model, so the drafter keeps an account of steps saved and spent, and pauses while that is overdrawn.
Its costs are estimates and not timings, so that the batches are the same from run to run.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakKeyDictionary

from retro.config import RetroConfig
from retro.inference.look_ups import LookUps, Query
from retro.inference.request import Request
from retro.inference.sequence_state import SequenceState

MAX_DRAFT = 7
_RECENT_TOKENS = 8192  # of a request's own text, so that a guess takes a bounded time
_MATCH_LENGTHS = (1, 2, 3, 4, 6, 8, 12, 16, 24)
_BREAK = 0x10FFFF  # the last character, which is no token

_MIN_CHANCE = 0.15  # as even a free row has to be guessed, looked up and checked
_MAX_LOAD = 2 / 3  # where drafts would need a better chance than this, guessing does not pay

_ROUND_MS, _GUESS_MS = 0.15, 0.02  # to guess a token for a batch of drafts, and for each
_MAX_CREDIT = 4.0  # in steps
_ALLOWANCE = 0.03  # of each step, that drafting may cost while it gains nothing

_MEMORY = 0.9  # the share of a request's record of guesses that is left after the next one
_PRIOR_HITS = 2.0  # which that record starts from


class _Speed(NamedTuple):
    """Roughly how long a device takes for a step."""

    fixed_ms: float
    weights_per_ms: float
    doubling_tokens: int  # a step of this many takes twice as long as a step of one


_CPU, _GPU = _Speed(1.0, 6e6, 6), _Speed(0.8, 1e9, 64)


class Guess(NamedTuple):
    chance: float  # that it is drawn, for an average request
    token: int


_NO_GUESS = Guess(0.0, -1)


@dataclass(eq=False)
class _Record:
    """What the drafter knows of one request. Texts have a character for each token."""

    text: str = ""  # the request's latest tokens, and then its draft
    num_tokens: int = 0  # that it had at its last guess
    num_drafted: int = 0
    passages: str = ""
    num_chunks: int = 0  # that it had when `passages` was made

    guesses: list[Guess] = field(default_factory=list)  # its draft, and the guess that was left out
    hits: float = 0.0  # of its recent guesses
    expected_hits: float = 0.0

    @property
    def trust(self) -> float:
        """How much better its guesses have lately been than an average request's."""
        return (self.hits + _PRIOR_HITS) / (self.expected_hits + _PRIOR_HITS)

    def check_guesses(self, request: Request) -> None:
        """Compare the last guesses with the tokens that were drawn, up to the first wrong one."""
        drawn = request.tokens[self.num_tokens : self.num_tokens + len(self.guesses)]
        for guess, token in zip(self.guesses, drawn, strict=False):
            self.hits = _MEMORY * self.hits + (guess.token == token)
            self.expected_hits = _MEMORY * self.expected_hits + guess.chance
            if guess.token != token:
                break
        self.guesses = []

    def catch_up(self, request: Request) -> None:
        """Bring the texts up to date with `request`."""
        start = max(self.num_tokens, len(request.tokens) - _RECENT_TOKENS)
        kept = self.text[: len(self.text) - self.num_drafted]
        self.text = (kept + _as_text(request.tokens[start:]))[-_RECENT_TOKENS:]
        self.num_tokens, self.num_drafted = len(request.tokens), 0
        if self.num_chunks != len(request.sources):
            self.num_chunks = len(request.sources)
            self.passages = "".join(
                _as_text(x.token_ids) + chr(_BREAK) for x in request.sources[-1]
            )

    def guess(self, with_passages: bool) -> Guess:
        """Return what followed the latest of the text's longest matches."""
        source, guess = self.passages + self.text if with_passages else self.text, _NO_GUESS
        end = len(source) - 1
        for length in _MATCH_LENGTHS:
            start = source.rfind(self.text[-length:], 0, end)
            if start < 0 or length > len(self.text):
                break
            end = start + length
            guess = Guess(_chance_after(length), ord(source[end]))
        return guess


class Drafter:
    """Gives decoding requests their drafts. With `ignores_load`, each drafts as if it ran alone."""

    def __init__(
        self, config: RetroConfig, num_weights: int, is_on_gpu: bool, ignores_load: bool
    ) -> None:
        self._config, self._ignores_load = config, ignores_load
        speed = _GPU if is_on_gpu else _CPU
        self._doubling_tokens = speed.doubling_tokens
        self._step_ms = speed.fixed_ms + num_weights / speed.weights_per_ms
        self._credit = _MAX_CREDIT  # the steps that drafts have lately saved, less their cost
        self._records: WeakKeyDictionary[Request, _Record] = WeakKeyDictionary()

    def propose(self, states: list[SequenceState], look_ups: LookUps) -> None:
        """Fill the empty `draft` of each of `states`, which are all that the step decodes."""
        batch_size = 1 if self._ignores_load else len(states)
        row_cost = 1 / (batch_size + self._doubling_tokens)  # in steps
        if row_cost * batch_size >= _MAX_LOAD or (self._credit < 0 and not self._ignores_load):
            return
        step_ms = self._step_ms / (row_cost * self._doubling_tokens)
        chances = {state: 1.0 for state in states if self._is_guessing(state.request)}
        while chances:
            self._credit -= (_ROUND_MS + _GUESS_MS * len(chances)) / step_ms
            chances = self._extend(chances, look_ups, max(_MIN_CHANCE, row_cost * batch_size))
        self._credit -= row_cost * sum(len(state.draft) for state in states)

    def record_step(self, batch_size: int, num_accepted: int) -> None:
        """Note how many drafted tokens held in a step that decoded `batch_size` requests."""
        self._credit = min(_MAX_CREDIT, self._credit + _ALLOWANCE + num_accepted / batch_size)

    def _is_guessing(self, request: Request) -> bool:
        record = self._records.get(request)
        if record is None:
            record = self._records[request] = _Record()
        if record.guesses:
            record.check_guesses(request)
        if not (self._has_room(request, 0) and self._may_draft(request.tokens[-1])):
            return False
        record.catch_up(request)
        return True

    def _extend(
        self, chances: dict[SequenceState, float], look_ups: LookUps, min_chance: float
    ) -> dict[SequenceState, float]:
        """Add a token to each draft where that pays. Return the chances of those that go on."""
        going_on, guesses = {}, self._guesses(list(chances), look_ups)
        for (state, chance), guess in zip(chances.items(), guesses, strict=True):
            record = self._records[state.request]
            record.guesses.append(guess)
            chance *= min(1.0, guess.chance * record.trust)
            if chance < min_chance or not self._may_draft(guess.token):
                continue
            state.draft.append(guess.token)
            record.text += chr(guess.token)
            record.num_drafted += 1
            if self._has_room(state.request, len(state.draft)):
                going_on[state] = chance
        return going_on

    def _guesses(self, states: list[SequenceState], look_ups: LookUps) -> list[Guess]:
        """Guess the token after each draft."""
        # An index has the passages too, and also says how often each token followed.
        own = [self._records[x.request].guess(not look_ups.index_for(x)) for x in states]
        found = look_ups.find([Query(x, len(x.tokens) + len(x.draft)) for x in states])
        if found is None:
            return own
        return list(map(_better_of, own, found[0][:, 0].tolist()))

    def _has_room(self, request: Request, num_drafted: int) -> bool:
        """Return whether a draft may grow. It stops before a token that would need a search."""
        length = len(request.tokens) + num_drafted + 1
        ends_chunk = request.reads_neighbors and length % self._config.chunk_size == 0
        return num_drafted < MAX_DRAFT and length < request.max_length and not ends_chunk

    def _may_draft(self, token: int) -> bool:
        """Return whether `token` is ordinary text, so that what follows is in the same document."""
        config = self._config
        return 0 <= token < config.vocab_size and token not in (config.pad_id, config.eos_id)


def _as_text(tokens: Iterable[int]) -> str:
    return "".join([chr(token % _BREAK) for token in tokens])  # padding may be negative


def _chance_after(length: int) -> float:
    """Return how often a match of `length` tokens goes on, as fitted for SmolLM2-135M."""
    return length / (length + 2)


def _better_of(own: Guess, match: list[int]) -> Guess:
    """Choose between a guess from the request's texts, and the suffix index's best `match`."""
    token, length, count, _, suffix_count, *_ = match
    if not length:
        return own
    chance = _chance_after(length) * count / suffix_count
    if token == own.token:
        return Guess(1 - (1 - chance) * (1 - own.chance), token)
    return max(own, Guess(chance, token))
