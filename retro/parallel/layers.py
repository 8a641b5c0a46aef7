"""megatron-core's sharded layers, with forward passes that autocast, compile and take any shape.

Each is built from its whole starting weight, so a seed gives the same model at any tensor size.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from retro.parallel.collectives import enter_shards, join_shards, sum_shards
from retro.parallel.groups import Group
from retro.parallel.megatron import (
    ColumnParallelLinear,
    ModelParallelConfig,
    RowParallelLinear,
    VocabParallelEmbedding,
)
from retro.parallel.sharding import Sharding


class _LoneRank:
    """Stands for a group of one, where None would make megatron-core use its global group."""

    def size(self) -> int:
        return 1

    def rank(self) -> int:
        return 0


def _megatron_arguments(group: Group) -> dict[str, Any]:
    config = ModelParallelConfig(use_cpu_initialization=True, perform_initialization=False)
    return {"config": config, "init_method": None, "tp_group": group.handle or _LoneRank()}


class _ShardedLayer(nn.Module):
    weight: nn.Parameter
    bias: nn.Parameter | None

    # megatron-core adds an empty `_extra_state` entry to state dicts; these take it out again.
    get_extra_state = nn.Module.get_extra_state
    set_extra_state = nn.Module.set_extra_state

    def _start_from(self, weight: Tensor, sharding: Sharding) -> None:
        self._load_state_dict_pre_hooks.clear()
        self.group = sharding.group
        self.shardings = {"weight": sharding}
        self.weight = nn.Parameter(sharding.shard(weight).contiguous())
        if self.bias is not None:
            nn.init.zeros_(self.bias)
            if sharding.dim == 0:
                self.shardings["bias"] = sharding


class ColumnLinear(_ShardedLayer, ColumnParallelLinear):
    """[..., in] -> this rank's share of [..., out], cut in multiples of `unit`."""

    def __init__(self, weight: Tensor, bias: bool, group: Group, unit: int = 1) -> None:
        sharding = Sharding(group, weight.shape[0], unit)
        super().__init__(
            weight.shape[1], sharding.padded_size, bias=bias, **_megatron_arguments(group)
        )
        self._start_from(weight, sharding)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(enter_shards(x, self.group), self.weight, self.bias)


class RowLinear(_ShardedLayer, RowParallelLinear):
    """This rank's share of [..., in], cut in multiples of `unit`, -> [..., out] on every rank."""

    def __init__(self, weight: Tensor, bias: bool, group: Group, unit: int = 1) -> None:
        sharding = Sharding(group, weight.shape[1], unit, dim=1)
        super().__init__(
            sharding.padded_size,
            weight.shape[0],
            bias=bias,
            input_is_parallel=True,
            skip_bias_add=False,
            **_megatron_arguments(group),
        )
        self._start_from(weight, sharding)

    def forward(self, x: Tensor) -> Tensor:
        if self.group.size == 1:
            return F.linear(x, self.weight, self.bias)
        total = sum_shards(F.linear(x, self.weight), self.group)
        return total if self.bias is None else total + self.bias.to(total.dtype)


class TiedEmbedding(_ShardedLayer, VocabParallelEmbedding):
    """The table of token vectors, sharded by token, which is the output head as well."""

    def __init__(self, weight: Tensor, output_bias: bool, group: Group) -> None:
        sharding = Sharding(group, weight.shape[0])
        super().__init__(sharding.padded_size, weight.shape[1], **_megatron_arguments(group))
        self.bias = nn.Parameter(torch.empty(sharding.local_size)) if output_bias else None
        self.vocabulary = sharding
        self._start_from(weight, sharding)

    def _local(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Which `ids` this rank holds, and its rows for them."""
        local = ids - self.vocabulary.start
        is_held = (local >= 0) & (local < self.vocabulary.local_size)
        return is_held, local * is_held

    def forward(self, ids: Tensor) -> Tensor:
        """[...] -> [..., hidden]"""
        if self.group.size == 1:
            return F.embedding(ids, self.weight)
        is_held, rows = self._local(ids)
        return sum_shards(F.embedding(rows, self.weight) * is_held[..., None], self.group)

    def _local_logits(self, hidden: Tensor) -> Tensor:
        logits = F.linear(enter_shards(hidden, self.group), self.weight, self.bias)
        real = self.vocabulary.size - self.vocabulary.start
        if real >= logits.shape[-1]:
            return logits
        is_padding = torch.arange(logits.shape[-1], device=logits.device) >= real
        return logits.masked_fill(is_padding, torch.finfo(logits.dtype).min)

    def logits(self, hidden: Tensor) -> Tensor:
        """[..., hidden] -> [..., vocabulary], whole on every rank."""
        return join_shards(self._local_logits(hidden), self.group)[..., : self.vocabulary.size]

    def log_probabilities(self, hidden: Tensor, ids: Tensor) -> Tensor:
        """log p of `ids` [..., k] given `hidden` [..., hidden], in fp32. Gathers no logits."""
        logits = self._local_logits(hidden).float()
        if self.group.size == 1:
            return logits.log_softmax(-1).gather(-1, ids)
        is_held, rows = self._local(ids)
        chosen = sum_shards(logits.gather(-1, rows) * is_held, self.group)
        totals = join_shards(logits.logsumexp(-1, keepdim=True), self.group)
        return chosen - totals.logsumexp(-1, keepdim=True)
