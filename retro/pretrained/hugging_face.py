"""Reading a Hugging Face model: its files, config and tensors. No code in them is run."""

import json
import math
import pickle
import zipfile
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from retro.config import RetroConfig
from retro.errors import RetroError, import_extra, one_line, require
from retro.pretrained.families import FAMILIES, Family
from retro.storage import PARSE_ERRORS
from retro.tokenizer.base import NO_EOS_ID, NO_PAD_ID
from retro.tokenizer.huggingface import HuggingFaceTokenizer, published_tokenizer
from retro.tokenizer.repository import CONFIG, Repository

_REQUIRED = {"quantization_config": None, "is_causal": True, "per_layer_attributes": None}
_ROTARY_KINDS = ("default", "linear", "llama3", "yarn")
# A window is kept as a limit on the length, so a shorter one would leave little of the model.
_SHORTEST_WINDOW = 1024
_LONGEST_DEFAULT_SEQUENCE = 2048
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")

Readers = Mapping[str, Callable[[], Tensor]]  # a function that reads each tensor, by their name


def family_of(model_type: object) -> Family:
    """Return the row of `FAMILIES` for a config's `model_type`, or refuse the model."""
    require(
        isinstance(model_type, str) and model_type in FAMILIES,
        f"model_type is {model_type!r}; use a model of the families {', '.join(FAMILIES)}",
    )
    return FAMILIES[str(model_type)]


def native_config(theirs: Any, generation_eos: int | list[int] | None) -> RetroConfig:
    """Translate a transformers config into a `RetroConfig` without retrieval or dropout.

    No token of its vocabulary is padding. `generation_eos` is from the generation config, which
    transformers prefers for stopping.
    """
    family = family_of(theirs.model_type)
    for option, value in {**_REQUIRED, **family.required}.items():
        _require_one_of(option, getattr(theirs, option, value), value)
    activation = getattr(theirs, family.activation)
    _require_one_of(family.activation, activation, *family.activations)
    fields: dict[str, Any] = {
        ours: getattr(theirs, option, None) for ours, option in family.fields.items()
    }
    fields |= {**family.constants, "activation": family.activations[activation]}
    if "rotary_size" not in fields:
        head_size = getattr(theirs, "head_dim", None) or theirs.hidden_size // fields["num_heads"]
        fields |= _rotary_fields(theirs, family, head_size)
    length = theirs.max_position_embeddings
    if window := fields.get("attention_window"):
        if "sliding_attention" in getattr(theirs, "layer_types", ["sliding_attention"]):
            require(
                window >= min(length, _SHORTEST_WINDOW),
                f"sliding_window is {window}, and attention here sees the whole text; use a model "
                f"with no window, or one of at least {_SHORTEST_WINDOW}",
            )
            length = min(window, length)
        else:
            fields["attention_window"] = None
    eos_id, *stop_ids = _end_tokens(theirs, generation_eos) or [NO_EOS_ID]
    return RetroConfig(
        **fields,
        pad_id=NO_PAD_ID,
        eos_id=eos_id,
        stop_ids=tuple(stop_ids),
        eos_separates_documents=False,
        sequence_length=min(length, _LONGEST_DEFAULT_SEQUENCE),
        context_length=length,
        cross_attention_layers=(),
    )


def _end_tokens(theirs: Any, generation_eos: int | list[int] | None) -> list[int]:
    tokens = theirs.eos_token_id if generation_eos is None else generation_eos
    if not isinstance(tokens, list):
        tokens = [tokens]
    return [token for token in tokens if token not in (None, NO_PAD_ID)]


def _require_one_of(option: str, value: object, *supported: object) -> None:
    if value in supported:
        return
    shown, remedy = repr(value), f"with {' or '.join(map(repr, supported))}"
    if supported == (None,):
        shown, remedy = "set", "without it"
    raise RetroError(
        f"{option} is {shown}, which would be computed differently here; use a model {remedy}"
    )


def _rotary_fields(theirs: Any, family: Family, head_size: int) -> dict[str, Any]:
    """Translate `rope_parameters` into the `rotary_*` fields of `RetroConfig`."""
    if theirs.rope_parameters.get("rope_type") != "default":
        # transformers does this on building the model, and top-level options then take effect.
        theirs.standardize_rope_params()
    rope = theirs.rope_parameters
    kind, share = rope.get("rope_type"), rope.get("partial_rotary_factor", 1.0)
    _require_one_of("rope_type", kind, *_ROTARY_KINDS)
    if not family.has_partial_rotary:
        _require_one_of("partial_rotary_factor", share, 1.0)
    fields = {"rotary_size": int(head_size * share), "rotary_base": rope["rope_theta"]}
    if kind == "default":
        return fields
    fields |= {"rotary_scaling": kind, "rotary_factor": rope["factor"]}
    if kind == "linear":
        return fields
    # Llama 3 and YaRN give their bounds in rotations over the original length; we keep periods.
    original = rope["original_max_position_embeddings"]
    if kind == "llama3":
        slow, fast = rope["low_freq_factor"], rope["high_freq_factor"]
    else:
        _require_one_of("truncate", rope.get("truncate", True), True)
        slow, fast = rope.get("beta_slow") or 1, rope.get("beta_fast") or 32
        factor = rope["factor"] or theirs.max_position_embeddings / original
        fields |= {"rotary_factor": factor, "rotary_amplitude": _yarn_amplitude(rope, factor)}
    return fields | {"rotary_slow_period": original / slow, "rotary_fast_period": original / fast}


