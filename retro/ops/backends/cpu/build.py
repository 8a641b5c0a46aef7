"""Compiling the C++ kernels, once for each version of the source and kind of processor."""

import ctypes
import logging
import os
import platform
import shlex
import subprocess
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch

from retro.errors import one_line
from retro.storage import cache_folder, file_digest, fingerprint

_SOURCE = Path(__file__).with_name("source")
_FLAGS = (
    "-std=c++17 -O2 -march=native -fopenmp -ffp-contract=off -fno-math-errno -fno-strict-aliasing "
    "-fvisibility=hidden -fPIC -shared"
)

logger = logging.getLogger(__name__)


@cache
def library() -> ctypes.CDLL | None:
    """Load the kernels, and build them if need be. On failure, warn once and return None."""
    try:
        return _load()
    except subprocess.CalledProcessError as error:
        lines = error.stderr.splitlines()
        reason = one_line(next((line for line in lines if "error" in line), error))
    except (OSError, ValueError) as error:
        reason = one_line(error)
    logger.warning(
        "The fused CPU kernels could not be built (%s), so slower forms are used. Install g++, or "
        "set CXX; RETRO_KERNELS=reference silences this.",
        reason,
    )
    return None


def _load() -> ctypes.CDLL:
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    features = sorted(name for name, has in torch.cpu.get_capabilities().items() if has is True)
    processor = platform.machine(), platform.libc_ver(), features
    sources = [file_digest(path) for path in sorted(_SOURCE.iterdir())]
    stem = f"kernels-{fingerprint(compiler, _FLAGS, processor, *sources)}"
    folder = cache_folder()

    def name_for(path: Path) -> str:
        """Put the digest in the name: loading a truncated library would kill the process."""
        return f"{stem}-{file_digest(path).hex()[:16]}.so"

    for kept in folder.glob(f"{stem}-*.so"):
        with suppress(OSError):
            if kept.name == name_for(kept):
                return ctypes.CDLL(str(kept))
    # Ranks may build at the same time. Each renames a complete file into place.
    with _build_folder(folder) as build_folder:
        built = Path(build_folder, "kernels.so")
        command = [*compiler, *_FLAGS.split(), str(_SOURCE / "kernels.cpp"), "-o", str(built)]
        subprocess.run(command, check=True, capture_output=True, text=True, errors="replace")
        loaded = ctypes.CDLL(str(built))
        if built.parent.parent == folder:
            built.replace(folder / name_for(built))
        return loaded


def _build_folder(folder: Path) -> tempfile.TemporaryDirectory[str]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        return tempfile.TemporaryDirectory(dir=folder, ignore_cleanup_errors=True)
    except OSError:  # a container's home is often read-only
        return tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
