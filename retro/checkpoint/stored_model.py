"""A model whose weights are yet to be read, wherever they come from."""

from abc import ABC, abstractmethod
from collections.abc import Container, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from retro.config import RetroConfig
from retro.parallel.sharding import shardings_of
from retro.tokenizer import Tokenizer
from retro.tokenizer.base import NO_PAD_ID

_SAMPLED_ROWS = 64


@dataclass(frozen=True)
class StoredModel(ABC):
    name: str  # by which a command finds it again
    config: RetroConfig
    tokenizer: Tokenizer | None

    def __post_init__(self) -> None:
        if self.config.original_dtype is None:
            config = replace(self.config, original_dtype=self._original_dtype())
            object.__setattr__(self, "config", config)

    def _original_dtype(self) -> str | None:
        """Tell from the embedding's values which dtype the weights came in, if that matters.

        Configs often omit or misstate it, and weights that were widened still fit their first one.
        """
        with self.reading():
            _, embedding = next(self.tensors({"embedding.weight"}), (None, None))
            if embedding is None:
                return None  # loading says what is missing
            rows = embedding[:: max(1, len(embedding) // _SAMPLED_ROWS)]
        fits_bf16 = rows.dtype != torch.float16 and _fits(rows, torch.bfloat16)
        if not fits_bf16 and _fits(rows, torch.float16):
            return "float16"
        if not _is_imported(self.config):
            return None  # it was trained here, for mixed precision
        return "bfloat16" if fits_bf16 else "float32"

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
            for name, tensor in self.tensors(model.state_dict().keys() if is_stage else None):
                shard = shardings[name].shard(tensor) if name in shardings else tensor
                # Copied, so that the model does not depend on a mapped file that may be rewritten.
                shards[name] = shard.to(device, dtype or self.dtype, copy=True).contiguous()
            model.load_state_dict(shards, assign=True)


def _fits(values: Tensor, dtype: torch.dtype) -> bool:
    return torch.equal(values.to(dtype).to(values.dtype), values)


def _is_imported(config: RetroConfig) -> bool:
    """Whether `config` has the settings that every model from Hugging Face is given."""
    has_no_padding, states_rotary = config.pad_id == NO_PAD_ID, config.rotary_size is not None
    return has_no_padding and states_rotary and not config.eos_separates_documents
