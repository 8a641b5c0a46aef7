"""`StoredModel`, the interface to a model on disk in any format."""

from abc import ABC, abstractmethod
from collections.abc import Container, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from retro.config import RetroConfig
from retro.parallel.sharding import shard_tensors
from retro.tokenizer import Tokenizer
from retro.tokenizer.base import NO_PAD_ID

_SAMPLED_ROWS = 64

Recipe = list[dict[str, Any]]  # the settings of each run that has trained a model, in order


@dataclass(frozen=True)
class StoredModel(ABC):
    """A model's config and tokenizer, with weights that are read only when they are asked for."""

    name: str  # the path or Hub name that opens it again
    config: RetroConfig
    tokenizer: Tokenizer | None
    # NAME@COMMIT if it is from the Hub, where `name` may come to mean other weights
    pinned_name: str | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if self.config.original_dtype is None:
            config = replace(self.config, original_dtype=self._original_dtype())
            object.__setattr__(self, "config", config)

    def _original_dtype(self) -> str | None:
        """Infer the dtype in which the weights were published, from the embedding's values.

        Configs often omit or misstate it, but weights that were widened still fit their first dtype
        exactly. Returns None if the model needs no particular precision.
        """
        with self.reading():
            embedding = self.tensor("embedding.weight")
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
        """The dtype that the weights are loaded in by default. None keeps the stored one."""
        return None

    @property
    def recipe(self) -> Recipe:
        """How the model was trained here, as far as that is recorded."""
        return []

    @abstractmethod
    def fingerprint(self) -> str:
        """Return a digest of the weights. This may read all of them."""

    @abstractmethod
    def tensors(self, wanted: Container[str] | None) -> Iterator[tuple[str, Tensor]]:
        """Yield the `wanted` tensors, or all if that is None: unsharded, and under our names."""

    def tensor(self, name: str) -> Tensor | None:
        """Return one unsharded tensor, or None if there is none of that name."""
        return next((tensor for _, tensor in self.tensors({name})), None)

    @abstractmethod
    def reading(self) -> AbstractContextManager[None]:
        """Return a context that turns a failure to read the tensors into a `RetroError`."""

    def load_into(
        self,
        model: nn.Module,
        wanted: Container[str] | None = None,
        device: torch.device | str = "cpu",
        dtype: torch.dtype | None = None,
    ) -> None:
        """Load this rank's shard of each weight into `model`, one full tensor at a time.

        If only some are `wanted`, any others in `model` get memory but no values. On the device
        "meta", this only checks names and shapes.
        """
        shards = {
            name: torch.empty_like(x, device=device, dtype=dtype)
            for name, x in model.state_dict().items()
            if wanted is not None and name not in wanted
        }
        with self.reading():
            for name, shard in shard_tensors(model, self.tensors(wanted)):
                # Copied, so that the model does not depend on a mapped file that may be rewritten.
                shards[name] = shard.to(device, dtype or self.dtype, copy=True).contiguous()
                del shard  # which may be a view of the full tensor
            model.load_state_dict(shards, assign=True)


@dataclass(frozen=True)
class DerivedModel(StoredModel):
    """A model whose tensors are worked out from those of a stored `base`, as they are read."""

    base: StoredModel

    def _original_dtype(self) -> str | None:
        return self.base.config.original_dtype

    @property
    def dtype(self) -> torch.dtype | None:
        return self.base.dtype

    @property
    def recipe(self) -> Recipe:
        return self.base.recipe

    def fingerprint(self) -> str:
        return self.base.fingerprint()

    def reading(self) -> AbstractContextManager[None]:
        return self.base.reading()


def _fits(values: Tensor, dtype: torch.dtype) -> bool:
    return torch.equal(values.to(dtype).to(values.dtype), values)


def _is_imported(config: RetroConfig) -> bool:
    """Return whether `config` has the settings that every Hugging Face model is given."""
    has_no_padding, states_rotary = config.pad_id == NO_PAD_ID, config.rotary_size is not None
    return has_no_padding and states_rotary and not config.eos_separates_documents
