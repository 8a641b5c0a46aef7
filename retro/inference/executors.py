"""Where a step runs: in this process, on torchrun's ranks, or in worker processes."""

from contextlib import suppress
from datetime import timedelta
from typing import Protocol

import torch
import torch.distributed as dist

from retro.checkpoint.stored_model import StoredModel
from retro.config.serving import EngineConfig
from retro.errors import require
from retro.inference.runner import ModelRunner
from retro.inference.step_batch import ScheduledRequest, StepOutput
from retro.model.loading import load_for_inference, meta_model, resharded
from retro.model.retro import RetroModel
from retro.ops.hardware import best_device, dtype_for
from retro.parallel import launch
from retro.parallel.collectives import broadcast_object
from retro.parallel.groups import Group, Groups, tensor_subgroups
from retro.storage import scratch_folder

_IDLE_LIMIT = timedelta(days=3650)  # a server may wait any time for its next request

_worker_runner: ModelRunner | None = None  # in a worker process


class Executor(Protocol):
    model: RetroModel  # on the meta device if workers hold the weights

    def execute_model(self, batch: list[ScheduledRequest]) -> list[StepOutput]:
        """With no pieces, this only checks that it still could."""

    def close(self) -> None: ...


class UniProcExecutor:
    def __init__(self, runner: ModelRunner) -> None:
        self.runner, self.model = runner, runner.model

    def execute_model(self, batch: list[ScheduledRequest]) -> list[StepOutput]:
        return self.runner.run(batch)

    def close(self) -> None:
        """It has started nothing."""


class SPMDExecutor:
    """Every rank plans the same steps, and all keep the first one's tokens."""

    def __init__(self, runner: ModelRunner) -> None:
        self.runner, self.model = runner, runner.model

    def execute_model(self, batch: list[ScheduledRequest]) -> list[StepOutput]:
        return broadcast_object(self.runner.run(batch), self.model.groups.tensor)

    def close(self) -> None:
        """The ranks are their launcher's to end."""


class DriverExecutor:
    """Only the first of all ranks plans steps, as only it has the requests. The others `follow`."""

    def __init__(self, runner: ModelRunner) -> None:
        self.runner, self.model = runner, runner.model
        self._orders = Group.of(dist.new_group(backend="gloo", timeout=_IDLE_LIMIT))

    def execute_model(self, batch: list[ScheduledRequest]) -> list[StepOutput]:
        return self.runner.run(broadcast_object(batch, self._orders))

    def follow(self) -> None:
        while (batch := broadcast_object(None, self._orders)) is not None:
            self.runner.run(batch)

    def close(self) -> None:
        with suppress(RuntimeError):  # they may be gone already
            broadcast_object(None, self._orders)


class MultiprocExecutor:
    """Runs each step on tensor-parallel workers that it starts. Its own `model` has no weights."""

    def __init__(
        self,
        source: RetroModel | StoredModel,
        config: EngineConfig,
        precision: str | None,
        count: int,
        device: torch.device,
    ) -> None:
        self.model = meta_model(source.config, Groups())
        self.model.tokenizer = source.tokenizer
        with scratch_folder() as folder:
            if isinstance(source, RetroModel):
                name, dtype = str(folder / "model"), source.embedding.weight.dtype
                source.save_pretrained(name)
            else:
                name = source.name
                dtype = dtype_for(precision, device, source.config.original_dtype)
            self.model.to(dtype)  # so that it names the workers' precision
            self.workers = launch.Workers(count)
            self.workers.call(_load_in_worker, name, dtype, device.type, config)

    def execute_model(self, batch: list[ScheduledRequest]) -> list[StepOutput]:
        return self.workers.call(_run_in_worker, batch)

    def close(self) -> None:
        self.workers.close()


def _load_in_worker(name: str, dtype: torch.dtype, device_type: str, config: EngineConfig) -> None:
    global _worker_runner
    device = launch.join_ranks(torch.device(device_type))
    model = RetroModel.from_pretrained(name, Groups(tensor=Group.world()), dtype=dtype)
    _worker_runner = ModelRunner(model.to(device), config)


def _run_in_worker(batch: list[ScheduledRequest]) -> list[StepOutput]:
    assert _worker_runner is not None
    return _worker_runner.run(batch)


def make_executor(
    source: RetroModel | StoredModel, config: EngineConfig, precision: str | None, ranks: int
) -> Executor:
    device = source.device if isinstance(source, RetroModel) else best_device()
    if isinstance(source, RetroModel) and (split := source.groups.tensor.size) > 1:
        require(ranks in (1, split), f"the model is split over {split} ranks; ask for that many")
        model = source
    elif ranks == 1:
        model = source if isinstance(source, RetroModel) else load_for_inference(source, precision)
    elif launch.world_size() == 1:
        gpus = torch.cuda.device_count()
        require(
            device.type != "cuda" or ranks <= gpus,
            f"the tensor-parallel size is {ranks}; it must be at most the {gpus} GPUs",
        )
        return MultiprocExecutor(source, config, precision, ranks, device)
    else:
        world = launch.world_size()
        require(
            world % ranks == 0,
            f"the tensor-parallel size is {ranks}; it must be a divisor of the {world} ranks",
        )
        device = launch.join_ranks(device)
        groups = tensor_subgroups(ranks, device)
        if isinstance(source, RetroModel):
            model = resharded(source, groups).to(device, source.embedding.weight.dtype).eval()
            model.tokenizer = source.tokenizer
        else:
            model = load_for_inference(source, precision, groups, device)
    runner = ModelRunner(model, config)
    return SPMDExecutor(runner) if model.groups.tensor.size > 1 else UniProcExecutor(runner)
