"""ColossalAI's names for paged attention and tensor-parallel inference.

A cache is [blocks, heads, size, block size], and `block_tables` [b, blocks per sequence]. `lengths`
[b] count each sequence's tokens, a new one included.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from retro.config.serving import EngineConfig
from retro.errors import require, require_known
from retro.inference.engine import Engine
from retro.inference.sampler import SamplingParams
from retro.ops import paged
from retro.ops.attention import AttentionParams
from retro.ops.backends import backend_for
from retro.ops.paged import Indexes, on
from retro.ops.rotary import rotary_angles, rotation_by
from retro.parallel.groups import Group

_ROTARY_BASE = 10000.0

# transformers' defaults, for what neither the call nor the model's generation config sets.
_DEFAULTS = {
    "temperature": 1.0,
    "top_k": 50,
    "top_p": 1.0,
    "repetition_penalty": 1.0,
    "eos_token_id": None,
    "pad_token_id": None,
}
_ONLY_VALUES = {"num_beams": 1, "num_return_sequences": 1, "use_cache": True}
# A generation config may also hold these, which change no token or which the call overrides.
_HARMLESS = {
    "bos_token_id",
    "do_sample",
    "max_length",
    "max_new_tokens",
    "transformers_version",
    "use_cache",
}

__all__ = ["PagedAttention", "ShardConfig", "TPInferEngine", "convert_kvcache", "copy_to_cache"]


def copy_to_cache(
    source: Tensor, cache: Tensor, lengths: Tensor, block_tables: Tensor, type: str = "prefill"
) -> Tensor:
    """Write `source` [b, n, heads, size], padded on the right, or when decoding its one token."""
    require(type in ("prefill", "decoding"), f"type is {type!r}; it must be prefill or decoding")
    ends, tables = _checked(cache, lengths, block_tables)
    starts = ends - 1 if type == "decoding" else np.zeros_like(ends)
    rows, positions = paged.packed_positions(starts, ends)
    slots = on(cache.device, paged.cache_slots(tables, rows, positions, cache.shape[-1]))
    paged.write_cache(_native(cache), slots, source[_is_token(source, starts, ends)])
    return cache


def convert_kvcache(source: Tensor, cache: Tensor, lengths: Tensor, block_tables: Tensor) -> Tensor:
    """Return the cached tokens and then `source` [b, 1, heads, size]: [b, longest, heads, size]."""
    ends, tables = _checked(cache, lengths, block_tables, unstored=1)
    rows, positions = paged.packed_positions(np.zeros_like(ends), ends - 1)
    slots = on(cache.device, paged.cache_slots(tables, rows, positions, cache.shape[-1]))
    joined = source.new_zeros(len(ends), int(ends.max()), *source.shape[2:])
    joined[rows, positions] = paged.read_cache(_native(cache), slots).to(source.dtype)
    joined[np.arange(len(ends)), ends - 1] = source[_is_token(source, ends - 1, ends)]
    return joined


class PagedAttention:
    """Llama's attention over a paged cache: it rotates, stores keys and values, and attends.

    Keys and values may have fewer heads than queries. There are no gradients.
    """

    def __init__(self, num_heads: int, head_size: int) -> None:
        self.num_heads, self.head_size = num_heads, head_size

    def nopad_context_forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        lengths: Tensor,
        block_tables: Tensor,
    ) -> Tensor:
        """Attend within packed prompts [tokens, heads, size]. Returns [tokens, heads * size]."""
        ends, tables = _checked(k_cache, lengths, block_tables)
        tokens = int(ends.sum())
        require(len(q) == tokens, f"q has {len(q)} tokens, and lengths add up to {tokens}")
        starts = np.zeros_like(ends)
        return self._packed((q, k, v), (k_cache, v_cache), starts, ends, tables)

    def pad_context_forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        lengths: Tensor,
        block_tables: Tensor,
    ) -> Tensor:
        """Attend within prompts [b, n, heads, size]. Returns [b, n, heads * size], 0 at padding."""
        ends, tables = _checked(k_cache, lengths, block_tables)
        starts = np.zeros_like(ends)
        return self._padded((q, k, v), (k_cache, v_cache), starts, ends, tables)

    def pad_decoding_forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        lengths: Tensor,
        block_tables: Tensor,
    ) -> Tensor:
        """Attend from each row's last token [b, 1, heads, size]. Returns [b, 1, heads * size]."""
        ends, tables = _checked(k_cache, lengths, block_tables)
        return self._padded((q, k, v), (k_cache, v_cache), ends - 1, ends, tables)

    def _padded(
        self,
        inputs: tuple[Tensor, ...],
        caches: tuple[Tensor, Tensor],
        starts: Indexes,
        lengths: Indexes,
        tables: Indexes,
    ) -> Tensor:
        is_token = _is_token(inputs[0], starts, lengths)
        packed = self._packed(tuple(x[is_token] for x in inputs), caches, starts, lengths, tables)
        return packed.new_zeros(*is_token.shape, packed.shape[1]).index_put_((is_token,), packed)

    @torch.no_grad()
    def _packed(
        self,
        inputs: tuple[Tensor, ...],
        caches: tuple[Tensor, Tensor],
        starts: Indexes,
        lengths: Indexes,
        tables: Indexes,
    ) -> Tensor:
        (query, key, value), (keys, values) = inputs, caches
        heads = [self.num_heads, self.head_size]
        require(list(query.shape[1:]) == heads, f"q ends in {list(query.shape[1:])}; give {heads}")
        positions = on(query.device, paged.packed_positions(starts, lengths)[1])
        angles = rotary_angles(positions[:, None], self.head_size, _ROTARY_BASE)
        rotation = rotation_by(angles.repeat(1, 1, 2))
        documents = np.zeros((len(lengths), lengths.max()), dtype=np.int64)
        metadata = paged.PagedMetadata(
            tables, starts, lengths, documents, keys.shape[-1], query.device
        )
        backend, params = backend_for(query), AttentionParams(scale=self.head_size**-0.5)
        keys, values = _native(keys), _native(values)
        metadata.store((keys, values), backend.rotate(key, rotation), value)
        query = backend.rotate(query, rotation)
        return backend.paged_attention(query, keys, values, metadata, params).flatten(1)


