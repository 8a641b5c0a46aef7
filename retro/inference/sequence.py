"""A prompt on its way to becoming a completion."""

from dataclasses import dataclass, field

import torch

from retro.retrieval.database import Passage


@dataclass(frozen=True)
class Completion:
    text: str  # of the new tokens; empty if there is no tokenizer
    token_ids: list[int]  # the new ones, with the end-of-text token if that stopped them
    finish_reason: str  # "stop" or "length"
    sources: list[list[Passage]]  # for each complete chunk of prompt plus output


@dataclass(eq=False)
class Sequence:
    tokens: list[int]
    prompt_length: int
    max_length: int
    generator: torch.Generator | None = None
    contexts: list[Passage] | None = None  # what every chunk reads, in place of a search
    sources: list[list[Passage]] = field(default_factory=list)
    stopped: bool = False
    lane: int = -1
    blocks: list[int] = field(default_factory=list)

    @property
    def is_finished(self) -> bool:
        return self.stopped or len(self.tokens) >= self.max_length
