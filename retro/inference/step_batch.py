"""What passes between the scheduler and the model, which may be in other processes."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from retro.inference.sampler import Logprob, SamplingParams
from retro.store.arrays import Array

RandomState = int | Array  # a seed, until the first draw


@dataclass(frozen=True)
class ScheduledRequest:
    """One request's share of a step: its `tokens` from `start`."""

    tokens: Sequence[int]
    start: int
    blocks: list[int]
    lane: int
    neighbor_ids: Array | None  # [w, r, 2m], for each chunk read; None with retrieval off
    new_neighbors: list[bool]  # [w]: to be encoded, as they are neither absent nor in the lane
    targets: Sequence[int]  # prompt tokens to score, of which the first follows `first_scored`
    first_scored: int
    params: SamplingParams
    prompt_length: int
    random_state: RandomState | None  # None if no token is to be drawn


@dataclass
class StepOutput:
    token: int | None = None
    logprob: Logprob | None = None
    prompt_logprobs: list[Logprob] = field(default_factory=list)
    random_state: RandomState = 0
    is_finite: bool = True