def _native(cache: Tensor) -> Tensor:
    """View a cache in our layout, [blocks, block size, heads, size]."""
    return cache.permute(0, 3, 1, 2)


def _checked(
    cache: Tensor, lengths: Tensor, block_tables: Tensor, unstored: int = 0
) -> tuple[Indexes, Indexes]:
    """Return `lengths` and `block_tables` as arrays, if each cached token has a block.

    The last `unstored` tokens need none. A table's later entries may be anything, such as -1.
    """
    ends, tables = (torch.as_tensor(x).long().cpu().numpy() for x in (lengths, block_tables))
    require(
        tables.ndim == 2 and ends.shape == tables.shape[:1] and len(ends) and ends.min() > 0,
        "give a length of at least 1 for each row of block_tables",
    )
    needed = np.ceil((ends - unstored) / cache.shape[-1])  # blocks
    used = tables[np.arange(tables.shape[1]) < needed[:, None]]
    require(
        needed.max() <= tables.shape[1] and ((used >= 0) & (used < len(cache))).all(),
        f"block_tables must give each token one of the cache's {len(cache)} blocks",
    )
    return ends, tables


def _is_token(padded: Tensor, starts: Indexes, lengths: Indexes) -> Tensor:
    """Return the flags [b, n] that are false where `padded` [b, n, ...] is padding."""
    counts = lengths - starts
    require(
        len(padded) == len(counts) and padded.shape[1] >= counts.max(),
        f"the input has shape {list(padded.shape)}; give {len(counts)} rows of {int(counts.max())}",
    )
    return on(padded.device, np.arange(padded.shape[1]) < counts[:, None])


@dataclass(frozen=True)
class ShardConfig:
    """How `TPInferEngine` splits a model."""

    enable_tensor_parallelism: bool = True
    inference_only: bool = True


class TPInferEngine:
    """A copy of a transformers `model`, split over all ranks. Each rank must make each call."""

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
        room = max_input_len + max_output_len + 2 * EngineConfig.block_size
        self._engine = Engine(
            model,
            None,
            max_batch_size,
            cache_tokens=max_batch_size * room,
            tensor_parallel=self.tp_size,
        )

    def generate(self, inputs: Any, do_sample: bool = False, **options: Any) -> Tensor:
        """Continue ids [b, n], or a mapping with `input_ids` and `attention_mask`.

        Returns [b, n + new], in which rows that end early are padded. `options` are those of
        transformers' `generate`.
        """
        if not isinstance(inputs, Mapping):
            inputs = {"input_ids": inputs}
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
            mask = torch.ones_like(ids)
            if pad is not None and pad not in ends:
                mask = ids != pad
        if not do_sample:
            settings["temperature"] = 0
        params = SamplingParams(
            max_new_tokens=new, ignore_eos=True, stop_ids=tuple(ends), **settings
        )
        is_token = torch.as_tensor(mask, device=ids.device).bool().view_as(ids)
        prompts = [row[kept].tolist() for row, kept in zip(ids, is_token, strict=True)]
        rows = [ids.new_tensor(x.token_ids) for x in self._engine.generate(prompts, params)]
        if pad is None:
            pad = ends[0] if ends else 0
        return torch.cat([ids, pad_sequence(rows, batch_first=True, padding_value=pad)], dim=1)

    def _new_tokens(self, length: int, options: dict[str, Any]) -> int:
        """Return how many tokens to generate, and take the keys that say so out of `options`."""
        max_length = options.pop("max_length", None) or length + self.max_output_len
        new = options.pop("max_new_tokens", None) or max_length - length
        require(
            0 < new <= self.max_output_len,
            f"that asks for {new} new tokens; ask for 1 to max_output_len ({self.max_output_len})",
        )
        return new

    def _settings(self, options: dict[str, Any]) -> dict[str, Any]:
        """Merge the call's `options` over the model's generation config and the defaults."""
        require_known(options, [*_DEFAULTS, *_ONLY_VALUES, "max_new_tokens", "max_length"])
        stored = self.model.generation_config.to_diff_dict()
        given = {name: x for name, x in stored.items() if x and name not in _HARMLESS} | options
        for name in given.keys() - _DEFAULTS.keys():
            require(
                name.startswith("_") or given[name] == _ONLY_VALUES.get(name),
                f"{name}={given[name]} is not supported, in a call or in a generation config",
            )
        settings = {name: options.get(name, stored.get(name, x)) for name, x in _DEFAULTS.items()}
        # None switches an option off, as is the default in SamplingParams.
        return {name: x for name, x in settings.items() if x is not None}
