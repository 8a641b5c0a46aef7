"""Starting ranks, and joining them into one process group.

Ranks always find each other through torchrun's environment variables. `Workers` starts ranks on
this node with the same variables, so the code in a rank is the same whoever started it.

PyTorch is imported only where it is needed, as preparing a database on one rank does without it.
"""

import atexit
import logging
import os
import pickle
import select
import signal
import socket
import subprocess
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, Self, TypeVar

import cloudpickle

from retro.errors import RetroError, one_line, require
from retro.process import importing

if TYPE_CHECKING:
    import torch

T = TypeVar("T")

# A container may set LOCAL_RANK for torchrun itself, but only torchrun sets the other two.
_RANK_VARIABLES = ("TORCHELASTIC_RUN_ID", "TORCHELASTIC_ERROR_FILE", "LOCAL_RANK")
_LOOPBACK = "127.0.0.1"
_POLL_SECONDS = 1.0
_EXIT_SECONDS = 60.0  # for a finished worker's loggers to upload what they hold


def is_torchrun_rank() -> bool:
    """Return whether this process is a rank, and not just a child that has its variables."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return False
    own = {os.fsencode(f"{x}={os.environ[x]}") for x in _RANK_VARIABLES if x in os.environ}
    with suppress(OSError):
        return not own <= set(Path(f"/proc/{os.getppid()}/environ").read_bytes().split(b"\0"))
    return True


def world_size() -> int:
    """Return the number of ranks that this process is one of, whether or not they have joined."""
    dist = sys.modules.get("torch.distributed")
    if dist and dist.is_initialized():
        return dist.get_world_size()
    return int(os.environ["WORLD_SIZE"]) if is_torchrun_rank() else 1


def is_first_rank() -> bool:
    """Return whether this process is alone or rank 0, and so the one that reports."""
    dist = sys.modules.get("torch.distributed")
    if dist and dist.is_initialized():
        return dist.get_rank() == 0
    return not is_torchrun_rank() or os.environ["RANK"] == "0"


def join_ranks(device: "torch.device") -> "torch.device":
    """Make the default process group, unless it exists, and return this rank's own `device`."""
    import torch
    import torch.distributed as dist

    if device.type == "cuda":
        local_rank = int(os.environ.get("LOCAL_RANK", device.index or 0))
        device = torch.device("cuda", local_rank % torch.cuda.device_count())
        torch.cuda.set_device(device)
    if not dist.is_initialized():
        dist.init_process_group(dist.get_default_backend_for_device(device))
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    return device


def stop_for(signal_number: int) -> BaseException:
    """Return the exception that ends a program as the signal would have."""
    if signal_number == signal.SIGINT:
        return KeyboardInterrupt()
    return SystemExit(128 + signal_number)


class WorkerLostError(RetroError):
    """A worker process has ended without a reply."""


class Workers:
    """`count` ranks on this node, which run the functions that `call` sends them.

    This process takes no part in their collectives, so it sees at once when one of them dies. They
    end when it does. What they log is logged here.
    """

    def __init__(self, count: int) -> None:
        import torch
        import torch.distributed as dist

        # As torchrun does, host the store where ranks meet, but only for this machine.
        listener = socket.create_server((_LOOPBACK, 0))
        port = listener.getsockname()[1]
        self._store: object = dist.TCPStore(  # type: ignore[attr-defined]
            _LOOPBACK, port, None, True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        self.processes: list[subprocess.Popen[bytes]] = []
        self._pipes: list[Connection] = []
        self._kill = weakref.finalize(self, _kill, self.processes, self._pipes)
        environment = {
            "GLOO_SOCKET_IFNAME": "lo",
            **os.environ,
            **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(count)),
            "GROUP_RANK": "0",
            "GROUP_WORLD_SIZE": "1",
            "MASTER_ADDR": _LOOPBACK,
            "MASTER_PORT": str(port),
            "TORCHELASTIC_RUN_ID": f"retro-{port}",
            "TORCHELASTIC_USE_AGENT_STORE": "True",
            "TORCHELASTIC_RESTART_COUNT": "0",
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
            "OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // count)),
        }
        try:
            for rank in range(count):
                self._start(environment | {"RANK": str(rank), "LOCAL_RANK": str(rank)})
        except BaseException:
            self.close()
            raise

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """Run `function` on every worker, and return the first rank's result.

        If it raises on any of them, all are stopped, and the error is raised here.
        """
        require(self._kill.alive, "the workers have been stopped; start again")
        try:
            message = _pickled_call(function, arguments)
            for pipe in self._pipes:
                with suppress(OSError):  # waiting for its reply will tell why
                    pipe.send_bytes(message)
            return self._first_result()
        except BaseException:  # they are somewhere in a call, which cannot be taken back
            self.close()
            raise

    @contextmanager
    def passing_signals(self) -> Iterator[None]:
        """Pass SIGTERM and Ctrl-C on, so that the workers can save. A second Ctrl-C is raised."""
        received: list[int] = []

        def pass_on(number: int, _: object) -> None:
            if number == signal.SIGINT and number in received:
                raise KeyboardInterrupt
            received.append(number)
            for process in self.processes:
                process.send_signal(number)

        earlier = {}
        if threading.current_thread() is threading.main_thread():
            earlier = {x: signal.signal(x, pass_on) for x in (signal.SIGINT, signal.SIGTERM)}
        try:
            yield
        except WorkerLostError:
            if received:  # before they had anything to save
                raise stop_for(received[0]) from None
            raise
        finally:
            for number, handler in earlier.items():
                signal.signal(number, handler or signal.SIG_DFL)  # None if C code had set it

    def close(self) -> None:
        """Kill the workers."""
        self._kill()
        self._store = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        """Let idle workers exit in good order, and kill what is left."""
        try:
            with suppress(OSError, subprocess.TimeoutExpired):
                for pipe in self._pipes:
                    pipe.send(None)
                for process in self.processes:
                    process.wait(_EXIT_SECONDS)
        finally:
            self.close()

    def _start(self, environment: dict[str, str]) -> None:
        ours, theirs = Pipe()
        level = logging.getLogger("retro").getEffectiveLevel()
        # Not multiprocessing, whose workers would run the caller's script again.
        code = f"from {__name__} import _work; _work({theirs.fileno()}, {level})"
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-c", code],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=2,  # the caller's own output may be piped on
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for this process to act on
            )
        self.processes.append(process)
        self._pipes.append(ours)

    def _first_result(self) -> Any:
        """Wait until every worker has replied, and log what they say meanwhile."""
        results: dict[Connection, Any] = {}
        speakers: dict[object, Connection] = {}  # so that what all of them say is logged once
        while waiting := [pipe for pipe in self._pipes if pipe not in results]:
            # A dead worker's pipe stays open for as long as its data loaders live.
            if not wait(waiting, _POLL_SECONDS) and any(x.poll() for x in self.processes):
                self._fail(None)
            for pipe in filter(Connection.poll, waiting):
                try:
                    message = pipe.recv_bytes()
                except (EOFError, OSError):
                    self._fail(None)
                kind, content = pickle.loads(message)
                if kind == "log":
                    if speakers.setdefault(content, pipe) is pipe:
                        name, level, text = content
                        logging.getLogger(name).log(level, "%s", text)
                elif kind == "error":
                    self._fail(content)
                else:
                    results[pipe] = content
        return results[self._pipes[0]]

    def _fail(self, reported: BaseException | None) -> NoReturn:
        """Raise the cause of a failure. If a worker was killed, others only report its loss."""
        for rank, process in enumerate(self.processes):
            with suppress(subprocess.TimeoutExpired):
                if status := process.wait(_POLL_SECONDS / len(self.processes)):
                    how = f"by signal {-status}" if status < 0 else f"with status {status}"
                    raise WorkerLostError(
                        f"worker {rank} ended {how}; check the free memory, and start again"
                    )
        raise reported or WorkerLostError("a worker has ended; start again")


