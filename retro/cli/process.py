"""Settings for the whole process, which a command may choose but a library must not."""

import ctypes
import gc
import logging
import os
import platform
import signal
import subprocess
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from retro.launcher import is_torchrun_rank

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_PR_SET_PDEATHSIG = 1
_HAS_LAUNCHER = "RETRO_HAS_LAUNCHER"


@contextmanager
def importing() -> Iterator[None]:
    """Keep the garbage collector off what libraries load, which saves a third of the start-up."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def keep_freed_memory() -> None:
    """Stop glibc from returning large tensors to the system, only to fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


@contextmanager
def launching() -> Iterator[None]:
    """Tell the commands that start within to `end_with_launcher`."""
    os.environ[_HAS_LAUNCHER] = "1"
    try:
        yield
    finally:
        del os.environ[_HAS_LAUNCHER]


def run_passing_signals(command: list[str]) -> int:
    """Run a command that saves when it is asked to stop, and return its status once it has."""
    received: list[int] = []

    def pass_on(number: int, _: object) -> None:
        if number == signal.SIGINT and number in received:
            os._exit(128 + number)  # and the command ends with its launcher
        received.append(number)
        child.terminate()  # a terminal has sent it SIGINT too, and a second would stop it at once

    with subprocess.Popen(command, stdout=2) as child:
        earlier = {x: signal.signal(x, pass_on) for x in (signal.SIGINT, signal.SIGTERM)}
        try:
            status = child.wait()
        finally:
            for number, handler in earlier.items():
                signal.signal(number, handler)
    return 128 + received[0] if received else status


def end_with_launcher() -> None:
    """A rank that outlived a killed launcher would hold on to its device, or to the run's lock."""
    if _HAS_LAUNCHER in os.environ or is_torchrun_rank():
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def forget_lone_rank() -> None:
    """Drop the rank that NVIDIA's containers give the only task of a SLURM job.

    Lightning would take it to mean that the other ranks have been started, and wait for them.
    """
    is_alone = all(os.environ.get(name, "1") == "1" for name in ("WORLD_SIZE", "SLURM_NTASKS"))
    if is_alone and "TORCHELASTIC_RUN_ID" not in os.environ:
        for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
            os.environ.pop(name, None)


def quieten_lightning() -> None:
    """Drop Lightning's banners and tips. It must be imported first, as that sets its own levels."""
    for name in ("pytorch_lightning", "lightning_fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", ".*is smaller than the logging interval")
    warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)
