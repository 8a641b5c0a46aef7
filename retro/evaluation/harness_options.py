"""Translating the options that lm-eval passes to a model. None is silently ignored."""

import logging
from collections.abc import Mapping
from typing import Any

import torch
from lm_eval.models.utils import normalize_gen_kwargs

from retro.errors import RetroError, require, require_known
from retro.inference.sampler import SamplingParams

# Below lm-eval's logger, whose handler and level its command line sets.
log = logging.getLogger("lm_eval.models.retro")

_PRECISIONS = {
    **dict.fromkeys(("float32", "float"), "32"),
    **dict.fromkeys(("float16", "half"), "16"),
    "bfloat16": "bf16",
}
_DEFAULT_DEVICE = "cuda:0"  # which lm-eval's command line passes unless it is told another
_SAMPLING_OPTIONS = (
    *("temperature", "top_k", "top_p", "seed"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
)
# Options of other back ends, with the values that ask for what retro does anyway.
_HARMLESS_MODEL_OPTIONS: dict[str, tuple[object, ...]] = {
    "trust_remote_code": (True, False),  # a permission: no model's code is needed
    "backend": ("causal", "default"),
    "parallelize": (False,),
    "use_fast_tokenizer": (True,),
    "truncation": (False,),
    "load_in_8bit": (False,),
    "load_in_4bit": (False,),
    "autogptq": (False,),
    "gptqmodel": (False,),
    "subfolder": ("",),
    "enable_thinking": (False,),
    "softmax_dtype": ("float32", torch.float32),
    # These choose among ways to the same result.
    "attn_implementation": ("sdpa", "eager", "flash_attention_2"),
    "low_cpu_mem_usage": (True, False),
    "logits_cache": (True, False),
}
_HARMLESS_GENERATION_OPTIONS: dict[str, tuple[object, ...]] = {
    "num_beams": (1,),
    "num_return_sequences": (1,),
    "length_penalty": (1,),
    "early_stopping": (False,),
    "no_repeat_ngram_size": (0,),
    "min_new_tokens": (0,),
    "min_p": (0,),
    "typical_p": (1,),
    "use_cache": (True,),
}


def check_model_options(options: Mapping[str, object], handled: list[str]) -> None:
    """Refuse any of `options` that asks for what retro cannot do, except those `handled`."""
    _check_options(options, _HARMLESS_MODEL_OPTIONS, handled)


def _check_options(
    options: Mapping[str, object], harmless: Mapping[str, tuple[object, ...]], handled: list[str]
) -> None:
    given = {name: x for name, x in options.items() if x is not None and name not in handled}
    require_known(given, [*handled, *harmless])
    for name, value in given.items():
        require(
            value in harmless[name],
            f"{name} is {value!r}, which retro cannot do; give {harmless[name][0]!r}, or leave it "
            "out",
        )


def positive_int(name: str, value: int | str) -> int:
    """Return the option `name` as an integer above 0, or refuse it."""
    is_count = str(value).isdecimal() and int(value) > 0
    require(is_count, f"{name} is {value!r}; it must be a whole number above 0")
    return int(value)


def chosen_precision(precision: str | int | None, dtype: str | torch.dtype | None) -> str | None:
    """Return the precision that either argument asks for, or None for the default."""
    asked = None if precision is None else str(precision)
    if dtype in (None, "auto"):
        return asked
    name = str(dtype).removeprefix("torch.")
    require(name in _PRECISIONS, f"dtype is {name!r}; give auto, float32, bfloat16 or float16")
    require(
        asked in (None, _PRECISIONS[name]),
        f"dtype is {name} and precision is {asked}; give just one",
    )
    return _PRECISIONS[name]


def chosen_device(name: str | None) -> torch.device | None:
    """Return the device called `name`, or None for the best one."""
    if name is None:
        return None
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if not gpus and str(name) in ("cuda", _DEFAULT_DEVICE):
        log.info("There is no GPU, so the model runs on the CPU")
        return torch.device("cpu")
    if str(name) not in ("cpu", "cuda", *gpus):
        raise RetroError(f"device is {name!r}; give {' or '.join(['cpu', *gpus])}")
    return torch.device(name)


def sampling_params(settings: Mapping[str, Any]) -> SamplingParams:
    """Translate a request's generation settings into `SamplingParams`."""
    options = dict(normalize_gen_kwargs({k: x for k, x in settings.items() if x is not None}))
    _check_options(
        options,
        _HARMLESS_GENERATION_OPTIONS,
        ["do_sample", "max_gen_toks", "until", *_SAMPLING_OPTIONS],
    )
    sampling = {name: options[name] for name in _SAMPLING_OPTIONS if name in options}
    sampling.setdefault("temperature", 1.0 if options["do_sample"] else 0.0)
    if sampling.get("top_k") == -1:  # as vLLM spells "all"
        del sampling["top_k"]
    stop = tuple(filter(None, options["until"]))
    return SamplingParams(max_new_tokens=options["max_gen_toks"], stop=stop, **sampling)
