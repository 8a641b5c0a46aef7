"""Setting up ranks in NeMo's order: the layout is named first, and the groups are made later."""

import os
import random
import re
from typing import Any

import numpy as np
import pytorch_lightning as pl
import torch
import torch.distributed as dist
from pytorch_lightning.trainer.states import TrainerFn
from pytorch_lightning.utilities.model_helpers import is_overridden

from retro.compat.nemo.options import require_defaults, require_unused
from retro.config import ParallelConfig
from retro.errors import require
from retro.parallel.groups import Groups, initialize_groups
from retro.storage import StrPath
from retro.training.strategy import MegatronStrategy

_SIZE = "tensor_model_parallel_size"
# What `initialize_model_parallel_for_nemo` was last told. As in NeMo, it holds for the process.
_layout = ParallelConfig()


def initialize_model_parallel_for_nemo(
    world_size: int,
    global_rank: int,
    local_rank: int,
    tensor_model_parallel_size: int = 1,
    pipeline_model_parallel_size: int = 1,
    micro_batch_size: int | None = None,
    global_batch_size: int | None = None,
    seed: int | None = 1234,
    apex_transformer_log_level: int = 30,
    **options: Any,
) -> None:
    """Check and record the layout for `NLPDDPStrategy`, and seed every rank alike.

    If the default process group exists already, its ranks are divided at once.
    """
    global _layout
    require_defaults(
        {"pipeline_model_parallel_size": pipeline_model_parallel_size, **options},
        pipeline_model_parallel_size=1,
        virtual_pipeline_model_parallel_size=None,
        pipeline_model_parallel_split_rank=None,
        context_parallel_size=1,
        expert_model_parallel_size=1,
        rampup_batch_size=None,
        use_fp8=False,
        init_mpi_proc_group=False,
    )
    size = tensor_model_parallel_size
    require(
        size >= 1 and world_size % size == 0,
        f"tensor_model_parallel_size is {size}; it must be a divisor of world_size ({world_size})",
    )
    require(
        0 <= global_rank < world_size and 0 <= local_rank < world_size,
        f"global_rank and local_rank are {global_rank} and {local_rank}; they must be below "
        f"world_size ({world_size})",
    )
    if micro_batch_size and global_batch_size:
        require(
            global_batch_size % (micro_batch_size * world_size // size) == 0,
            f"global_batch_size is {global_batch_size}; it must be a multiple of micro_batch_size "
            f"({micro_batch_size}) times the data-parallel ranks ({world_size // size})",
        )
    _layout = ParallelConfig(tensor=size)
    if dist.is_initialized():
        initialize_groups(_layout)
    if seed is not None:
        random.seed(seed)
        np.random.seed(seed)
        torch.manual_seed(seed)


def tensor_groups() -> Groups:
    """Return the groups for a new module, or refuse if those asked for do not exist yet."""
    groups = Groups.current()
    require(
        _layout.tensor in (1, groups.tensor.size),
        f"tensor_model_parallel_size is {_layout.tensor}, and no such process groups exist yet; "
        "build modules after trainer.strategy.setup_environment(), or in configure_model",
    )
    return groups


class NLPDDPStrategy(MegatronStrategy):
    """`MegatronStrategy`, with the tensor size given to `initialize_model_parallel_for_nemo`.

    As in NeMo, each tensor rank keeps its shards of a checkpoint in a folder `mp_rank_NN`. A small
    file under the checkpoint's own name lets Lightning find it. `no_ddp_communication_hook` has
    no effect, as DDP always averages the gradients here.
    """

    def __init__(
        self,
        parallel_devices: list[torch.device] | None = None,
        cluster_environment: Any = None,
        checkpoint_io: Any = None,
        no_ddp_communication_hook: bool = False,
        nccl_communicator_config_path: None = None,
        sharp: bool = False,
        **ddp_arguments: Any,
    ) -> None:
        require_unused(nccl_communicator_config_path=nccl_communicator_config_path, sharp=sharp)
        super().__init__(
            tensor=1,  # until `setup_distributed` takes the layout that was named
            parallel_devices=parallel_devices,
            cluster_environment=cluster_environment,
            checkpoint_io=checkpoint_io,
            **ddp_arguments,
        )

    def setup_distributed(self) -> None:
        self.layout = _layout
        super().setup_distributed()

    def setup(self, trainer: pl.Trainer) -> None:
        if trainer.state.fn == TrainerFn.FITTING and self.layout.tensor > 1:
            self.check_layout()
            require(
                not trainer.gradient_clip_val
                or trainer.gradient_clip_algorithm == "value"
                or is_overridden("configure_gradient_clipping", self.lightning_module),
                "gradient_clip_val would use each tensor rank's own norm, and let their weights "
                "drift apart; clip by value, or in configure_gradient_clipping",
            )
        super().setup(trainer)

    def _rank_file(self, path: StrPath) -> str:
        """Return this rank's file of the checkpoint `path`, which may be any rank's or a link."""
        if self.groups.tensor.size == 1:
            return str(path)
        if os.path.islink(path):
            path = os.path.realpath(path)
        folder = f"mp_rank_{self.groups.tensor.rank:02d}"
        return re.sub(r"(mp_rank_\d+/)?([^/]+)$", rf"{folder}/\2", str(path), count=1)

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None
    ) -> None:
        rank_file = self._rank_file(filepath)
        if self.groups.data.rank == 0:
            self.checkpoint_io.save_checkpoint(checkpoint, rank_file, storage_options)
        if self.groups.tensor.size > 1:
            self.barrier()  # so that only whole checkpoints are found
            if rank_file != str(filepath):
                super().save_checkpoint({_SIZE: self.groups.tensor.size}, filepath, storage_options)

    def load_checkpoint(
        self, checkpoint_path: Any, weights_only: bool | None = None
    ) -> dict[str, Any]:
        checkpoint = super().load_checkpoint(self._rank_file(checkpoint_path), weights_only)
        require(
            checkpoint.keys() != {_SIZE},
            f"{checkpoint_path} is in shards; resume with {_SIZE}={checkpoint.get(_SIZE)}",
        )
        return checkpoint

    def remove_checkpoint(self, filepath: Any) -> None:
        super().remove_checkpoint(filepath)
        if self.groups.tensor.size > 1 and self.groups.data.rank == 0:
            self.checkpoint_io.remove_checkpoint(self._rank_file(filepath))
