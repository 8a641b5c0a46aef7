"""Where parameters lie: on which tensor ranks, pipeline ranks and replicas.

A parameter may be sharded twice. Its module gives it a `Sharding` over the tensor ranks. FSDP may
then make that shard a `DTensor`, whose rows the replicas share out.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from retro.parallel.collectives import all_gather, gather_objects
from retro.parallel.groups import Group, Groups

NamedTensors = Iterable[tuple[str, Tensor]]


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


def local(x: Tensor) -> Tensor:
    """Return the values of `x` that this rank stores, which are all unless FSDP has sharded it."""
    x = x.detach()
    return x.to_local() if isinstance(x, DTensor) else x


def rows_of(x: Tensor) -> Sharding:
    """Return how the replicas share out the rows of `x`."""
    if isinstance(x, DTensor):
        return Sharding(Group.of(x.device_mesh.get_group()), len(x))
    return Sharding(Group(), len(x))


def tied_ranks(model: nn.Module) -> dict[str, tuple[int, ...]]:
    """Return the pipeline ranks of each parameter that several hold. Its module lists them."""
    return {
        name: ranks
        for path, module in model.named_modules()
        if (ranks := getattr(module, "pipeline_ranks", ()))
        for name, _ in module.named_parameters(path)
    }


def _tied_duplicates(model: nn.Module, groups: Groups) -> set[str]:
    """Return the names of the tied parameters that an earlier pipeline rank also holds."""
    return {name for name, ranks in tied_ranks(model).items() if ranks[0] != groups.pipeline.rank}


def owned_parameter_names(model: nn.Module, groups: Groups) -> set[str]:
    """Return the names of the parameters that this rank should count or save.

    Across the ranks of one copy of the model, each value is then covered exactly once. Megatron's
    counterparts are `param_is_not_tensor_parallel_duplicate` and `param_is_not_shared`.
    """
    parameters = dict(model.named_parameters())
    names = set(parameters) - _tied_duplicates(model, groups)
    if groups.tensor.rank != 0:
        names &= set(shardings_of(model))
    if groups.weights.rank != 0:
        names = {name for name in names if isinstance(parameters[name], DTensor)}
    return names


def shard_tensors(model: nn.Module, tensors: NamedTensors) -> Iterator[tuple[str, Tensor]]:
    """Yield this rank's shard of each full tensor, sharded as the parameter of its name is.

    A name may have a suffix after a slash. No rank talks to another.
    """
    parameters, shardings = dict(model.named_parameters()), shardings_of(model)
    for key, tensor in tensors:
        name = key.partition("/")[0]
        if tensor.ndim:  # and so is not Adam's count of steps
            if name in shardings:
                tensor = shardings[name].shard(tensor)
            if isinstance(like := parameters.get(name), DTensor):
                mesh, placements = like.device_mesh, like.placements
                tensor = distribute_tensor(tensor.detach(), mesh, placements, src_data_rank=None)
        yield key, tensor
        del tensor  # before the next is made


def unshard_tensors(model: nn.Module, tensors: NamedTensors) -> Iterator[tuple[str, Tensor]]:
    """Undo `shard_tensors`, on every rank. All that hold a shard must exhaust the iterator."""
    shardings = shardings_of(model)
    for key, tensor in tensors:
        full = local(tensor)
        if isinstance(tensor, DTensor):
            rows = rows_of(tensor)
            padding = full.new_zeros(rows.local_size - len(full), *full.shape[1:])
            full = rows.gather(torch.cat([full, padding]))
        if full.ndim and (sharding := shardings.get(key.partition("/")[0])):
            full = sharding.gather(full)
        yield key, full


def gather_tensors(
    model: nn.Module, groups: Groups, tensors: NamedTensors
) -> Iterator[tuple[str, Tensor]]:
    """Yield full CPU tensors on the rank that `gathers_model`, from all its shards and stages.

    `tensors` are named as for `shard_tensors`. Every rank of that copy of the model must exhaust
    the iterator. The other ranks yield nothing, and hold one full tensor at a time.
    """
    copies = _tied_duplicates(model, groups)
    originals = ((key, x) for key, x in tensors if key.partition("/")[0] not in copies)
    is_first_of_stage = groups.tensor.rank == groups.weights.rank == 0

    def gathered() -> Iterator[tuple[str, Tensor]]:
        for key, full in unshard_tensors(model, originals):
            if is_first_of_stage:
                # A view is copied, or it would take all of its storage with it.
                is_view = full.nbytes < full.untyped_storage().nbytes()
                yield key, full.to("cpu", copy=is_view)

    if not is_first_of_stage:
        return gathered()
    return gather_objects(gathered(), groups.pipeline)
