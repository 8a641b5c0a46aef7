"""The norms of the residual stream, and of queries and keys."""

import torch
from torch import Tensor, nn

from retro.config import LayerSpec, RetroConfig
from retro.ops.backends import backend_for
from retro.ops.tensors import wide_dtype
from retro.parallel.collectives import copy_to_tp_region
from retro.parallel.groups import Group
from retro.parallel.layers import ShardedNorm
from retro.parallel.sharding import Sharding


class Norm(nn.Module):
    """The model's kind of norm, over the last dimension and on the back end's kernel.

    One whose output only `feeds_matmuls` may produce it in their precision at once.
    """

    def __init__(self, config: RetroConfig, size: int, feeds_matmuls: bool = False) -> None:
        super().__init__()
        self.epsilon, self.feeds_matmuls = config.norm_epsilon, feeds_matmuls
        self.is_zero_centered = config.norm == "zero_centered_rmsnorm"
        self.weight = nn.Parameter(torch.empty(size))
        self.bias = nn.Parameter(torch.empty(size)) if config.norm == "layernorm" else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.constant_(self.weight, 0.0 if self.is_zero_centered else 1.0)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        return self._normalize(x, self.weight, self.bias)

    def _normalize(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        backend, centred = backend_for(x, self.training), bias is not None
        if not self.is_zero_centered:
            return backend.norm(x, weight, bias, centred, self.epsilon, self.feeds_matmuls)
        wide = wide_dtype(x)  # in bf16, 1 + weight would lose most of the weight's digits
        gain = 1 + weight.to(wide)
        result = backend.norm(x.to(wide), gain, None, False, self.epsilon, self.feeds_matmuls)
        return result if x.dtype == wide else result.to(x.dtype)


class HeadNorm(Norm):
    """Normalises each head of `x` [..., heads, size] by itself, with weights that all heads share.

    A tensor-parallel rank has only some of the heads, so the weights' gradients are all-reduced.
    """

    sees_all_positions = True

    def __init__(self, config: RetroConfig, size: int, group: Group) -> None:
        super().__init__(config, size)
        self.group = group

    def forward(self, x: Tensor) -> Tensor:
        weight = copy_to_tp_region(self.weight, self.group)
        bias = None if self.bias is None else copy_to_tp_region(self.bias, self.group)
        return self._normalize(x, weight, bias)


def make_norm(
    config: RetroConfig, size: int, enabled: bool = True, feeds_matmuls: bool = False
) -> nn.Module:
    """Build a `Norm`, or the identity if it is not `enabled`."""
    return Norm(config, size, feeds_matmuls) if enabled else nn.Identity()


def final_norm(config: RetroConfig, size: int, enabled: bool = True) -> nn.Module:
    """Build the norm after a stack. Under post-norm there is none, as each layer ends with one."""
    return make_norm(config, size, enabled and config.norm_placement != "post")


def sharded_norm(config: RetroConfig, channels: Sharding, num_groups: int = 1) -> ShardedNorm:
    """Build the model's kind of norm over `channels` that the tensor-parallel ranks share out."""
    centred, zero_centered = config.norm == "layernorm", config.norm == "zero_centered_rmsnorm"
    return ShardedNorm(channels, num_groups, config.norm_epsilon, centred, zero_centered)


def query_key_norms(
    config: RetroConfig, spec: LayerSpec, group: Group
) -> tuple[nn.Module, nn.Module]:
    """Build the norms of queries and of keys: of each head, or of the whole projection."""
    size = spec.head_size
    if config.query_key_norm == "head":
        return HeadNorm(config, size, group), HeadNorm(config, size, group)
    queries = Sharding(group, spec.num_heads * size, spec.queries_per_key * size)
    keys = Sharding(group, spec.kv_heads * size, size)
    if group.size == 1:  # which has a kernel
        return Norm(config, queries.size), Norm(config, keys.size)
    return sharded_norm(config, queries), sharded_norm(config, keys)
