"""Where a step runs: in this process, on torchrun's ranks, or in worker processes."""

import os
import subprocess
import sys
import tempfile
import weakref
from contextlib import suppress
from datetime import timedelta
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import nn

from retro.checkpoint.stored_model import StoredModel
from retro.config.serving import EngineConfig
from retro.errors import RetroError, require
from retro.inference.core import EngineCore
from retro.inference.runner import ModelRunner
from retro.inference.step_batch import Executor, ScheduledRequest, StepOutput
from retro.inference.worker import Setup
from retro.model.loading import load_for_inference, meta_model, resharded
from retro.model.retro import RetroModel
from retro.model.sources import ModelSource, open_model
from retro.ops.hardware import best_device, dtype_for
from retro.parallel.collectives import broadcast_object
from retro.parallel.groups import Group, Groups
from retro.parallel.joining import has_peers, join_peers
from retro.retrieval.database import Database
from retro.storage import StrPath

_IDLE_LIMIT = timedelta(days=3650)  # a server may wait any time for its next request

_LAST_WORDS_SECONDS = 1.0


class SPMDExecutor:
    """Every rank plans the same steps, and all keep the first one's tokens."""

    def __init__(self, runner: ModelRunner) -> None:
        self.runner, self.model = runner, runner.model

    def run(self, pieces: list[ScheduledRequest]) -> list[StepOutput]:
        return broadcast_object(self.runner.run(pieces), self.model.groups.tensor)

    def close(self) -> None:
        """The ranks are their launcher's to end."""


class DriverExecutor:
    """Only the first of all ranks plans steps, as only it has the requests. The others `follow`."""

    def __init__(self, runner: ModelRunner) -> None:
        self.runner, self.model = runner, runner.model
        self._orders = Group.of(dist.new_group(backend="gloo", timeout=_IDLE_LIMIT))

    def run(self, pieces: list[ScheduledRequest]) -> list[StepOutput]:
        return self.runner.run(broadcast_object(pieces, self._orders))

    def follow(self) -> None:
        while (pieces := broadcast_object(None, self._orders)) is not None:
            self.runner.run(pieces)

    def close(self) -> None:
        with suppress(RuntimeError):  # they may be gone already
            broadcast_object(None, self._orders)


class MultiprocExecutor:
    """This process takes no part in their collectives, so it sees at once when one of them dies."""

    def __init__(
        self,
        source: RetroModel | StoredModel,
        capacity: EngineConfig,
        precision: str | None,
        count: int,
        device: torch.device,
    ) -> None:
        self.model = meta_model(source.config, Groups())
        self.model.tokenizer = source.tokenizer
        self._processes: list[subprocess.Popen[bytes]] = []
        self._pipes: list[Connection] = []
        folder = tempfile.TemporaryDirectory(prefix="retro-workers-")
        self._stop = weakref.finalize(self, _stop, self._processes, self._pipes, folder)
        try:
            if isinstance(source, RetroModel):
                name, dtype = os.path.join(folder.name, "model"), source.embedding.weight.dtype
                source.save_pretrained(name)
            else:
                name = source.name
                dtype = dtype_for(precision, device, source.config.original_dtype)
            self.model.to(dtype)  # so that it names the workers' precision
            meeting = Path(folder.name, "meeting").as_uri()
            for rank in range(count):
                self._start(Setup(name, dtype, device.type, capacity, meeting, rank, count))
            self._replies()
        except BaseException:
            self.close()
            raise

    def run(self, pieces: list[ScheduledRequest]) -> list[StepOutput]:
        require(self._stop.alive, "the engine's workers have been stopped; make a new engine")
        try:
            for pipe in self._pipes:
                with suppress(OSError):  # its reply will tell
                    pipe.send(pieces)
            return self._replies()
        except BaseException:  # they are somewhere in a step, which cannot be taken back
            self.close()
            raise

    def close(self) -> None:
        self._stop()

    def _start(self, setup: Setup) -> None:
        ours, theirs = Pipe()
        # Not multiprocessing, whose workers would run the caller's script again.
        command = [sys.executable, "-P", "-m", "retro.inference.worker", str(theirs.fileno())]
        environment = {
            "GLOO_SOCKET_IFNAME": "lo",
            **os.environ,
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
            "OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // setup.ranks)),
        }
        with theirs:
            process = subprocess.Popen(
                command,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for this process to act on
            )
        self._processes.append(process)
        self._pipes.append(ours)
        ours.send(setup)

    def _replies(self) -> Any:
        """The first rank's, once all have replied."""
        replies: dict[Connection, Any] = {}
        while waited := [pipe for pipe in self._pipes if pipe not in replies]:
            wait(waited)
            for pipe in filter(Connection.poll, waited):
                try:
                    replies[pipe] = pipe.recv()
                except (EOFError, OSError):
                    self._fail(None)
                if isinstance(replies[pipe], RetroError):
                    self._fail(replies[pipe])
        return replies[self._pipes[0]]

    def _fail(self, reported: RetroError | None) -> NoReturn:
        """A worker that was killed is the cause of what the others report."""
        for rank, process in enumerate(self._processes):
            with suppress(subprocess.TimeoutExpired):
                if status := process.wait(_LAST_WORDS_SECONDS / len(self._processes)):
                    how = f"by signal {-status}" if status < 0 else f"with status {status}"
                    raise RetroError(
                        f"tensor-parallel worker {rank} ended {how}; check the free memory, and "
                        "start again"
                    )
        raise reported or RetroError("a tensor-parallel worker has ended; start again")


