"""Tensor-parallel worker processes that an engine starts, feeds and stops."""

import os
import subprocess
import sys
import tempfile
import weakref
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import Any, NoReturn

import torch

from retro.checkpoint.stored_model import StoredModel
from retro.config.serving import Capacity
from retro.errors import RetroError, require
from retro.inference.step import Outcome, Piece
from retro.inference.worker import Setup
from retro.model.loading import outline
from retro.model.retro import RetroModel
from retro.ops.hardware import dtype_for
from retro.parallel.groups import Groups

_LAST_WORDS_SECONDS = 1.0


class Workers:
    """This process takes no part in their collectives, so it sees at once when one of them dies."""

    def __init__(
        self,
        source: RetroModel | StoredModel,
        capacity: Capacity,
        precision: str | None,
        count: int,
        device: torch.device,
    ) -> None:
        self.model = outline(source.config, Groups())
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

    def run(self, pieces: list[Piece]) -> list[Outcome]:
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
