"""How much work one step may take on."""

import bisect
import itertools
from dataclasses import dataclass
from typing import Self

from retro.config import RetroConfig

_CACHE_READ_COST = 4  # reading a request's keys takes as long as scoring them for this many queries
_KEYS_PER_HIDDEN_UNIT = 6  # with this many keys, a token's attention costs as much as its matmuls
_MIN_KEYS = 2048


@dataclass
class TokenBudget:
    """The work that a step may still take on.

    A token needs an attention score for each token before it. So counting scores as well as tokens
    keeps a step deep in a long prompt as short as any other. Decoding spends only scores.
    """

    prefill_tokens: int
    attention_scores: int

    @classmethod
    def for_step(cls, config: RetroConfig, cache_tokens: int, prefill_tokens: int) -> Self:
        """Return a budget that lets a full cache of requests decode, unless they share blocks."""
        keys_per_token = max(_MIN_KEYS, _KEYS_PER_HIDDEN_UNIT * config.hidden_size)
        decoding_scores = (1 + _CACHE_READ_COST) * cache_tokens
        return cls(prefill_tokens, max(prefill_tokens * keys_per_token, decoding_scores))

    def spend_on_decoding(self, lengths: list[int], may_overdraw: bool) -> int:
        """Pay for the next token of as many as possible of the requests with these `lengths`."""
        totals = [0, *itertools.accumulate(lengths)]
        count = bisect.bisect_right(totals, self.attention_scores // (1 + _CACHE_READ_COST)) - 1
        count = max(count, int(may_overdraw and self.attention_scores > 0 and bool(lengths)))
        self.attention_scores -= (1 + _CACHE_READ_COST) * totals[count]
        return count

    def spend_on_prompt(
        self, num_computed: int, num_uncomputed: int, is_in_step: bool, may_overdraw: bool
    ) -> int:
        """Pay for as many of a request's uncomputed tokens as possible, and return how many.

        A request that `is_in_step` has paid for reading its keys already. With `may_overdraw`, any
        scores that are left buy one token, however many keys it has.
        """
        is_free = num_uncomputed == 1  # as in decoding
        wanted = 1 if is_free else min(num_uncomputed, self.prefill_tokens)
        if wanted <= 0 or self.attention_scores <= 0:
            return 0
        num_keys = num_computed + wanted
        read_cost = 0 if is_in_step else _CACHE_READ_COST
        num_tokens = min(wanted, self.attention_scores // num_keys - read_cost)
        if num_tokens <= 0:
            if not may_overdraw:
                return 0
            num_tokens = 1
        if not is_free:
            self.prefill_tokens -= num_tokens
        self.attention_scores -= (num_tokens + read_cost) * num_keys
        return num_tokens

    def split_off(self, num_shares: int) -> Self:
        """Move one of `num_shares` equal shares, rounded up, into a budget of its own."""
        prefill_tokens = -(-self.prefill_tokens // num_shares)
        attention_scores = -(-self.attention_scores // num_shares)
        self.prefill_tokens -= prefill_tokens
        self.attention_scores -= attention_scores
        return type(self)(prefill_tokens, attention_scores)

    def take_back(self, share: Self) -> None:
        """Add what is left of a `share` that was split off."""
        self.prefill_tokens += share.prefill_tokens
        self.attention_scores += share.attention_scores
