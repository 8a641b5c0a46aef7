"""Process groups. A single process is the case where every group has one member."""

import dataclasses
from dataclasses import dataclass
from functools import cached_property

import torch
import torch.distributed as dist

from retro.config import ParallelConfig
from retro.parallel.megatron import parallel_state


@dataclass(frozen=True)
class Group:
    """A process group, with its size and this process's rank in it.

    `handle` is None if there is no one to talk to: in a group of one, or in one that is only
    planned.
    """

    handle: dist.ProcessGroup | None = None
    size: int = 1
    rank: int = 0
    name: str = ""  # lets a custom operator, which cannot take a handle, find the group

    @classmethod
    def of(cls, handle: dist.ProcessGroup) -> "Group":
        """Wrap a process group."""
        if handle.size() == 1:
            return cls()
        return cls(handle, handle.size(), handle.rank(), handle.group_name)

    @classmethod
    def world(cls) -> "Group":
        """Return the group of all ranks, or a group of one if there is no process group."""
        if not dist.group.WORLD:
            return cls()
        return cls.of(dist.group.WORLD)

    @classmethod
    def named(cls, name: str) -> "Group":
        """Return the group that has this `name`. The empty name means a group of one."""
        if not name:
            return cls()
        find = dist.distributed_c10d._resolve_process_group  # type: ignore[attr-defined]
        return cls.of(find(dist.distributed_c10d.GroupName(name)))


@dataclass(frozen=True)
class Groups:
    """This rank's group for each kind of parallelism, as in Megatron's `parallel_state`."""

    tensor: Group = Group()
    data: Group = Group()
    context: Group = Group()
    pipeline: Group = Group()
    replicas: Group = Group()  # the ranks that hold the same weights: data times context
    sequence: Group = Group()  # the tensor group under sequence parallelism, or else one rank
    weights: Group = Group()  # the replicas if they shard their weights, or else one rank
    is_first_copy: bool = True  # whether this rank holds a part of the copy that is saved
    stage_layers: tuple[int, ...] = ()  # in a pipeline, how many each stage has

    @classmethod
    def current(cls) -> "Groups":
        """Return megatron-core's groups if it has been set up, or else those of a single process.

        Only the tensor group splits the model here, as the other kinds serve only training.
        """
        if not (dist.is_initialized() and parallel_state.is_initialized()):
            return cls()
        groups = _megatron_groups()
        is_first = groups.is_first_copy and groups.pipeline.rank == 0
        return cls(groups.tensor, groups.data, replicas=groups.data, is_first_copy=is_first)

    @cached_property
    def layout(self) -> ParallelConfig:
        """The sizes of these groups, as a config."""
        return ParallelConfig(
            tensor=self.tensor.size,
            pipeline=self.pipeline.size,
            context=self.context.size,
            sequence=self.sequence.size > 1,
            shard_weights=self.weights.size > 1,
            interleave=max(1, len(self.stage_layers) // self.pipeline.size),
        )

    @property
    def gathers_model(self) -> bool:
        """Whether this rank is the one on which its copy of the model is gathered."""
        return self.tensor.rank == self.pipeline.rank == self.weights.rank == 0


def _megatron_groups() -> Groups:
    replicas = Group.of(parallel_state.get_data_parallel_group(with_context_parallel=True))
    return Groups(
        tensor=Group.of(parallel_state.get_tensor_model_parallel_group()),
        data=Group.of(parallel_state.get_data_parallel_group()),
        context=Group.of(parallel_state.get_context_parallel_group()),
        pipeline=Group.of(parallel_state.get_pipeline_model_parallel_group()),
        replicas=replicas,
        is_first_copy=replicas.rank == 0,
    )


def initialize_groups(layout: ParallelConfig) -> Groups:
    """Divide the ranks of the default process group, which must exist, as `layout` says.

    This calls Megatron's `initialize_model_parallel`, and is safe to repeat.
    """
    layout.data_ranks(dist.get_world_size())  # raises if the layout does not fit
    sizes = ParallelConfig(tensor=layout.tensor, pipeline=layout.pipeline, context=layout.context)
    if parallel_state.is_initialized() and _megatron_groups().layout != sizes:
        parallel_state.destroy_model_parallel()
    if not parallel_state.is_initialized():
        parallel_state.initialize_model_parallel(
            layout.tensor,
            layout.pipeline,
            context_parallel_size=layout.context,
            create_gloo_process_groups=False,
        )
    groups = _megatron_groups()
    if layout.sequence:
        groups = dataclasses.replace(groups, sequence=groups.tensor)
    if layout.shard_weights:
        groups = dataclasses.replace(groups, weights=groups.replicas, is_first_copy=True)
    return groups


def tensor_subgroups(size: int, device: torch.device) -> Groups:
    """Divide all ranks into tensor groups of `size`, and leave megatron-core's groups alone."""
    subgroup, _ = dist.new_subgroups(size, backend=dist.get_default_backend_for_device(device))
    return Groups(tensor=Group.of(subgroup))
