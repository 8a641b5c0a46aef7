"""A Lightning strategy for models that are split over devices."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, TypeVar

import pytorch_lightning as pl
import torch
import torch.distributed as dist
from pytorch_lightning.strategies import DDPStrategy, DeepSpeedStrategy
from pytorch_lightning.trainer.states import TrainerFn
from pytorch_lightning.utilities.exceptions import SIGTERMException
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from retro.config import ParallelConfig
from retro.errors import require
from retro.parallel.collectives import broadcast_object, raw_all_reduce
from retro.parallel.groups import Group, Groups, initialize_groups
from retro.training.optimizer import ShardedAdamW

T = TypeVar("T")

# The arguments of `DDPStrategy` that only start and join processes.
_WITHOUT_DDP = (
    *("accelerator", "parallel_devices", "cluster_environment", "checkpoint_io"),
    *("precision_plugin", "process_group_backend", "timeout", "start_method"),
)


class MegatronStrategy(DDPStrategy):
    """Splits the model as the keys `parallel.*` do, and the batch over the devices left over.

    Other arguments are `DDPStrategy`'s. That class averages gradients over all ranks, which is
    silently wrong once ranks hold different weights. This one averages over the replicas: the ranks
    that hold the same weights, of which there are data times context. In a pipeline and with
    `shard_weights` there is no DDP, and a `RetroModule` has its gradients averaged itself.
    """

    def __init__(
        self,
        tensor: int = 1,
        *,
        pipeline: int = 1,
        context: int = 1,
        sequence: bool = False,
        shard_weights: bool = False,
        interleave: int = 1,
        stage_layers: Sequence[int] | None = None,
        **ddp_arguments: Any,
    ) -> None:
        super().__init__(**{"gradient_as_bucket_view": True, **ddp_arguments})
        self.layout = ParallelConfig.from_dict(
            {
                "tensor": tensor,
                "pipeline": pipeline,
                "context": context,
                "sequence": sequence,
                "shard_weights": shard_weights,
                "interleave": interleave,
                "stage_layers": stage_layers,
            }
        )
        unused = [name for name, x in ddp_arguments.items() if x and name not in _WITHOUT_DDP]
        require(
            self.layout.uses_ddp or not unused,
            f"{', '.join(unused)} is for DDP, which a pipeline and shard_weights do not use; leave "
            "it out",
        )
        self.groups = Groups()
        # All ranks, over gloo, so that asking them something never waits for a GPU.
        self.host_group = Group()

    def check_layout(self) -> None:
        """Refuse a layout that does not suit the number of devices or the precision."""
        self.layout.data_ranks(self.num_nodes * self.num_processes)
        self.layout.check_precision(getattr(self.precision_plugin, "scaler", None) is not None)

    def _configure_launcher(self) -> None:
        self.check_layout()  # the last moment before any process starts
        super()._configure_launcher()

    def setup_distributed(self) -> None:
        """Join all ranks, and divide them into the layout's groups."""
        super().setup_distributed()
        self.groups = initialize_groups(self.layout)
        if self.host_group.size < self.world_size:
            if dist.get_backend() == "gloo":
                self.host_group = Group.world()
            else:
                self.host_group = Group.of(dist.new_group(backend="gloo"))

    def determine_ddp_device_ids(self) -> None:
        """Keep DDP from moving the batch. The model does that, after reading it on the host."""

    def setup(self, trainer: pl.Trainer) -> None:
        if trainer.state.fn == TrainerFn.FITTING:
            # Lightning asks this before every micro-batch, in a way that waits for the GPU.
            stop = partial(self._stop_if_terminated, trainer)
            trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = stop  # type: ignore[method-assign]
            super().setup(trainer)
            return
        # Outside `fit`, DDPStrategy would also overwrite every shard with rank 0's.
        assert self.accelerator is not None
        assert self.model is not None
        self.accelerator.setup(trainer)
        self.precision_plugin.convert_module(self.model)
        self.model_to_device()
        self.setup_precision_plugin()

    def _stop_if_terminated(self, trainer: pl.Trainer) -> None:
        if self.reduce_boolean_decision(trainer.received_sigterm, all=False):
            raise SIGTERMException

    def configure_ddp(self) -> None:
        """Start the replicas from the same weights, and wrap the module in DDP if that is used."""
        assert self.model is not None
        replicas = self.groups.replicas
        if replicas.size == 1 or not any(x.requires_grad for x in self.model.parameters()):
            return
        if self.layout.uses_ddp:
            self._ddp_kwargs["process_group"] = replicas.handle
            super().configure_ddp()
            return
        require(
            getattr(self.model, "groups", None) == self.groups,
            "a pipeline and shard_weights need a RetroModule; give one, or leave them out",
        )
        for parameter in self.model.parameters():
            if not isinstance(parameter, DTensor):
                dist.broadcast(parameter.detach(), group=replicas.handle, group_src=0)

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        if isinstance(optimizer, ShardedAdamW):  # `RetroModule` gathers it, with its other shards
            return optimizer.state_dict()
        return super().optimizer_state(optimizer)

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return {"num_replicas": self.groups.data.size, "rank": self.groups.data.rank}

    def reduce(self, tensor: Tensor, group: Any = None, reduce_op: Any = "mean") -> Tensor:
        """Reduce a logged value over the data-parallel ranks, which saw different batches."""
        group = group or self.groups.data.handle
        if group is None:
            return tensor
        return super().reduce(tensor, group, reduce_op)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        votes = raw_all_reduce(torch.tensor([int(decision)], device="cpu"), self.host_group)
        needed = self.host_group.size if all else 1
        return int(votes) >= needed

    def broadcast(self, obj: T, src: int = 0) -> T:
        if src or self.host_group.size == 1:
            return super().broadcast(obj, src)
        return broadcast_object(obj, self.host_group)


def is_plain_ddp(trainer: pl.Trainer) -> bool:
    """Return whether the strategy is Lightning's own DDP, which keeps the model whole."""
    splits_model = isinstance(trainer.strategy, MegatronStrategy | DeepSpeedStrategy)
    return isinstance(trainer.strategy, DDPStrategy) and not splits_model


def groups_of(trainer: pl.Trainer) -> Groups:
    """Return this rank's groups, and refuse several devices under any other strategy."""
    if isinstance(trainer.strategy, MegatronStrategy):
        return trainer.strategy.groups
    require(trainer.world_size == 1, "several devices need Trainer(strategy=MegatronStrategy())")
    return Groups()


def layout_of(trainer: pl.Trainer) -> ParallelConfig:
    """Return the layout that the trainer's strategy was given."""
    if isinstance(trainer.strategy, MegatronStrategy):
        return trainer.strategy.layout
    return ParallelConfig()


def host_group_of(trainer: pl.Trainer) -> Group:
    """Return the group of all ranks, for what they tell each other on the host."""
    if isinstance(trainer.strategy, MegatronStrategy):
        return trainer.strategy.host_group
    return Group()


def settle_buckets(module: nn.Module | None, parameters: Iterable[Tensor]) -> None:
    """Rehearse a backward pass through DDP, with `parameters` in the order of their use.

    DDP regroups its gradients after a process's first pass, which changes the order of their sums.
    Without this, a resumed run would round its first step differently from an unbroken one.
    """
    if not isinstance(module, DistributedDataParallel):
        return
    if not (module.static_graph or module.find_unused_parameters):
        module.reducer.prepare_for_backward([])
        with torch.enable_grad():
            torch.stack([x.sum() for x in parameters if x.requires_grad]).sum().backward()
        module.zero_grad(set_to_none=False)
