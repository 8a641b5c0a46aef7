"""Settings for the whole process, which a command may choose but a library must not."""

import ctypes
import gc
import logging
import os
import platform
import signal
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


def end_with_launcher() -> None:
    """A rank that outlived a killed launcher would hold on to its device, or to the run's lock."""
    if (_HAS_LAUNCHER in os.environ or is_torchrun_rank()) and platform.system() == "Linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def quieten_lightning() -> None:
    """Drop Lightning's banners and tips. It must be imported first, as that sets its own levels."""
    for name in ("pytorch_lightning", "lightning_fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", ".*is smaller than the logging interval")
    warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)
