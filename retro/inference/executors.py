"""Where a step runs: in this process, on ranks that a launcher started, or in worker processes."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from retro.checkpoint.stored_model import StoredModel
from retro.config.serving import EngineConfig
from retro.errors import RetroError, one_line, require
from retro.inference.runner import ModelRunner
from retro.inference.scheduled import ScheduledStep, StepOutput
from retro.inference.sizes import EngineSizes
from retro.model.loading import load_for_inference, meta_model, reshard
from retro.model.retro import RetroModel
from retro.ops.hardware import best_device, dtype_for
from retro.parallel import launch
from retro.parallel.collectives import broadcast_object
from retro.parallel.groups import Group, Groups, tensor_subgroups
from retro.storage import scratch_folder

T = TypeVar("T")

_IDLE_TIMEOUT = timedelta(days=3650)  # a server may wait any time for its next request

_worker_runner: ModelRunner | None = None  # set only in a worker process


class Executor(ABC):
    """Runs steps on the `ModelRunner` of each tensor-parallel rank."""

    model: RetroModel  # on the meta device if workers hold the weights
    sizes: EngineSizes
    is_in_lockstep = False  # whether other ranks have engines that must schedule the same steps

    @abstractmethod
    def execute_model(self, step: ScheduledStep, meanwhile: Callable[[], None]) -> StepOutput:
        """Run one step, and call `meanwhile` once its decoding is under way."""

    def close(self) -> None:  # noqa: B027
        """Stop the processes that wait for this executor's steps, if there are any."""


def make_executor(
    model: RetroModel | StoredModel,
    config: EngineConfig,
    precision: str | None,
    tensor_parallel: int,
) -> Executor:
    """Load `model` onto `tensor_parallel` ranks, and start them unless a launcher has."""
    num_heads = model.config.num_heads
    require(
        isinstance(tensor_parallel, int) and 1 <= tensor_parallel <= num_heads,
        f"`tensor_parallel` is {tensor_parallel!r}; it must be from 1 to the model's "
        f"{num_heads} heads",
    )
    if isinstance(model, RetroModel) and model.groups.tensor.size > 1:
        num_ranks = model.groups.tensor.size
        require(
            tensor_parallel in (1, num_ranks),
            f"the model is split over {num_ranks} ranks; give `tensor_parallel={num_ranks}`",
        )
        return SPMDExecutor(ModelRunner(model, config))
    if tensor_parallel == 1:
        if isinstance(model, StoredModel):
            model = load_for_inference(model, precision)
        return UniProcExecutor(ModelRunner(model, config))
    device = model.device if isinstance(model, RetroModel) else best_device()
    if launch.world_size() == 1:
        return MultiprocExecutor(model, config, precision, tensor_parallel, device)
    return SPMDExecutor(ModelRunner(_load_shard(model, precision, tensor_parallel, device), config))


def _load_shard(
    model: RetroModel | StoredModel,
    precision: str | None,
    tensor_parallel: int,
    device: torch.device,
) -> RetroModel:
    """Join the launcher's ranks in groups of `tensor_parallel`, and return this rank's shard."""
    world_size = launch.world_size()
    require(
        world_size % tensor_parallel == 0,
        f"`tensor_parallel` is {tensor_parallel}; it must be a divisor of the {world_size} ranks",
    )
    device = launch.join_ranks(device)
    groups = tensor_subgroups(tensor_parallel, device)
    if isinstance(model, StoredModel):
        return load_for_inference(model, precision, groups, device)
    shard = meta_model(model.config, groups).to(model.embedding.weight.dtype)
    return reshard(model, shard, device).eval()


class UniProcExecutor(Executor):
    """Runs the whole model in this process."""

    def __init__(self, runner: ModelRunner) -> None:
        self.runner = runner
        self.model, self.sizes = runner.model, runner.sizes

    def execute_model(self, step: ScheduledStep, meanwhile: Callable[[], None]) -> StepOutput:
        return self.runner.execute_model(step, meanwhile)


class SPMDExecutor(UniProcExecutor):
    """Runs one shard under a launcher. Every rank has an engine, and schedules the same steps."""

    is_in_lockstep = True

    def execute_model(self, step: ScheduledStep, meanwhile: Callable[[], None]) -> StepOutput:
        # All keep the first rank's tokens, as unseeded draws would differ.
        output = self.runner.execute_model(step, meanwhile)
        return broadcast_object(output, self.model.groups.tensor)


class DriverExecutor(UniProcExecutor):
    """Runs one shard under a launcher. Only rank 0 has requests, and the others `follow` it."""

    def __init__(self, runner: ModelRunner) -> None:
        super().__init__(runner)
        self._cpu_group = Group.of(dist.new_group(backend="gloo", timeout=_IDLE_TIMEOUT))

    def execute_model(self, step: ScheduledStep, meanwhile: Callable[[], None]) -> StepOutput:
        return self.runner.execute_model(broadcast_object(step, self._cpu_group), meanwhile)

    def follow(self) -> None:
        """Run the steps that rank 0 sends, until it closes its executor."""
        while (step := broadcast_object(None, self._cpu_group)) is not None:
            self.runner.execute_model(step)

    def close(self) -> None:
        with suppress(RuntimeError):  # the other ranks may be gone already
            broadcast_object(None, self._cpu_group)


class MultiprocExecutor(Executor):
    """Starts a worker process for each shard, and sends every step to all of them."""

    def __init__(
        self,
        model: RetroModel | StoredModel,
        config: EngineConfig,
        precision: str | None,
        tensor_parallel: int,
        device: torch.device,
    ) -> None:
        num_gpus = torch.cuda.device_count()
        require(
            device.type != "cuda" or tensor_parallel <= num_gpus,
            f"`tensor_parallel` is {tensor_parallel}; it must be at most the {num_gpus} GPUs",
        )
        self.model = meta_model(model.config, Groups())
        self.model.tokenizer = model.tokenizer
        with scratch_folder() as folder:
            if isinstance(model, RetroModel):
                name, dtype = str(folder / "model"), model.embedding.weight.dtype
                model.save_pretrained(name)
            else:
                name = model.pinned_name or model.name
                dtype = dtype_for(precision, device, model.config.original_dtype)
            self.model.to(dtype)  # so that it reports the workers' precision
            self.workers = launch.Workers(tensor_parallel)
            self.sizes = self._call_workers(_load_in_worker, name, dtype, device.type, config)

    def execute_model(self, step: ScheduledStep, meanwhile: Callable[[], None]) -> StepOutput:
        meanwhile()
        return self._call_workers(_execute_in_worker, step)

    def close(self) -> None:
        self.workers.close()

    def _call_workers(self, function: Callable[..., T], *arguments: Any) -> T:
        try:
            return self.workers.call(function, *arguments)
        except RetroError:
            raise
        except Exception as error:
            raise RetroError(
                f"a tensor-parallel worker failed ({one_line(error)}); start again"
            ) from error


def _load_in_worker(
    name: str, dtype: torch.dtype, device_type: str, config: EngineConfig
) -> EngineSizes:
    global _worker_runner
    device = launch.join_ranks(torch.device(device_type))
    model = RetroModel.from_pretrained(name, Groups(tensor=Group.world()), dtype=dtype, lora_rank=0)
    _worker_runner = ModelRunner(model.to(device), config)
    return _worker_runner.sizes


def _execute_in_worker(step: ScheduledStep) -> StepOutput:
    assert _worker_runner is not None
    return _worker_runner.execute_model(step)
