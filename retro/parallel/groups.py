"""Process groups. One process is the case where every group has one member."""

from dataclasses import dataclass

import torch.distributed as dist

from retro.config import ParallelConfig
from retro.parallel.megatron import parallel_state


@dataclass(frozen=True)
class Group:
    handle: dist.ProcessGroup | None = None
    size: int = 1
    rank: int = 0

    @classmethod
    def of(cls, handle: dist.ProcessGroup) -> "Group":
        return cls(handle, handle.size(), handle.rank()) if handle.size() > 1 else cls()


@dataclass(frozen=True)
class Groups:
    tensor: Group = Group()
    data: Group = Group()

    @classmethod
    def current(cls) -> "Groups":
        """megatron-core's groups if it has been set up, or else those of a lone process."""
        if not (dist.is_initialized() and parallel_state.is_initialized()):
            return cls()
        return cls(
            tensor=Group.of(parallel_state.get_tensor_model_parallel_group()),
            data=Group.of(parallel_state.get_data_parallel_group()),
        )


def initialize_groups(layout: ParallelConfig) -> Groups:
    """Divide the ranks of the default process group, which must exist. Safe to repeat."""
    layout.data_ranks(dist.get_world_size())
    if parallel_state.is_initialized() and Groups.current().tensor.size != layout.tensor:
        parallel_state.destroy_model_parallel()
    if not parallel_state.is_initialized():
        parallel_state.initialize_model_parallel(layout.tensor, create_gloo_process_groups=False)
    return Groups.current()
