"""What passes between the scheduler and the model runner, which may be in other processes."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from retro.inference.sampler import Logprob, SamplingParams
from retro.store.arrays import Array

RandomState = int | Array  # a seed until the first draw, and then a generator's state


@dataclass(frozen=True)
class ScheduledRequest:
    """One request's share of a step: the `tokens` after those that are computed already."""

    tokens: Sequence[int]  # from the start of the prompt to the last that this step computes
    num_computed_tokens: int  # before this step; their keys and values are in the cache
    block_table: list[int]  # the cache's blocks for the request's tokens, in order
    batch_slot: int  # the cache's row for the keys and values of the request's latest neighbours

    # For each of the w chunks whose neighbours this step's tokens read. While decoding, w is 1.
    neighbor_ids: Array | None  # [w, r, 2m]; None with retrieval off
    needs_encoding: list[bool]  # [w]: whether there are any, and they are yet to be encoded

    # For the prompt's log-probabilities.
    targets: Sequence[int]  # the prompt tokens to score; empty if none are wanted
    first_scored: int  # the position whose logits score the first target

    # For sampling.
    params: SamplingParams
    prompt_length: int
    random_state: RandomState | None  # None if no token is to be sampled, as in mid-prompt

    # [p, k, 7], for the p positions of `needs_logits`. None if the suffix head is off.
    suffix_matches: Array | None = None

    @property
    def needs_logits(self) -> range:
        """The last few positions, which include all that score a target or sample a token."""
        end = len(self.tokens)
        if self.targets:
            return range(self.first_scored, end)
        return range(end - (self.random_state is not None), end)


@dataclass
class StepOutput:
    """What a step computed for one request."""

    token: int | None = None  # None if none was sampled
    logprob: Logprob | None = None
    prompt_logprobs: list[Logprob] = field(default_factory=list)
    random_state: RandomState = 0  # after the draw
    is_finite: bool = True  # False if the logits overflowed, which fails the request
