"""How parameters are cut over the tensor group."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor, nn

from retro.parallel.collectives import all_sum, join_shards
from retro.parallel.groups import Group


@dataclass(frozen=True)
class Sharding:
    """`size` entries along `dim`, dealt to ranks in whole units such as heads.

    Uneven shards are filled with zeros. Those get zero gradients and so stay zero.
    """

    group: Group
    size: int
    unit: int = 1
    dim: int = 0

    @property
    def local_size(self) -> int:
        return -(-self.size // (self.unit * self.group.size)) * self.unit

    @property
    def padded_size(self) -> int:
        return self.local_size * self.group.size

    @property
    def start(self) -> int:
        return self.group.rank * self.local_size

    def locate(self, indexes: Tensor) -> tuple[Tensor, Tensor]:
        """Which `indexes` this rank holds, and where; 0 for the others."""
        local = indexes - self.start
        is_held = (local >= 0) & (local < self.local_size)
        return is_held, local * is_held

    def shard(self, whole: Tensor) -> Tensor:
        if self.group.size == 1:
            return whole
        shape = (*whole.shape[: self.dim], self.local_size, *whole.shape[self.dim + 1 :])
        shard = whole.new_zeros(shape)
        if (real := min(self.local_size, self.size - self.start)) > 0:
            shard.narrow(self.dim, 0, real).copy_(whole.narrow(self.dim, self.start, real))
        return shard

    def gather(self, shard: Tensor) -> Tensor:
        """The whole tensor without its padding. Every rank of the group must call this."""
        if self.group.handle and dist.get_backend(self.group.handle) == "nccl":
            shard = shard.cuda()  # Lightning moves a model to the CPU when it is done
        return join_shards(shard.detach(), self.group, self.dim).narrow(self.dim, 0, self.size)


def shardings_of(model: nn.Module) -> dict[str, Sharding]:
    """The sharded parameters by name. A module lists its own in a `shardings` attribute."""
    return {
        f"{path}.{name}".lstrip("."): sharding
        for path, module in model.named_modules()
        for name, sharding in getattr(module, "shardings", {}).items()
    }


def gather_state(model: nn.Module, tensors: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
    """Whole CPU tensors, from this rank's shards of tensors named like `model`'s parameters."""
    shardings = shardings_of(model)
    return {
        name: (shardings[name].gather(tensor) if name in shardings else tensor.detach()).cpu()
        for name, tensor in tensors
    }


def shard_state(model: nn.Module, tensors: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
    """The inverse of `gather_state`."""
    shardings = shardings_of(model)
    return {
        name: shardings[name].shard(tensor) if name in shardings else tensor
        for name, tensor in tensors
    }


def gradient_norm(model: nn.Module, group: Group) -> Tensor:
    """The norm over all shards, with each replicated parameter counted once."""
    shardings = shardings_of(model)
    grads = [
        parameter.grad
        for name, parameter in model.named_parameters()
        if parameter.grad is not None and (group.rank == 0 or name in shardings)
    ]
    return all_sum(torch.nn.utils.get_total_norm(grads).float().square(), group).sqrt()
