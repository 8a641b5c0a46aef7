"""ColossalAI's tensor-parallel engine, over `Engine`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from retro.config.serving import Capacity
from retro.errors import require, require_known
from retro.inference.engine import Engine
from retro.inference.sampling import SamplingParams
from retro.parallel.groups import Group

# transformers' own, where neither the call nor the model's generation config says otherwise.
_DEFAULTS = {
    "temperature": 1.0,
    "top_k": 50,
    "top_p": 1.0,
    "repetition_penalty": 1.0,
    "eos_token_id": None,
    "pad_token_id": None,
}
_ONLY_VALUES = {"num_beams": 1, "num_return_sequences": 1, "use_cache": True}
# What a generation config may hold besides, as it changes no token or the call overrides it.
_HARMLESS = {
    "bos_token_id",
    "do_sample",
    "max_length",
    "max_new_tokens",
    "transformers_version",
    "use_cache",
}


@dataclass(frozen=True)
class ShardConfig:
    enable_tensor_parallelism: bool = True
    inference_only: bool = True


class TPInferEngine:
    """Splits a copy of a transformers `model` over all ranks, each of which must make each call."""

    def __init__(
        self,
        model: Any,
        shard_config: ShardConfig,
        max_batch_size: int,
        max_input_len: int,
        max_output_len: int,
    ) -> None:
        require(shard_config.inference_only, "TPInferEngine cannot train; set inference_only=True")
        self.model, self.max_input_len, self.max_output_len = model, max_input_len, max_output_len
        self.tp_size = Group.world().size if shard_config.enable_tensor_parallelism else 1
        room = max_input_len + max_output_len + 2 * Capacity.block_size
        self._engine = Engine(
            model,
            None,
            max_batch_size,
            cache_tokens=max_batch_size * room,
            tensor_parallel=self.tp_size,
        )

    def generate(self, inputs: Any, do_sample: bool = False, **options: Any) -> Tensor:
        """Ids [b, n], or a mapping with `input_ids` and `attention_mask` -> [b, n + new].

        Rows that end early are padded. `options` are those of transformers' `generate`.
        """
        inputs = inputs if isinstance(inputs, Mapping) else {"input_ids": inputs}
        ids = torch.atleast_2d(torch.as_tensor(inputs["input_ids"]))
        mask = options.pop("attention_mask", inputs.get("attention_mask"))
        require(
            ids.shape[1] <= self.max_input_len,
            f"the input has {ids.shape[1]} tokens, and max_input_len is {self.max_input_len}",
        )
        new = self._new_tokens(ids.shape[1], options)
        settings = self._settings(options)
        eos, pad = settings.pop("eos_token_id", None), settings.pop("pad_token_id", None)
        ends = [] if eos is None else torch.as_tensor(eos).flatten().tolist()
        if mask is None:
            mask = torch.ones_like(ids) if pad is None or pad in ends else ids != pad
        if not do_sample:
            settings["temperature"] = 0
        params = SamplingParams(
            max_new_tokens=new, ignore_eos=True, stop_ids=tuple(ends), **settings
        )
        real = torch.as_tensor(mask, device=ids.device).bool().view_as(ids)
        prompts = [row[kept].tolist() for row, kept in zip(ids, real, strict=True)]
        rows = [ids.new_tensor(x.token_ids) for x in self._engine.generate(prompts, params)]
        filler = [*ends, 0][0] if pad is None else pad
        return torch.cat([ids, pad_sequence(rows, batch_first=True, padding_value=filler)], dim=1)

    def _new_tokens(self, length: int, options: dict[str, Any]) -> int:
        total = options.pop("max_length", None) or length + self.max_output_len
        new = options.pop("max_new_tokens", None) or total - length
        require(
            0 < new <= self.max_output_len,
            f"that asks for {new} new tokens; ask for 1 to max_output_len ({self.max_output_len})",
        )
        return new

    def _settings(self, options: dict[str, Any]) -> dict[str, Any]:
        require_known(options, [*_DEFAULTS, *_ONLY_VALUES, "max_new_tokens", "max_length"])
        own = self.model.generation_config.to_diff_dict()
        given = {name: x for name, x in own.items() if x and name not in _HARMLESS} | options
        for name in given.keys() - _DEFAULTS.keys():
            require(
                name.startswith("_") or given[name] == _ONLY_VALUES.get(name),
                f"{name}={given[name]} is not supported, in a call or in a generation config",
            )
        settings = {name: options.get(name, own.get(name, x)) for name, x in _DEFAULTS.items()}
        # None switches an option off, as is the default in SamplingParams.
        return {name: x for name, x in settings.items() if x is not None}
