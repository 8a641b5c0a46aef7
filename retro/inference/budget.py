"""How much work one step may do, as every request that arrives meanwhile waits for its end."""

from dataclasses import dataclass
from typing import Self

import torch

from retro.config import RetroConfig
from retro.config.serving import Capacity

_KEY_READING_COST = 4  # fetching a piece's keys takes as long as scoring them for so many queries
_KEYS_PER_HIDDEN_UNIT = 6  # at so many keys, a token's attention costs as much as its matmuls
_FEWEST_KEYS = 2048
_CPU_PRODUCTS = 2**35  # of tokens and weights in a step: a few tenths of a second on two cores
_FEWEST_CPU_TOKENS = 64


def default_prefill_tokens(model: torch.nn.Module) -> int:
    """Return as many prompt tokens as keep a step of `model` short on its device."""
    most, weights = Capacity.prefill_tokens, list(model.parameters())
    assert most is not None
    if not weights[0].is_cpu and torch.cuda.is_available():
        return most
    fitting = _CPU_PRODUCTS // sum(weight.numel() for weight in weights)
    return min(most, max(_FEWEST_CPU_TOKENS, 16 * round(fitting / 16)))


@dataclass
class Budget:
    """Prompt tokens, and attention scores, of which a token needs one for each before it."""

    tokens: int
    scores: int

    @classmethod
    def for_step(cls, config: RetroConfig, cache_tokens: int, prefill_tokens: int) -> Self:
        """Return a budget that lets a full cache of requests decode, unless they share blocks."""
        keys = max(_FEWEST_KEYS, _KEYS_PER_HIDDEN_UNIT * config.hidden_size)
        return cls(
            prefill_tokens, max(prefill_tokens * keys, (1 + _KEY_READING_COST) * cache_tokens)
        )

    def split_off(self, shares: int) -> "Budget":
        """Move one of so many equal `shares` into a budget of its own."""
        share = Budget(-(-self.tokens // shares), -(-self.scores // shares))
        self.tokens -= share.tokens
        self.scores -= share.scores
        return share

    def take_back(self, share: "Budget") -> None:
        self.tokens += share.tokens
        self.scores += share.scores

    def spend(self, computed: int, pending: int, *, is_new_piece: bool, may_overdraw: bool) -> int:
        """Pay for as many as possible of the `pending` tokens after `computed`, and count them.

        With `may_overdraw`, any scores that are left buy one token, however deep it lies.
        """
        is_decoding = pending == 1
        wanted = 1 if is_decoding else min(pending, self.tokens)
        if wanted <= 0 or self.scores <= 0:
            return 0
        keys, reading = computed + wanted, _KEY_READING_COST * is_new_piece
        count = min(wanted, max(self.scores // keys - reading, int(may_overdraw)))
        if count:
            self.tokens -= 0 if is_decoding else count
            self.scores -= (count + reading) * keys
        return count
