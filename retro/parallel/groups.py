"""Process groups. One process is the case where every group has one member."""

import dataclasses
from dataclasses import dataclass

import torch
import torch.distributed as dist

from retro.config import ParallelConfig
from retro.parallel.megatron import parallel_state


@dataclass(frozen=True)
class Group:
    handle: dist.ProcessGroup | None = None
    size: int = 1
    rank: int = 0
    name: str = ""  # by which an operator in a compiled graph finds the group

    @classmethod
    def of(cls, handle: dist.ProcessGroup) -> "Group":
        if handle.size() == 1:
            return cls()
        return cls(handle, handle.size(), handle.rank(), handle.group_name)

    @classmethod
    def world(cls) -> "Group":
        return cls.of(dist.group.WORLD) if dist.group.WORLD else cls()

    @classmethod
    def named(cls, name: str) -> "Group":
        find = dist.distributed_c10d._resolve_process_group  # type: ignore[attr-defined]
        return cls.of(find(dist.distributed_c10d.GroupName(name))) if name else cls()


@dataclass(frozen=True)
class Groups:
    tensor: Group = Group()
    data: Group = Group()
    context: Group = Group()
    pipeline: Group = Group()
    replicas: Group = Group()  # the ranks with this one's weights: data times context
    sequence: Group = Group()  # the tensor group, if it also splits the residual stream
    is_first_copy: bool = True  # of the model, and so the one that saves it

    @classmethod
    def current(cls) -> "Groups":
        """megatron-core's groups if it has been set up, or else those of a lone process.

        Only the tensor group splits the model, as the other kinds serve training alone.
        """
        if not (dist.is_initialized() and parallel_state.is_initialized()):
            return cls()
        groups = _megatron_groups()
        is_first = groups.is_first_copy and groups.pipeline.rank == 0
        return cls(groups.tensor, groups.data, replicas=groups.data, is_first_copy=is_first)

    @property
    def layout(self) -> ParallelConfig:
        return ParallelConfig(
            tensor=self.tensor.size,
            pipeline=self.pipeline.size,
            context=self.context.size,
            sequence=self.sequence.size > 1,
        )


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
    """Divide the ranks of the default process group, which must exist. Safe to repeat."""
    layout.data_ranks(dist.get_world_size())
    sizes = dataclasses.replace(layout, sequence=False)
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
    return dataclasses.replace(groups, sequence=groups.tensor) if layout.sequence else groups


def tensor_subgroups(size: int, device: torch.device) -> Groups:
    """Divide all ranks into tensor groups of `size`, and leave megatron-core's groups alone."""
    subgroup, _ = dist.new_subgroups(size, backend=dist.get_default_backend_for_device(device))
    return Groups(tensor=Group.of(subgroup))