def _pickled_call(function: Callable[..., Any], arguments: tuple[Any, ...]) -> bytes:
    try:
        return cloudpickle.dumps((function, arguments))  # which takes a notebook's own classes
    except (TypeError, AttributeError, pickle.PicklingError) as error:
        raise RetroError(
            f"an argument cannot be sent to the workers ({one_line(error)}); make it picklable, or "
            "use one device"
        ) from error


def _kill(processes: list[subprocess.Popen[bytes]], pipes: list[Connection]) -> None:
    for process in processes:
        process.kill()
    for process, pipe in zip(processes, pipes, strict=True):
        process.wait()
        pipe.close()


class _Parent(logging.Handler):
    """A worker's end of its pipe, which carries log records as well as replies."""

    def __init__(self, pipe: Connection) -> None:
        super().__init__()
        self._pipe, self._pid = pipe, os.getpid()

    def send(self, kind: str, content: object) -> None:
        message = cloudpickle.dumps((kind, content))
        assert self.lock
        with self.lock, suppress(OSError):  # the parent has ended, and so will this process
            self._pipe.send_bytes(message)

    def emit(self, record: logging.LogRecord) -> None:
        if os.getpid() == self._pid:  # a forked data loader would garble the messages
            self.send("log", (record.name, record.levelno, self.format(record)))

    def report(self, error: BaseException) -> None:
        trace = "".join(traceback.format_exception(error))
        if isinstance(error, BrokenPipeError):  # which the caller would take for its own output's
            error = RuntimeError(f"Broken pipe ({error})")
        try:
            error = pickle.loads(cloudpickle.dumps(error))
        except Exception:  # its constructor takes other arguments than it keeps
            error = (RetroError if isinstance(error, RetroError) else RuntimeError)(str(error))
        if not isinstance(error, RetroError):
            error.add_note(f"In worker {os.environ['RANK']}:\n{trace}")
        self.send("error", error)


def _work(descriptor: int, log_level: int) -> None:
    """Be a worker: run each call that comes through the pipe, until told to stop."""
    pipe = Connection(descriptor)
    parent = _Parent(pipe)
    threading.Thread(target=_exit_when_closed, args=(pipe,), daemon=True).start()
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    logging.getLogger().addHandler(parent)
    logging.getLogger("retro").setLevel(log_level)
    logging.captureWarnings(True)
    with importing():
        import torch  # noqa: F401
    while True:
        try:
            if not (call := pipe.recv()):
                return
            result = call[0](*call[1])
            parent.send("result", result if os.environ["RANK"] == "0" else None)
        except BaseException as error:
            # It stays alive, or the others would report a lost rank in place of the cause.
            parent.report(error)


def _exit_when_closed(pipe: Connection) -> None:
    """End this process when its parent has, even from within a collective."""
    closing = select.poll()
    closing.register(pipe, select.POLLHUP)
    closing.poll()
    os._exit(0)
