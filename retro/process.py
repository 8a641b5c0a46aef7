"""Settings of the whole process. The library changes each only while it works."""

import ctypes
import gc
import logging
import os
import platform
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

_SWITCH_SECONDS = 2e-4
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_KEEP = {_M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: 2**31 - 1}
# Where glibc's own tuning ends up once large blocks have been freed. It cannot be restarted.
_RELEASE = {_M_MMAP_MAX: 65536, _M_MMAP_THRESHOLD: 32 << 20, _M_TRIM_THRESHOLD: 64 << 20}


@contextmanager
def importing() -> Iterator[None]:
    """Pause the garbage collector while libraries load, which saves a third of the start-up."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():
            gc.freeze()  # and unfreezing makes them old, so that no collection walks them soon
            gc.unfreeze()
        if was_enabled:
            gc.enable()


def keep_freed_memory() -> None:
    """Stop glibc from returning large tensors to the system, only to fault them in again."""
    _tune_allocator(_KEEP)


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """Keep freed memory within the block, and return it to the system afterwards."""
    keep_freed_memory()
    try:
        yield
    finally:
        if _tune_allocator(_RELEASE):
            ctypes.CDLL(None).malloc_trim(0)


def _tune_allocator(settings: dict[int, int]) -> bool:
    """Apply `settings`, unless the user has tuned glibc. Return whether they were applied."""
    is_tuned = any(name.startswith(("MALLOC_MMAP_", "MALLOC_TRIM_")) for name in os.environ)
    if is_tuned or platform.libc_ver()[0] != "glibc":
        return False
    for name, value in settings.items():
        ctypes.CDLL(None).mallopt(name, value)
    return True


@contextmanager
def switching_threads_often() -> Iterator[None]:
    """Make a busy thread hand over the GIL sooner, as a step has to win it hundreds of times."""
    earlier = sys.getswitchinterval()
    sys.setswitchinterval(min(earlier, _SWITCH_SECONDS))
    try:
        yield
    finally:
        sys.setswitchinterval(earlier)


@contextmanager
def logging_from(level: int, *names: str) -> Iterator[None]:
    """Drop what the loggers `names` say below `level`."""
    earlier = {logger: logger.level for logger in map(logging.getLogger, names)}
    for logger in earlier:
        logger.setLevel(level)
    try:
        yield
    finally:
        for logger, own_level in earlier.items():
            logger.setLevel(own_level)


@contextmanager
def quiet_lightning() -> Iterator[None]:
    """Drop Lightning's banners and tips. It must be imported first, as that sets its own levels."""
    with (
        logging_from(logging.WARNING, "pytorch_lightning", "lightning_fabric"),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", ".*is smaller than the logging interval")
        warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)
        yield
