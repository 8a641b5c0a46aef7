"""megatron-core's sharded layers, with forward passes that autocast, compile and take any shape.

Each is built from its whole starting weight, so a seed gives the same model at any tensor size.
Under sequence parallelism, a tensor that would be on every rank holds only that rank's positions.
"""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from retro.ops.backends import backend_for
from retro.parallel.collectives import enter_shards, sum_shards
from retro.parallel.groups import Group, Groups
from retro.parallel.megatron import (
    ColumnParallelLinear,
    ModelParallelConfig,
    RowParallelLinear,
    VocabParallelEmbedding,
)
from retro.parallel.sequence import gathered_linear, sum_positions
from retro.parallel.sharding import Sharding


class _Unconnected:
    """Stands for a lone or a planned group, where None would mean megatron-core's global one."""

    def __init__(self, group: Group) -> None:
        self._group = group

    def size(self) -> int:
        return self._group.size

    def rank(self) -> int:
        return self._group.rank


def _megatron_arguments(group: Group) -> dict[str, Any]:
    config = ModelParallelConfig(use_cpu_initialization=True, perform_initialization=False)
    return {"config": config, "init_method": None, "tp_group": group.handle or _Unconnected(group)}


class _ShardedLayer(nn.Module):
    weight: nn.Parameter
    bias: nn.Parameter | None

    # megatron-core adds an empty `_extra_state` entry to state dicts; these take it out again.
    get_extra_state = nn.Module.get_extra_state
    set_extra_state = nn.Module.set_extra_state

    def _start_from(self, weight: Tensor, sharding: Sharding, groups: Groups) -> None:
        self._load_state_dict_pre_hooks.clear()
        self.group, self.splits_positions = groups.tensor, groups.sequence.size > 1
        self.shardings = {"weight": sharding}
        self.weight = nn.Parameter(sharding.shard(weight).contiguous())
        if self.bias is not None:
            nn.init.zeros_(self.bias)
            if sharding.dim == 0:
                self.shardings["bias"] = sharding

    def _linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return backend_for(x, self.training).linear(x, self.weight, bias)

    def _sum(self, partial: Tensor) -> Tensor:
        return (sum_positions if self.splits_positions else sum_shards)(partial, self.group)


class ColumnLinear(_ShardedLayer, ColumnParallelLinear):
    """[..., in] -> this rank's share of [..., out], cut in multiples of `unit`."""

    def __init__(self, weight: Tensor, bias: bool, groups: Groups, unit: int = 1) -> None:
        sharding = Sharding(groups.tensor, weight.shape[0], unit)
        super().__init__(
            weight.shape[1], sharding.padded_size, bias=bias, **_megatron_arguments(groups.tensor)
        )
        self._start_from(weight, sharding, groups)

    def forward(self, x: Tensor) -> Tensor:
        if self.splits_positions:
            return gathered_linear(x, self.weight, self.bias, self.group)
        return self._linear(enter_shards(x, self.group), self.bias)


class RowLinear(_ShardedLayer, RowParallelLinear):
    """This rank's share of [..., in], cut in multiples of `unit`, -> [..., out] on every rank."""

    def __init__(self, weight: Tensor, bias: bool, groups: Groups, unit: int = 1) -> None:
        sharding = Sharding(groups.tensor, weight.shape[1], unit, dim=1)
        super().__init__(
            sharding.padded_size,
            weight.shape[0],
            bias=bias,
            input_is_parallel=True,
            skip_bias_add=False,
            **_megatron_arguments(groups.tensor),
        )
        self._start_from(weight, sharding, groups)

    def forward(self, x: Tensor) -> Tensor:
        if self.group.size == 1:
            return self._linear(x, self.bias)
        total = self.without_bias(x)
        return total if self.bias is None else total + self.bias.to(total.dtype)

    def without_bias(self, x: Tensor) -> Tensor:
        return self._sum(self._linear(x, None))


class ShardedEmbedding(_ShardedLayer, VocabParallelEmbedding):
    """The table of token vectors, sharded by token."""

    def __init__(self, weight: Tensor, groups: Groups) -> None:
        sharding = Sharding(groups.tensor, weight.shape[0])
        super().__init__(
            sharding.padded_size, weight.shape[1], **_megatron_arguments(groups.tensor)
        )
        self.bias = None
        self.vocabulary = sharding
        self._start_from(weight, sharding, groups)

    def forward(self, ids: Tensor) -> Tensor:
        """[...] -> [..., hidden]"""
        if self.group.size == 1:
            return F.embedding(ids, self.weight)
        is_held, rows = self.vocabulary.locate(ids)
        return self._sum(F.embedding(rows, self.weight) * is_held[..., None])