def _stop(
    processes: list[subprocess.Popen[bytes]],
    pipes: list[Connection],
    folder: tempfile.TemporaryDirectory[str],
) -> None:
    for process in processes:
        process.kill()  # they hold nothing that needs saving
    for process, pipe in zip(processes, pipes, strict=True):
        process.wait()
        pipe.close()
    folder.cleanup()


def open_core(
    model: ModelSource,
    db: Database | StrPath | None,
    capacity: EngineConfig,
    precision: str | None = None,
    tensor_parallel: int = 1,
) -> EngineCore:
    db = db if db is None or isinstance(db, Database) else Database.open(db)
    source = _opened(model, precision)
    if db and isinstance(source, StoredModel):  # before the weights are read
        db.check_model(source.config, source.tokenizer, source.name)
    heads = source.config.num_heads
    require(
        isinstance(tensor_parallel, int) and 1 <= tensor_parallel <= heads,
        f"the tensor-parallel size is {tensor_parallel!r}; it must be from 1 to the model's "
        f"{heads} heads",
    )
    return EngineCore(_executor(source, capacity, precision, tensor_parallel), db, capacity)


def _opened(model: ModelSource, precision: str | None) -> RetroModel | StoredModel:
    if not isinstance(model, nn.Module):
        return open_model(model)
    require(precision is None, "a model object keeps its precision; cast it yourself")
    if isinstance(model, RetroModel):
        return model
    return RetroModel.from_pretrained(model).to(next(model.parameters()).device)


def _executor(
    source: RetroModel | StoredModel, capacity: EngineConfig, precision: str | None, ranks: int
) -> Executor:
    device = source.device if isinstance(source, RetroModel) else best_device()
    if isinstance(source, RetroModel) and (split := source.groups.tensor.size) > 1:
        require(ranks in (1, split), f"the model is split over {split} ranks; ask for that many")
        model = source
    elif ranks == 1:
        model = source if isinstance(source, RetroModel) else load_for_inference(source, precision)
    elif not has_peers():
        gpus = torch.cuda.device_count()
        require(
            device.type != "cuda" or ranks <= gpus,
            f"the tensor-parallel size is {ranks}; it must be at most the {gpus} GPUs",
        )
        return MultiprocExecutor(source, capacity, precision, ranks, device)
    else:
        groups, device = join_peers(ranks, device)
        if isinstance(source, RetroModel):
            model = resharded(source, groups).to(device, source.embedding.weight.dtype).eval()
            model.tokenizer = source.tokenizer
        else:
            model = load_for_inference(source, precision, groups, device)
    runner = ModelRunner(model, capacity)
    return SPMDExecutor(runner) if model.groups.tensor.size > 1 else runner
