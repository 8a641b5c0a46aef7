"""Adding retrieval to a model that has none."""

from collections.abc import Container, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass

from torch import Tensor, nn

from retro.checkpoint.stored_model import StoredModel
from retro.model.copy_head import CopyHead
from retro.model.encoder import Encoder
from retro.model.suffix_head import SuffixHead
from retro.model.transformer import TransformerLayer
from retro.model.weights import seeded_init
from retro.parallel.groups import Groups

_RETRIEVAL_MODULES = ("encoder", "copy_head", "suffix_head")


def serves_retrieval(parameter_name: str) -> bool:
    """Return whether the same model without retrieval would lack this parameter."""
    parts = parameter_name.split(".")
    return any(part in _RETRIEVAL_MODULES or part.startswith("cross_") for part in parts)


def freeze_base(model: nn.Module) -> None:
    """Freeze all but the parameters that serve retrieval.

    The backward pass then stops at the first cross-attention, and saves nothing below it.
    """
    for name, parameter in model.named_parameters():
        if not serves_retrieval(name):
            parameter.requires_grad_(False)


def has_frozen_base(model: nn.Module) -> bool:
    """Return whether only parameters that serve retrieval can learn."""
    return not any(
        x.requires_grad for name, x in model.named_parameters() if not serves_retrieval(name)
    )


@dataclass(frozen=True)
class Retrofitted(StoredModel):
    """The weights of `base`, and starting ones for the retrieval that `config` adds."""

    base: StoredModel
    seed: int

    def fingerprint(self) -> str:
        return self.base.fingerprint()

    def reading(self) -> AbstractContextManager[None]:
        return self.base.reading()

    def tensors(self, wanted: Container[str] | None) -> Iterator[tuple[str, Tensor]]:
        yield from self.base.tensors(wanted)
        for name, tensor in self._new_weights().items():
            if wanted is None or name in wanted:
                yield name, tensor

    def _new_weights(self) -> dict[str, Tensor]:
        config, unsharded = self.config, Groups()
        weights: dict[str, Tensor] = {}

        def keep(prefix: str, module: nn.Module) -> None:
            state = module.state_dict(prefix=f"{prefix}.").items()
            weights.update((name, x) for name, x in state if serves_retrieval(name))

        with seeded_init(self.seed):
            for layer in config.cross_attention_layers:
                keep(f"layers.{layer}", TransformerLayer(config, config.layer(layer), unsharded))
            if config.reads_neighbors:
                keep("encoder", Encoder(config, unsharded))
            if config.reads_neighbors and config.copy_head:
                keep("copy_head", CopyHead(config))
            if config.suffix_head:
                keep("suffix_head", SuffixHead(config))
        return weights
