"""What passes between the scheduler and the model runner, which may be in other processes.

The runner remembers each running request by its batch slot, so a step carries only what is new.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from retro.inference.sampler import Logprob, SamplingParams
from retro.store.arrays import Array


class NewRequest(NamedTuple):
    """What the runner is told once, when a request is admitted."""

    tokens: Array  # the prompt, and any output from before a preemption
    block_table: Array  # the cache's blocks for those tokens, in order
    prompt_length: int
    params: SamplingParams
    seed: int
    is_long: bool  # whether its keys take the long factors of LongRoPE


@dataclass
class ScheduledRequest:
    """A request's share of a step's prefill: the positions from `start` up to `end`."""

    batch_slot: int
    start: int
    end: int
    new: NewRequest | None  # only in its first step

    # For each of the w chunks whose neighbours those positions read.
    neighbor_ids: Array | None  # [w, r, 2m]; None with retrieval off
    needs_encoding: list[bool]  # [w]: whether there are any, and they are yet to be encoded

    scored: range  # the positions whose logits score the prompt token after them
    samples: bool  # whether a token is drawn at the last position
    suffix_matches: Array | None = None  # [p, k, 7], for the p positions of `needs_logits`

    @property
    def needs_logits(self) -> range:
        """The last few positions, which include all that score or sample a token."""
        if self.scored:
            return range(self.scored.start, self.end)
        return range(self.end - self.samples, self.end)


@dataclass
class ScheduledTokens:
    """The t tokens that a step decodes: each request's newest, and then any draft of it."""

    batch_slots: Array  # [t]
    positions: Array  # [t]: the index of each in its request's tokens
    tokens: Array  # [t]
    blocks: Array  # [t]: the cache's block for each

    reads_neighbors: bool  # whether any of the requests does
    chunk_ends: list[int]  # [c]: the tokens that complete a chunk, and so read new neighbours
    neighbor_ids: Array  # [c, r, 2m]: those neighbours
    suffix_matches: Array | None = None  # [t, k, 7]


class ScheduledStep(NamedTuple):
    """The work of one step. A step with none only checks that all ranks are alive."""

    decoding: ScheduledTokens | None
    prefills: list[ScheduledRequest]


@dataclass
class StepOutput:
    """What a step computed. It draws for each decoded token, then for each prefill that samples."""

    tokens: list[int] = field(default_factory=list)  # of each draw, or `NOT_FINITE`
    logprobs: dict[int, Logprob] = field(default_factory=dict)  # by draw, where they are wanted
    # For each prefill, the scores of its prompt tokens, or None if its logits are not finite.
    prompt_logprobs: list[list[Logprob] | None] = field(default_factory=list)
