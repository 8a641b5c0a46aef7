"""A new model's starting weights, in the form of a stored model."""

import hashlib
from collections.abc import Container, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Self

from torch import Tensor

from retro.checkpoint.stored_model import StoredModel
from retro.config import RetroConfig
from retro.model.retro import RetroModel
from retro.ops.deferred import one_at_a_time
from retro.parallel.groups import Groups


@dataclass(frozen=True)
class Drawn(StoredModel):
    """The weights that `RetroModel` has under `seeded_init(seed)`, drawn as they are read."""

    seed: int

    @classmethod
    def of(cls, config: RetroConfig, seed: int) -> Self:
        """Describe the starting weights of `config`. This draws nothing."""
        return cls(f"the starting weights of seed {seed}", config, None, seed)

    def _original_dtype(self) -> None:
        return None

    def fingerprint(self) -> str:
        return hashlib.sha256(repr((self.config, self.seed)).encode()).hexdigest()

    def tensors(self, wanted: Container[str] | None) -> Iterator[tuple[str, Tensor]]:
        def build() -> dict[str, Tensor]:
            return RetroModel(self.config, Groups()).state_dict()

        return one_at_a_time(build, self.seed, wanted)

    def reading(self) -> AbstractContextManager[None]:
        return nullcontext()
