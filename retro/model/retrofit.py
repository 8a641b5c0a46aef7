"""Adding retrieval to a model that has none."""

from collections.abc import Container, Iterator
from dataclasses import dataclass

from torch import Tensor, nn

from retro.checkpoint.stored_model import DerivedModel
from retro.model.copy_head import CopyHead
from retro.model.encoder import Encoder
from retro.model.lora import is_lora
from retro.model.suffix_head import SuffixHead
from retro.model.transformer import TransformerLayer
from retro.ops.deferred import one_at_a_time
from retro.parallel.groups import Groups

_RETRIEVAL_MODULES = ("encoder", "copy_head", "suffix_head")


def serves_retrieval(parameter_name: str) -> bool:
    """Return whether the same model without retrieval would lack this parameter."""
    parts = parameter_name.split(".")
    return any(part in _RETRIEVAL_MODULES or part.startswith("cross_") for part in parts)


def is_base(parameter_name: str) -> bool:
    """Return whether a parameter neither serves retrieval nor is a low-rank update."""
    return not (serves_retrieval(parameter_name) or is_lora(parameter_name))


def freeze_base(model: nn.Module) -> None:
    """Freeze all but the parameters that serve retrieval, and any low-rank updates.

    Without those, the backward pass stops at the first cross-attention, and saves nothing below it.
    """
    for name, parameter in model.named_parameters():
        if is_base(name):
            parameter.requires_grad_(False)


def has_frozen_base(model: nn.Module) -> bool:
    """Return whether `freeze_base` would change nothing."""
    return not any(x.requires_grad for name, x in model.named_parameters() if is_base(name))


@dataclass(frozen=True)
class Retrofitted(DerivedModel):
    """The weights of `base`, and starting ones for the retrieval that `config` adds."""

    seed: int

    def tensors(self, wanted: Container[str] | None) -> Iterator[tuple[str, Tensor]]:
        yield from self.base.tensors(wanted)
        yield from one_at_a_time(self._new_weights, self.seed, wanted)

    def _new_weights(self) -> dict[str, Tensor]:
        config, unsharded = self.config, Groups()
        weights: dict[str, Tensor] = {}

        def keep(prefix: str, module: nn.Module) -> None:
            state = module.state_dict(prefix=f"{prefix}.").items()
            weights.update((name, x) for name, x in state if serves_retrieval(name))

        for layer in config.cross_attention_layers:
            keep(f"layers.{layer}", TransformerLayer(config, config.layer(layer), unsharded))
        if config.reads_neighbors:
            keep("encoder", Encoder(config, unsharded))
        if config.reads_neighbors and config.copy_head:
            keep("copy_head", CopyHead(config))
        if config.suffix_head:
            keep("suffix_head", SuffixHead(config))
        return weights
