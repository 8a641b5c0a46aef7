"""A model whose weights are yet to be read, wherever they come from."""

from abc import ABC, abstractmethod
from collections.abc import Container, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from retro.config import RetroConfig
from retro.parallel.sharding import shardings_of
from retro.tokenizer import Tokenizer


@dataclass(frozen=True)
class StoredModel(ABC):
    name: str  # by which a command finds it again
    config: RetroConfig
    tokenizer: Tokenizer | None

    @property
    def dtype(self) -> torch.dtype | None:
        """What it loads as by default. None is as stored."""
        return None

    @abstractmethod
    def fingerprint(self) -> str:
        """Of the weights, all of which it reads."""

    @abstractmethod
    def tensors(self, wanted: Container[str] | None) -> Iterator[tuple[str, Tensor]]:
        """Whole tensors under our names, one at a time: those `wanted`, or else all."""

    @abstractmethod
    def reading(self) -> AbstractContextManager[None]:
        """Turns a failure to read the tensors into a message."""

    def load_into(
        self,
        model: nn.Module,
        is_stage: bool = False,
        device: str = "cpu",
        dtype: torch.dtype | None = None,
    ) -> None:
        """Give `model` its shards. Onto the device "meta", this only checks names and shapes."""
        shardings, shards = shardings_of(model), {}
        with self.reading():
            for name, whole in self.tensors(model.state_dict().keys() if is_stage else None):
                shard = shardings[name].shard(whole) if name in shardings else whole
                # Copied, so that the model does not depend on a mapped file that may be rewritten.
                shards[name] = shard.to(device, dtype or self.dtype, copy=True).contiguous()
            model.load_state_dict(shards, assign=True)
