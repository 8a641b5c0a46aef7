"""Where parameters lie: how they are sharded over tensor ranks, and which stages hold them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch.distributed as dist
from torch import Tensor, nn

from retro.parallel.collectives import all_gather, gather_objects
from retro.parallel.groups import Group, Groups


@dataclass(frozen=True)
class Sharding:
    """How `size` entries along `dim` are divided among a group, in whole `unit`s such as heads.

    If they do not divide evenly, shards are padded with zeros, which get no gradient and stay zero.
    """

    group: Group
    size: int
    unit: int = 1
    dim: int = 0

    @property
    def local_size(self) -> int:
        """The size of each rank's shard, with its padding."""
        step = self.unit * self.group.size
        return (self.size + step - 1) // step * self.unit

    @property
    def padded_size(self) -> int:
        return self.local_size * self.group.size

    @property
    def start(self) -> int:
        """The index in the full tensor at which this rank's shard begins."""
        return self.group.rank * self.local_size

    @property
    def unpadded_size(self) -> int:
        """The size of this rank's shard, without its padding."""
        return max(0, min(self.local_size, self.size - self.start))

    def locate(self, indexes: Tensor) -> tuple[Tensor, Tensor]:
        """Return which `indexes` this rank holds, and their local indexes, with 0 for the rest."""
        local = indexes - self.start
        is_held = (local >= 0) & (local < self.local_size)
        return is_held, local * is_held

    def shard(self, full: Tensor) -> Tensor:
        """Return this rank's padded shard of the `full` tensor."""
        if self.group.size == 1:
            return full
        shape = (*full.shape[: self.dim], self.local_size, *full.shape[self.dim + 1 :])
        shard = full.new_zeros(shape)
        if count := self.unpadded_size:
            shard.narrow(self.dim, 0, count).copy_(full.narrow(self.dim, self.start, count))
        return shard

    def gather(self, shard: Tensor) -> Tensor:
        """Return the full tensor, without padding. Every rank of the group must call this."""
        if self.group.handle and dist.get_backend(self.group.handle) == "nccl":
            shard = shard.cuda()  # Lightning moves a model to the CPU when it is done
        return all_gather(shard.detach(), self.group, self.dim).narrow(self.dim, 0, self.size)


def shardings_of(model: nn.Module) -> dict[str, Sharding]:
    """Return the sharded parameters by name. Each module lists its own in `shardings`."""
    return {
        f"{path}.{name}".lstrip("."): sharding
        for path, module in model.named_modules()
        for name, sharding in getattr(module, "shardings", {}).items()
    }


def tied_stages(model: nn.Module) -> dict[str, tuple[int, ...]]:
    """Return the stages of each parameter that several hold. A module lists them in `stages`."""
    return {
        name: module.stages
        for path, module in model.named_modules()
        if len(getattr(module, "stages", ())) > 1
        for name, _ in module.named_parameters(path)
    }


def _tied_duplicates(model: nn.Module, groups: Groups) -> set[str]:
    """Return the names of the tied parameters that an earlier pipeline stage also holds."""
    return {
        name for name, stages in tied_stages(model).items() if stages[0] != groups.pipeline.rank
    }


def owned_parameter_names(model: nn.Module, groups: Groups) -> set[str]:
    """Return the names of the parameters that this rank should count or save.

    Across the ranks of one replica, each value is then covered exactly once. Megatron's
    counterparts are `param_is_not_tensor_parallel_duplicate` and `param_is_not_shared`.
    """
    if groups.tensor.rank == 0:
        names = {name for name, _ in model.named_parameters()}
    else:
        names = set(shardings_of(model))
    return names - _tied_duplicates(model, groups)


def gather_tensors(
    model: nn.Module, groups: Groups, tensors: Iterable[tuple[str, Tensor]]
) -> Iterator[tuple[str, Tensor]]:
    """Yield full CPU tensors on the first rank of a replica, from all its shards and stages.

    `tensors` are named like parameters, with any suffix after a slash. Every rank of the replica
    must exhaust the iterator. The other ranks yield nothing, and hold one full tensor at a time.
    """
    shardings, copies = shardings_of(model), _tied_duplicates(model, groups)

    def gathered() -> Iterator[tuple[str, Tensor]]:
        for key, tensor in tensors:
            name = key.partition("/")[0]
            if name in copies:
                continue
            if name in shardings and tensor.ndim:
                full = shardings[name].gather(tensor)
            else:
                full = tensor.detach()
            if groups.tensor.rank == 0:
                # A view is copied, or it would take all of its storage with it.
                is_view = full.nbytes < full.untyped_storage().nbytes()
                yield key, full.to("cpu", copy=is_view)

    if groups.tensor.rank != 0:
        return gathered()
    return gather_objects(gathered(), groups.pipeline)
