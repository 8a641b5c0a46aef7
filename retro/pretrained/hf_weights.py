"""From the tensors of a Hugging Face model to ours."""

from collections.abc import Callable, Container, Iterator, Mapping

import torch
from torch import Tensor

from retro.config import RetroConfig
from retro.errors import RetroError, require
from retro.pretrained.families import Family

Readers = Mapping[str, Callable[[], Tensor]]  # by name, so that a tensor is read when it is used


class HuggingFaceWeights:
    def __init__(self, family: Family, config: RetroConfig, readers: Readers) -> None:
        self._family, self._config = family, config
        self._readers = {
            name.removeprefix(f"{family.body}."): read
            for name, read in readers.items()
            if not name.endswith(family.buffers)
        }
        self._sources = dict(self._find_sources())
        used = {name for names in self._sources.values() for name in names}
        if spare := self._readers.keys() - used:
            raise RetroError(f"the tensor {min(spare)} has no place here; use a plain causal model")
        if missing := used - self._readers.keys():
            raise RetroError(f"the tensor {min(missing)} is missing; fetch the model again")
        require(
            config.tied_head or "head.weight" in self._sources,
            "there is no language-model head; use the model that AutoModelForCausalLM loads",
        )
        # As in transformers, a head that is stored and differs is not tied, whatever the option.
        head, table = (self._sources.get(f"{name}.weight") for name in ("head", "embedding"))
        self.has_own_head = not config.tied_head or bool(
            head and table and not torch.equal(self._readers[head[0]](), self._readers[table[0]]())
        )
        if not self.has_own_head:
            self._sources.pop("head.weight", None)
            self._sources.setdefault("embedding.weight", head or ())

    def _find_sources(self) -> Iterator[tuple[str, tuple[str, ...]]]:
        """Our names, each with the names of theirs that it is made from."""
        family = self._family
        modules: dict[str, tuple[str, ...]] = {ours: (x,) for ours, x in family.modules.items()}
        modules["head"] = tuple(x for x in family.head if f"{x}.weight" in self._readers)[:1]
        for layer in range(self._config.num_layers):
            for ours, theirs in family.block.items():
                parts = (theirs,) if isinstance(theirs, str) else theirs
                modules[f"layers.{layer}.{ours}"] = tuple(
                    f"{family.layers}.{layer}.{part}" for part in parts
                )
        for ours, sources in modules.items():
            for kind in ("weight", "bias"):
                names = tuple(f"{source}.{kind}" for source in sources)
                if any(name in self._readers for name in names):
                    yield f"{ours}.{kind}", names

    def tensors(self, wanted: Container[str] | None) -> Iterator[tuple[str, Tensor]]:
        for ours, names in self._sources.items():
            if names and (wanted is None or ours in wanted):
                yield ours, self._converted(ours, [self._readers[name]() for name in names])

    def _converted(self, ours: str, parts: list[Tensor]) -> Tensor:
        if self._family.is_transposed and ours.startswith("layers."):
            parts = [part.t() for part in parts]
        if "query_key_value" in ours and not self._family.fuses_by_head:
            parts = list(parts[0].chunk(3))
        if len(parts) == 1:
            return parts[0]
        by_head = [part.unflatten(0, (self._config.kv_heads, -1)) for part in parts]
        return torch.cat(by_head, dim=1).flatten(0, 1)
