"""LoRA: starting low-rank updates for a stored model, and merging them into its weights."""

from collections.abc import Container, Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from retro.checkpoint.stored_model import DerivedModel, StoredModel
from retro.config import RetroConfig
from retro.model.transformer import TransformerStack
from retro.ops.deferred import one_at_a_time
from retro.ops.tensors import wide_dtype
from retro.parallel.groups import Groups
from retro.parallel.layers import lora_factors, lora_scale


def is_lora(parameter_name: str) -> bool:
    """Return whether a parameter is one of the two factors of a low-rank update."""
    return parameter_name.endswith((".lora_a", ".lora_b"))


@dataclass(frozen=True)
class WithLora(DerivedModel):
    """The weights of `base`, and updates of the rank in `config` that change nothing at first."""

    seed: int

    def tensors(self, wanted: Container[str] | None) -> Iterator[tuple[str, Tensor]]:
        yield from self.base.tensors(wanted)
        build = partial(self._new_weights, _updated_linears(self.config))
        yield from one_at_a_time(build, self.seed, wanted)

    def _new_weights(self, shapes: dict[str, torch.Size]) -> dict[str, Tensor]:
        factors: dict[str, Tensor] = {}
        for linear, (outputs, inputs) in shapes.items():
            a, b = lora_factors(outputs, inputs, self.config.lora_rank)
            factors |= {f"{linear}.lora_a": a, f"{linear}.lora_b": b}
        return factors


@dataclass(frozen=True)
class Merged(DerivedModel):
    """The weights of `base` with its updates added, so that they cost no time."""

    def tensors(self, wanted: Container[str] | None) -> Iterator[tuple[str, Tensor]]:
        linears = _updated_linears(self.base.config)
        factors = dict(self.base.tensors({f"{x}.lora_{y}" for x in linears for y in "ab"}))
        scale = lora_scale(self.base.config.lora_rank)
        for name, tensor in self.base.tensors(wanted):
            linear = name.removesuffix(".weight")
            if linear in linears:
                wide = wide_dtype(tensor)
                a, b = (factors[f"{linear}.lora_{x}"].to(wide) for x in "ab")
                yield name, tensor.to(wide).addmm(b, a, alpha=scale).to(self.dtype or tensor.dtype)
            elif not is_lora(name):
                yield name, tensor


def merged(stored: StoredModel) -> StoredModel:
    """Return `stored` without low-rank updates: any that it has are added to its weights."""
    if not stored.config.lora_rank:
        return stored
    config = replace(stored.config, lora_rank=0)
    return Merged(stored.name, config, stored.tokenizer, stored, pinned_name=stored.pinned_name)


def with_lora(stored: StoredModel, rank: int, seed: int) -> StoredModel:
    """Return `stored` with any updates merged, and with new ones of `rank` unless that is 0."""
    base = merged(stored)
    if not rank:
        return base
    return WithLora(base.name, replace(base.config, lora_rank=rank), base.tokenizer, base, seed)


def _updated_linears(config: RetroConfig) -> dict[str, torch.Size]:
    """Return the shape of each linear layer's weight that has an update, by the layer's name."""
    with torch.device("meta"):
        layers = TransformerStack(config, map(config.layer, range(config.num_layers)), Groups())
    return {
        name: module.get_parameter("weight").shape
        for name, module in layers.named_modules(prefix="layers")
        if getattr(module, "lora_a", None) is not None
    }
