"""Renaming and rearranging a Hugging Face model's tensors into ours, and ours into theirs."""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping

import torch
from torch import Tensor

from retro.config import RetroConfig
from retro.errors import RetroError, require
from retro.pretrained.families import Family
from retro.pretrained.mup import weights_without_mup

Readers = Mapping[str, Callable[[], Tensor]]  # a function that reads each tensor, by their name


class HuggingFaceWeights:
    """Their tensors under our names and in our layout. A missing or spare one is refused."""

    def __init__(self, family: Family, config: RetroConfig, readers: Readers) -> None:
        self._family, self._config = family, config
        self._readers = {
            name.removeprefix(f"{family.body}.").removeprefix(f"{family.older_body}."): read
            for name, read in readers.items()
            if not name.endswith(family.buffers)
            and set(name.split(".")).isdisjoint(family.other_parts)
        }
        self._hf_names = dict(self._map_names())
        used = {name for names in self._hf_names.values() for name in names}
        if spare := self._readers.keys() - used:
            raise RetroError(f"the tensor {min(spare)} has no place here; use a plain causal model")
        if missing := used - self._readers.keys():
            raise RetroError(f"the tensor {min(missing)} is missing; fetch the model again")
        require(
            config.tied_head or "head.weight" in self._hf_names,
            "there is no language-model head; use the model that AutoModelForCausalLM loads",
        )
        # As in transformers, a head that is stored and differs is not tied, whatever the option.
        head = self._hf_names.get("head.weight")
        self.has_own_head = not config.tied_head or self._head_differs_from_embedding()
        if not self.has_own_head:
            self._hf_names.pop("head.weight", None)
            self._hf_names.setdefault("embedding.weight", head or ())

    def _head_differs_from_embedding(self) -> bool:
        head, embedding = self._hf_names.get("head.weight"), self._hf_names.get("embedding.weight")
        if not (head and embedding):
            return False
        return not torch.equal(self._readers[head[0]](), self._readers[embedding[0]]())

    def _map_names(self) -> Iterator[tuple[str, tuple[str, ...]]]:
        """Yield each of our tensors' names, with the names of theirs that it is made from."""
        family = self._family
        modules = _module_names(family, self._config)
        modules["head"] = tuple(x for x in family.head if f"{x}.weight" in self._readers)[:1]
        for ours, hf_modules in modules.items():
            for kind in ("weight", "bias"):
                names = tuple(f"{module}.{kind}" for module in hf_modules)
                if any(name in self._readers for name in names):
                    yield f"{ours}.{kind}", names

    def tensors(self, wanted: Container[str] | None) -> Iterator[tuple[str, Tensor]]:
        """Read and convert the `wanted` tensors, or all if that is None, one at a time."""
        for ours, names in self._hf_names.items():
            if names and (wanted is None or ours in wanted):
                yield ours, self._converted(ours, [self._readers[name]() for name in names])

    def _converted(self, ours: str, parts: list[Tensor]) -> Tensor:
        """Build our tensor. A fused projection holds each head's queries, key and value in turn."""
        family, config = self._family, self._config
        if family.is_transposed and ours.startswith("layers."):
            parts = [part.t() for part in parts]
        if "query_key_value" in ours and not family.fuses_by_head:
            parts = list(parts[0].split([config.kv_heads * rows for rows in _head_rows(config)]))
        if len(parts) > 1:
            by_head = [part.unflatten(0, (config.kv_heads, -1)) for part in parts]
            return torch.cat(by_head, dim=1).flatten(0, 1)
        sharers = _sharers(family, ours)
        return parts[0].chunk(len(sharers))[sharers.index(ours)]


def hf_tensors(
    family: Family, config: RetroConfig, tensors: Iterable[tuple[str, Tensor]]
) -> Iterator[tuple[str, Tensor]]:
    """Undo `HuggingFaceWeights`: yield our decoder's `tensors` under their names and layout."""
    modules = {
        ours: [f"{family.body}.{name}" for name in names]
        for ours, names in _module_names(family, config).items()
    }
    modules["head"] = [family.head[0]]
    waiting: dict[str, Tensor] = {}  # for the others that share a tensor of theirs
    for ours, tensor in weights_without_mup(config, tensors):
        waiting[ours], sharers = tensor, _sharers(family, ours)
        if not waiting.keys() >= set(sharers):
            continue
        module, _, kind = ours.rpartition(".")
        names, parts = modules[module], [torch.cat([waiting.pop(name) for name in sharers])]
        if "query_key_value" in ours and (len(names) > 1 or not family.fuses_by_head):
            by_head = parts[0].unflatten(0, (config.kv_heads, -1)).split(_head_rows(config), dim=1)
            parts = [part.flatten(0, 1).clone() for part in by_head]  # a file cannot hold views
        if len(names) < len(parts):
            parts = [torch.cat(parts)]
        if family.is_transposed and ours.startswith("layers."):
            parts = [part.t() for part in parts]
        for name, part in zip(names, parts, strict=True):
            yield f"{name}.{kind}", part


def _module_names(family: Family, config: RetroConfig) -> dict[str, tuple[str, ...]]:
    """Map each of our modules but the head to theirs, without the prefix of their body."""
    modules: dict[str, tuple[str, ...]] = {ours: (x,) for ours, x in family.modules.items()}
    for layer in range(config.num_layers):
        for ours, theirs in family.layer_modules.items():
            parts = (theirs,) if isinstance(theirs, str) else theirs
            modules[f"layers.{layer}.{ours}"] = tuple(f"{family.layers}.{layer}.{x}" for x in parts)
    return modules


def _head_rows(config: RetroConfig) -> list[int]:
    """Return the rows that one key-value head has for its queries, its key and its value."""
    size = config.head_width
    return [config.num_heads // config.kv_heads * size, size, size]


def _sharers(family: Family, ours: str) -> list[str]:
    """Return the names of our tensors that lie in the same one of theirs as `ours`, in order."""
    if not ours.startswith("layers."):
        return [ours]
    _, layer, *module, kind = ours.split(".")
    theirs = family.layer_modules[".".join(module)]
    return [f"layers.{layer}.{x}.{kind}" for x, y in family.layer_modules.items() if y == theirs]
