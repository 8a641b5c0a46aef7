"""Where parameters lie: how they are cut over the tensor group, and which stages hold them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch.distributed as dist
from torch import Tensor, nn

from retro.parallel.collectives import all_gather, gather_objects
from retro.parallel.groups import Group, Groups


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

    @property
    def real_size(self) -> int:
        """This rank's entries, without padding."""
        return max(0, min(self.local_size, self.size - self.start))

    def locate(self, indexes: Tensor) -> tuple[Tensor, Tensor]:
        """Which `indexes` this rank holds, and where; 0 for the others."""
        local = indexes - self.start
        is_held = (local >= 0) & (local < self.local_size)
        return is_held, local * is_held

    def shard(self, full: Tensor) -> Tensor:
        if self.group.size == 1:
            return full
        shape = (*full.shape[: self.dim], self.local_size, *full.shape[self.dim + 1 :])
        shard = full.new_zeros(shape)
        if count := self.real_size:
            shard.narrow(self.dim, 0, count).copy_(full.narrow(self.dim, self.start, count))
        return shard

    def gather(self, shard: Tensor) -> Tensor:
        """The whole tensor without its padding. Every rank of the group must call this."""
        if self.group.handle and dist.get_backend(self.group.handle) == "nccl":
            shard = shard.cuda()  # Lightning moves a model to the CPU when it is done
        return all_gather(shard.detach(), self.group, self.dim).narrow(self.dim, 0, self.size)


def shardings_of(model: nn.Module) -> dict[str, Sharding]:
    """The sharded parameters by name. A module lists its own in a `shardings` attribute."""
    return {
        f"{path}.{name}".lstrip("."): sharding
        for path, module in model.named_modules()
        for name, sharding in getattr(module, "shardings", {}).items()
    }


def tied_stages(model: nn.Module) -> dict[str, tuple[int, ...]]:
    """The parameters that several pipeline stages hold. A module lists those in `stages`."""
    return {
        name: module.stages
        for path, module in model.named_modules()
        if len(getattr(module, "stages", ())) > 1
        for name, _ in module.named_parameters(path)
    }


def _tied_duplicates(model: nn.Module, groups: Groups) -> set[str]:
    """The tied parameters for which an earlier stage speaks."""
    return {
        name for name, stages in tied_stages(model).items() if stages[0] != groups.pipeline.rank
    }


def own_names(model: nn.Module, groups: Groups) -> set[str]:
    """The parameters for which this rank speaks, so that one model's ranks count each just once."""
    names = shardings_of(model) if groups.tensor.rank else dict(model.named_parameters())
    return names.keys() - _tied_duplicates(model, groups)


def gather_tensors(
    model: nn.Module, groups: Groups, tensors: Iterable[tuple[str, Tensor]]
) -> Iterator[tuple[str, Tensor]]:
    """Yield whole CPU tensors on the first rank of one model, from all its shards and stages.

    `tensors` are named like parameters, with any suffix after a slash. All those ranks must run
    through this. The others yield nothing, and hold one whole tensor at a time.
    """
    shardings, copies = shardings_of(model), _tied_duplicates(model, groups)

    def gathered() -> Iterator[tuple[str, Tensor]]:
        for key, tensor in tensors:
            name = key.partition("/")[0]
            if name not in copies:
                is_sharded = name in shardings and tensor.ndim
                full = shardings[name].gather(tensor) if is_sharded else tensor.detach()
                if groups.tensor.rank == 0:
                    # A view would take all of its storage with it.
                    yield key, full.to("cpu", copy=full.nbytes < full.untyped_storage().nbytes())

    return gathered() if groups.tensor.rank else gather_objects(gathered(), groups.pipeline)