def _yarn_amplitude(rope: dict[str, Any], factor: float) -> float:
    """Return the factor by which YaRN scales the rotated queries and keys."""

    def amplitude(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(1, factor))

    if rope.get("attention_factor") is not None:
        return rope["attention_factor"]
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return amplitude(rope["mscale"]) / amplitude(rope["mscale_all_dim"])
    return amplitude(1)


class HuggingFaceWeights:
    """Their tensors under our names and in our layout. A missing or spare one is refused."""

    def __init__(self, family: Family, config: RetroConfig, readers: Readers) -> None:
        self._family, self._config = family, config
        self._readers = {
            name.removeprefix(f"{family.body}."): read
            for name, read in readers.items()
            if not name.endswith(family.buffers)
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
        modules: dict[str, tuple[str, ...]] = {ours: (x,) for ours, x in family.modules.items()}
        modules["head"] = tuple(x for x in family.head if f"{x}.weight" in self._readers)[:1]
        for layer in range(self._config.num_layers):
            for ours, theirs in family.layer_modules.items():
                parts = (theirs,) if isinstance(theirs, str) else theirs
                modules[f"layers.{layer}.{ours}"] = tuple(
                    f"{family.layers}.{layer}.{part}" for part in parts
                )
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
        if self._family.is_transposed and ours.startswith("layers."):
            parts = [part.t() for part in parts]
        if "query_key_value" in ours and not self._family.fuses_by_head:
            parts = list(parts[0].chunk(3))
        if len(parts) == 1:
            return parts[0]
        by_head = [part.unflatten(0, (self._config.kv_heads, -1)) for part in parts]
        return torch.cat(by_head, dim=1).flatten(0, 1)


class HuggingFaceFiles(Repository):
    """The files of one model, in a folder or on the Hub."""

    def config(self) -> Any:
        """Return the transformers config, if it is of a family that we support."""
        path = self.find(CONFIG)
        if path is None and not self.is_folder:
            if self.trusts_cache:
                raise self.unavailable("no connection")
            raise self.unavailable(f"no {CONFIG}")
        if path is None:
            raise RetroError(f"{CONFIG} is missing; give a whole model, with any adapter merged")
        family_of(json.loads(path.read_bytes()).get("model_type"))
        transformers = import_extra("transformers", "hf")
        try:
            return transformers.AutoConfig.from_pretrained(path, trust_remote_code=False)
        except Exception as error:  # its validators have classes of their own
            raise RetroError(f"{CONFIG} is not valid ({one_line(error)}); correct it") from error

    def generation_eos(self) -> Any:
        """Return the generation config's end token or tokens, if it has any."""
        path = self.find("generation_config.json")
        if path is None:
            return None
        return json.loads(path.read_bytes()).get("eos_token_id")

    def tokenizer(self) -> HuggingFaceTokenizer | None:
        return published_tokenizer(self)

    def weight_files(self) -> list[Path]:
        """Return the files of weights, fetching any that are not cached."""
        for file in _WEIGHTS:
            if single := self.find(file):
                return [single]
            if index := self.find(f"{file}.index.json"):
                names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
                found = {name: self.find(Path(name).name) for name in names}
                for name, path in found.items():
                    require(path, f"{name} is missing; fetch the model again")
                return list(filter(None, found.values()))
        raise RetroError(f"there is no {' or '.join(_WEIGHTS)}; fetch the model's weights")


def holds_hf_model(folder: Path) -> bool:
    """Return whether `folder` holds a Hugging Face model, even one with a damaged config."""
    with suppress(*PARSE_ERRORS):
        return "model_type" in json.loads((folder / CONFIG).read_bytes())
    return any(
        (folder / f"{x}_config.json").exists() for x in ("tokenizer", "generation", "adapter")
    )


def open_tensors(files: list[Path]) -> Readers:
    """Return a reader for each tensor. The files are mapped, so nothing is loaded yet."""
    readers: dict[str, Any] = {}
    for path in files:
        if path.suffix == ".safetensors":
            stored = safe_open(path, framework="pt")
            names = stored.keys()
            readers |= {name: partial(stored.get_tensor, name) for name in names}
            continue
        try:
            state = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        except pickle.UnpicklingError as error:
            raise RetroError(
                f"{path.name} is not a file of plain tensors; fetch it again, or use safetensors"
            ) from error
        readers |= {name: tensor.detach for name, tensor in state.items()}
    return readers
