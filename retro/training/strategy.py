"""A Lightning strategy for tensor and data parallelism."""

from typing import Any

import pytorch_lightning as pl
import torch
import torch.distributed as dist
from pytorch_lightning.strategies import DDPStrategy
from pytorch_lightning.trainer.states import TrainerFn
from torch import Tensor

from retro.config import ParallelConfig
from retro.errors import require
from retro.parallel.groups import Groups, initialize_groups


class MegatronStrategy(DDPStrategy):
    """Splits the model over `tensor` devices, and the batch over the rest.

    Other arguments are `DDPStrategy`'s. Its collectives span all ranks, which is silently wrong
    once ranks hold different weights, so here they span the data-parallel group.
    """

    def __init__(self, tensor: int = 1, **ddp_arguments: Any) -> None:
        super().__init__(**{"gradient_as_bucket_view": True, **ddp_arguments})
        self.layout = ParallelConfig(tensor=tensor)
        self.groups = Groups()

    def check_layout(self) -> None:
        self.layout.data_ranks(self.num_nodes * self.num_processes)
        require(
            self.layout.tensor == 1 or getattr(self.precision_plugin, "scaler", None) is None,
            "trainer.precision 16-mixed would let tensor ranks skip different steps; use "
            "bf16-mixed or 32 with parallel.tensor",
        )

    def _configure_launcher(self) -> None:
        self.check_layout()  # the last moment before any process starts
        super()._configure_launcher()

    def setup_distributed(self) -> None:
        super().setup_distributed()
        self.groups = initialize_groups(self.layout)

    def setup(self, trainer: pl.Trainer) -> None:
        if trainer.state.fn == TrainerFn.FITTING:
            super().setup(trainer)
            return
        # Outside `fit`, DDPStrategy would also overwrite every shard with rank 0's.
        assert self.accelerator is not None
        assert self.model is not None
        self.accelerator.setup(trainer)
        self.precision_plugin.convert_module(self.model)
        self.model_to_device()
        self.setup_precision_plugin()

    def configure_ddp(self) -> None:
        if self.groups.data.size > 1:
            self._ddp_kwargs["process_group"] = self.groups.data.handle
            super().configure_ddp()

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return {"num_replicas": self.groups.data.size, "rank": self.groups.data.rank}

    def reduce(self, tensor: Tensor, group: Any = None, reduce_op: Any = "mean") -> Tensor:
        group = group or self.groups.data.handle
        return tensor if group is None else super().reduce(tensor, group, reduce_op)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        votes = torch.tensor(int(decision), device=self.root_device)
        votes = super().reduce(votes, dist.group.WORLD, "sum")
        return bool(votes == self.world_size if all else votes)


def groups_of(trainer: pl.Trainer) -> Groups:
    if isinstance(trainer.strategy, MegatronStrategy):
        return trainer.strategy.groups
    require(trainer.world_size == 1, "several devices need Trainer(strategy=MegatronStrategy())")
    return Groups()
