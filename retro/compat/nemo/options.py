"""Sorting NeMo's arguments into those that we honour, that choose a kernel, and that we refuse."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from retro.errors import require, require_known

# These change no result: they choose a kernel, or scale by the layer's number, which cancels.
_KERNELS = (
    *("precision", "apply_query_key_layer_scaling", "layer_number_offset", "parent_model_type"),
    *("masked_softmax_fusion", "gradient_accumulation_fusion", "persist_layer_norm"),
    *("use_cpu_initialization", "fp16_cross_entropy", "megatron_amp_O2"),
)
# These are refused at any other value.
_ONLY_VALUES = {
    "add_decoder": True,
    "add_encoder": True,
    "fp32_residual_connection": False,
    "headscale": False,
    "hidden_steps": -1,
    "megatron_legacy": False,
    "normalize_attention_scores": True,
    "num_tokentypes": 0,
    "sequence_parallel": False,
}

# These are honoured.
ATTENTION = ("kv_channels", "chunk_size", "bias", "attention_dropout")
LAYER = (
    *ATTENTION,
    *("normalization", "layernorm_epsilon", "transformer_block_type", "activation"),
    *("bias_dropout_add_fusion", "openai_gelu", "onnx_safe", "version", "hidden_dropout"),
)
RECOMPUTING = tuple(f"activations_checkpoint_{x}" for x in ("method", "granularity", "num_layers"))


def require_defaults(given: Mapping[str, Any], **defaults: Any) -> None:
    """Refuse by name any option but these, and any of these that has another value."""
    require_known(given, defaults)
    for name, value in given.items():
        default = defaults[name]
        require(
            value is default or (default is not None and value == default),
            f"{name} is not supported; leave it at {default!r}",
        )


def require_unused(**arguments: Any) -> None:
    """Refuse any of `arguments` that is neither None nor False."""
    for name, value in arguments.items():
        require(value is None or value is False, f"{name} is not supported; leave it out")


def honoured(options: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """Return the `options` that are among `names`. Refuse any other that would change a result."""
    kept = set(names)
    require_known(options, [*kept, *_KERNELS, *_ONLY_VALUES])
    require_defaults({k: v for k, v in options.items() if k in _ONLY_VALUES}, **_ONLY_VALUES)
    return {name: value for name, value in options.items() if name in kept}


def takes_config(initialize: Callable[..., None]) -> Callable[..., None]:
    """Let a constructor take megatron-core's `ModelParallelConfig`, first or as `config`."""

    @functools.wraps(initialize)
    def with_config(self: Any, *args: Any, config: Any = None, **options: Any) -> None:
        if args and (args[0] is None or hasattr(args[0], "tensor_model_parallel_size")):
            config, args = args[0], args[1:]
        for name, value in (
            ("sequence_parallel", False),
            ("pipeline_model_parallel_size", 1),
            ("context_parallel_size", 1),
        ):
            require_defaults({name: getattr(config, name, value)}, **{name: value})
        initialize(self, *args, **options)
        # As in NeMo, the process groups decide. A larger size than theirs is a mistake.
        size = getattr(config, "tensor_model_parallel_size", 1)
        require(
            size in (1, self.groups.tensor.size),
            f"config.tensor_model_parallel_size is {size}, and the process groups have "
            f"{self.groups.tensor.size}; pass it to initialize_model_parallel_for_nemo too",
        )
        dtype = getattr(config, "params_dtype", None)
        if dtype is not None:
            self.to(dtype)

    return with_config
