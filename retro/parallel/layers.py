"""Tensor-parallel layers: megatron-core's linears and embedding, a norm, and attention dropout.

Each is built from its full starting weight, so a seed gives the same model at any tensor-parallel
size. Under sequence parallelism, activations that would be replicated hold only this rank's part of
the sequence. That is the last dimension but one, in both the decoder and the encoder.

A linear may have a low-rank update (LoRA), B A. One factor is sharded as the weight is. The other
is replicated, and acts outside the sharded region, so its gradient is summed as a norm's is.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from retro.ops.attention import AttentionParams
from retro.ops.backends import backend_for
from retro.ops.deferred import drawn, zeros
from retro.ops.tensors import matmul_dtype, wide_dtype
from retro.parallel.collectives import (
    all_reduce,
    copy_to_tp_region,
    raw_all_gather,
    raw_reduce_scatter,
)
from retro.parallel.groups import Group, Groups
from retro.parallel.megatron import (
    ColumnParallelLinear,
    ModelParallelConfig,
    RowParallelLinear,
    VocabParallelEmbedding,
)
from retro.parallel.sharding import Sharding

SEQUENCE_DIM = -2  # the sequence dimension
_LORA_ALPHA = 32  # stored models depend on it


def lora_scale(rank: int) -> float:
    """Return the factor on an update B A, under which one learning rate suits every rank."""
    return _LORA_ALPHA / rank


def lora_factors(outputs: int, inputs: int, rank: int) -> tuple[Tensor, Tensor]:
    """Draw the starting A [rank, inputs] and B [outputs, rank] of an update, which is zero."""
    bound = inputs**-0.5
    uniform = partial(nn.init.uniform_, a=-bound, b=bound)
    return drawn(rank, inputs, uniform), zeros(outputs, rank)


class _SequenceParallelLinear(torch.autograd.Function):
    """All-gathers the sequence, and applies a linear layer.

    It saves only this rank's part of the input, and gathers again in the backward pass, as
    Megatron's `LinearWithGradAccumulationAndAsyncCommunication` does.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, group: Group) -> Tensor:
        ctx.group, ctx.has_bias = group, bias is not None
        ctx.save_for_backward(x, weight)
        return backend_for(x).linear(raw_all_gather(x, group, SEQUENCE_DIM), weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        rows, weight_grad = grad.flatten(0, -2), None
        if ctx.needs_input_grad[1]:
            weight_grad = rows.T @ raw_all_gather(x, ctx.group, SEQUENCE_DIM).flatten(0, -2)
        x_grad = raw_reduce_scatter(grad @ weight, ctx.group, SEQUENCE_DIM)
        bias_grad = rows.sum(0) if ctx.has_bias else None
        return x_grad, weight_grad, bias_grad, None


class _ReduceScatterToSequenceRegion(torch.autograd.Function):
    """Sums partial results [..., n, d], and keeps this rank's [..., n / ranks, d].

    Megatron's counterpart is `reduce_scatter_to_sequence_parallel_region`.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return raw_reduce_scatter(x, group, SEQUENCE_DIM)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return raw_all_gather(grad, ctx.group, SEQUENCE_DIM), None


class _FakeProcessGroup:
    """Stands in for a `Group` without a handle. To megatron-core, None means its global group."""

    def __init__(self, group: Group) -> None:
        self._group = group

    def size(self) -> int:
        return self._group.size

    def rank(self) -> int:
        return self._group.rank


def _megatron_arguments(group: Group) -> dict[str, Any]:
    config = ModelParallelConfig(use_cpu_initialization=True, perform_initialization=False)
    return {
        "config": config,
        "init_method": None,
        "tp_group": group.handle or _FakeProcessGroup(group),
    }


class _ShardedLayer(nn.Module):
    """What our subclasses of megatron-core's layers share. Each has its own `forward`."""

    weight: nn.Parameter
    bias: nn.Parameter | None
    lora_a: nn.Parameter | None
    lora_b: nn.Parameter | None

    # megatron-core adds an empty `_extra_state` entry to state dicts; these take it out again.
    get_extra_state = nn.Module.get_extra_state
    set_extra_state = nn.Module.set_extra_state

    def _load_shard(self, weight: Tensor, sharding: Sharding, groups: Groups) -> None:
        self._load_state_dict_pre_hooks.clear()
        self.group, self.is_sequence_parallel = groups.tensor, groups.sequence.size > 1
        self.shardings = {"weight": sharding}
        self.weight = nn.Parameter(sharding.shard(weight).contiguous())
        if self.bias is not None:
            nn.init.zeros_(self.bias)
            if sharding.dim == 0:
                self.shardings["bias"] = sharding

    def _add_lora(self, weight: Tensor, rank: int) -> None:
        self.lora_a = self.lora_b = None
        if not rank:
            return
        outputs, inputs = weight.shape
        (a, b), sharding = lora_factors(outputs, inputs, rank), self.shardings["weight"]
        if sharding.dim == 0:
            b, self.shardings["lora_b"] = sharding.shard(b), sharding
        else:
            a, self.shardings["lora_a"] = sharding.shard(a), sharding
        self.lora_a, self.lora_b = nn.Parameter(a), nn.Parameter(b)

    def _linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return backend_for(x, self.training).linear(x, weight, bias)

    def _narrowed(self, x: Tensor, lora_a: Tensor) -> Tensor:
        """Apply an update's first factor and its scale: [..., in] -> [..., rank]."""
        return backend_for(x, self.training).low_rank_linear(x, lora_a) * lora_scale(len(lora_a))

    def _reduce(self, partial_sum: Tensor) -> Tensor:
        if self.is_sequence_parallel:
            return _ReduceScatterToSequenceRegion.apply(partial_sum, self.group)
        return all_reduce(partial_sum, self.group)


class ColumnLinear(_ShardedLayer, ColumnParallelLinear):
    """A column-parallel linear: [..., in] -> this rank's shard of [..., out], in whole `unit`s."""

    def __init__(
        self, weight: Tensor, bias: bool, groups: Groups, unit: int = 1, lora_rank: int = 0
    ) -> None:
        sharding = Sharding(groups.tensor, weight.shape[0], unit)
        super().__init__(
            weight.shape[1], sharding.padded_size, bias=bias, **_megatron_arguments(groups.tensor)
        )
        self._load_shard(weight, sharding, groups)
        self._add_lora(weight, lora_rank)

    def forward(self, x: Tensor) -> Tensor:
        output = self._project(x, self.weight, self.bias)
        if self.lora_a is None or self.lora_b is None:
            return output
        return output + self._project(self._narrowed(x, self.lora_a), self.lora_b, None)

    def _project(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if self.is_sequence_parallel:
            # Cast first, so that fewer bytes travel.
            x, weight = (y.to(matmul_dtype(y)) for y in (x, weight))
            return _SequenceParallelLinear.apply(x, weight, bias, self.group)
        return self._linear(copy_to_tp_region(x, self.group), weight, bias)


class RowLinear(_ShardedLayer, RowParallelLinear):
    """A row-parallel linear: this rank's shard of [..., in], in whole `unit`s -> [..., out]."""

    def __init__(
        self, weight: Tensor, bias: bool, groups: Groups, unit: int = 1, lora_rank: int = 0
    ) -> None:
        sharding = Sharding(groups.tensor, weight.shape[1], unit, dim=1)
        super().__init__(
            sharding.padded_size,
            weight.shape[0],
            bias=bias,
            input_is_parallel=True,
            skip_bias_add=False,
            **_megatron_arguments(groups.tensor),
        )
        self._load_shard(weight, sharding, groups)
        self._add_lora(weight, lora_rank)

    def forward(self, x: Tensor) -> Tensor:
        if self.group.size == 1 and self.lora_a is None:
            return self._linear(x, self.weight, self.bias)
        output = self.without_bias(x)
        if self.bias is None:
            return output
        return output + self.bias.to(output.dtype)

    def without_bias(self, x: Tensor) -> Tensor:
        """Return the output without its bias, like Megatron's `skip_bias_add`."""
        output = self._reduce(self._linear(x, self.weight))
        if self.lora_a is None or self.lora_b is None:
            return output
        return output + self._linear(self._reduce(self._narrowed(x, self.lora_a)), self.lora_b)


class ShardedEmbedding(_ShardedLayer, VocabParallelEmbedding):
    """A vocab-parallel embedding: each rank holds the vectors of some of the tokens."""

    def __init__(self, weight: Tensor, groups: Groups) -> None:
        sharding = Sharding(groups.tensor, weight.shape[0])
        super().__init__(
            sharding.padded_size, weight.shape[1], **_megatron_arguments(groups.tensor)
        )
        self.bias = None
        self.vocabulary = sharding
        self._load_shard(weight, sharding, groups)

    def forward(self, ids: Tensor) -> Tensor:
        """Return the vectors [..., hidden] of `ids` [...]."""
        if self.group.size == 1:
            return F.embedding(ids, self.weight)
        is_held, rows = self.vocabulary.locate(ids)
        return self._reduce(F.embedding(rows, self.weight) * is_held[..., None])


class ShardedNorm(nn.Module):
    """LayerNorm, or RMSNorm if not `centred`, over sharded `channels`.

    The channels form `num_groups` equal groups, each normalised by itself. The ranks all-reduce
    their sums, so the result does not depend on the sharding. If it is `zero_centered`, the gain is
    1 plus the weight.
    """

    def __init__(
        self,
        channels: Sharding,
        num_groups: int,
        epsilon: float,
        centred: bool,
        zero_centered: bool = False,
    ) -> None:
        super().__init__()
        self.offset = float(zero_centered)
        self.channels, self.num_groups, self.epsilon = channels, num_groups, epsilon
        self.weight = nn.Parameter(torch.empty(channels.local_size))
        self.bias = nn.Parameter(torch.empty(channels.local_size)) if centred else None
        self.shardings = {name: channels for name, _ in self.named_parameters()}
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        full = self.weight.new_full((self.channels.size,), 1 - self.offset)
        self.weight.copy_(self.channels.shard(full))
        if self.bias is not None:
            self.bias.zero_()

    def forward(self, x: Tensor) -> Tensor:
        """Normalise `x` [..., this rank's channels]."""
        with torch.autocast(x.device.type, enabled=False):
            wide = x.to(wide_dtype(x))
            # `members` [channels, groups] is one-hot, with zeros for a channel that only pads.
            numbers = self.channels.start + torch.arange(x.shape[-1], device=x.device)
            group_ids = numbers[:, None] // (self.channels.size // self.num_groups)
            members = (group_ids == torch.arange(self.num_groups, device=x.device)).to(wide.dtype)
            if self.bias is not None:
                wide = wide - self._means(wide, members)
            wide = wide * (self._means(wide.square(), members) + self.epsilon).rsqrt()
        scaled = wide * (self.weight.to(wide.dtype) + self.offset)
        if self.bias is not None:
            scaled = scaled + self.bias
        return scaled.to(x.dtype)

    def _means(self, x: Tensor, members: Tensor) -> Tensor:
        """Return, for each channel, the mean of `x` over the channel's group."""
        group = self.channels.group
        sums = copy_to_tp_region(all_reduce(x @ members, group), group)
        return (sums * (self.num_groups / self.channels.size)) @ members.T


class AttentionWithDropout(nn.Module):
    """Calls an attention function with a layer's `params`, and applies dropout only in training.

    Each tensor-parallel rank draws different dropout for its heads, as under Megatron's
    `get_cuda_rng_tracker().fork()`.
    """

    def __init__(self, params: AttentionParams, group: Group) -> None:
        super().__init__()
        self.params, self.group = params, group
        self.evaluation_params = params._replace(dropout=0.0)

    def forward(self, attend: Callable[..., Tensor], query: Tensor, *others: Any) -> Tensor:
        params = self.params if self.training else self.evaluation_params
        if not params.dropout or self.group.size == 1:
            return attend(query, *others, params)
        # The ranks' shared random stream must stay in step, so each rank forks its own from it.
        seed = int(torch.randint(2**62, ())) + self.group.rank
        with torch.random.fork_rng(devices=[query.device] if query.is_cuda else []):
            torch.manual_seed(seed)
            return attend(query, *others, params)
