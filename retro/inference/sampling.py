"""Choosing the next token."""

from dataclasses import dataclass

import torch
from torch import Tensor

from retro.config.settings import Settings


@dataclass(frozen=True, kw_only=True)
class SamplingParams(Settings):
    max_new_tokens: int = 64
    temperature: float = 1.0  # 0 always takes the likeliest token
    ignore_eos: bool = False
    seed: int | None = None  # None draws from PyTorch's global generator

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_at_least(0, "max_new_tokens", "temperature")
        self._check("seed", 0 <= (self.seed or 0) < 2**63, "from 0 to 2**63 - 1")

    def generator(self) -> torch.Generator | None:
        return None if self.seed is None else torch.Generator().manual_seed(self.seed)


def sample(logits: Tensor, temperature: float, generator: torch.Generator | None) -> int:
    """Draw a token from `logits` [vocabulary], which are on the CPU."""
    if temperature == 0:
        return int(logits.argmax())
    probabilities = ((logits.double() - logits.max()) / temperature).softmax(-1)
    return int(torch.multinomial(probabilities, 1, generator=generator))
