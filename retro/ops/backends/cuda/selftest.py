"""The self-test of the GPU's kernels, which runs on first use and is cached on disk.

It runs the checks of `retro doctor` in a subprocess. A bad kernel can abort its compiler or corrupt
the CUDA context, and that must not end the user's run.
"""

import dataclasses
import importlib
import json
import logging
import os
import re
import subprocess
import sys
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import torch

from retro.errors import one_line
from retro.ops.backends.checks import CHECKED, Check, check_operation
from retro.ops.backends.cuda.backend import CudaBackend
from retro.storage import PARSE_ERRORS, cache_folder, file_digest, fingerprint, write_json

log = logging.getLogger(__name__)

UNCHECKED = CudaBackend(may_use=lambda operation, device, dtype: True)
_TIMEOUT_SECONDS = 600  # in case a kernel hangs
# Status -9 is the host's OOM killer.
_OUT_OF_MEMORY = re.compile(r"out of memory|ALLOC_FAILED|status -9$")
# These prefixes tell our lines from whatever the libraries print.
_STARTED = "retro: started"
_RESULT = "retro: result "


@torch.compiler.assume_constant_result
def has_passed(operation: str, device: torch.device, dtype: torch.dtype) -> bool:
    """Return whether the kernel of `operation` is correct here. Run the self-test if need be."""
    return operation not in _failed(device, dtype)


@cache
def _failed(device: torch.device, dtype: torch.dtype) -> frozenset[str]:
    """Return the operations whose kernels may not be used, with one warning if there are any."""
    checks = _load_results(device, dtype)
    if checks is None:
        log.info("Checking the fast kernels on this GPU, which is needed only once")
        checks = run_selftest(device, dtype)
    failed = {x.operation: x.error for x in checks if not x.passed and x.kernel != "PyTorch"}
    if failed:
        log.warning(
            "The fast kernels for %s fail on this GPU (%s), so slower forms are used. retro doctor "
            "checks them again; RETRO_KERNELS=reference silences this.",
            ", ".join(failed),
            next(iter(failed.values())) or "wrong results",
        )
    return frozenset(failed)


def _load_results(device: torch.device, dtype: torch.dtype) -> list[Check] | None:
    """Return the cached results, or None if they are missing, damaged or incomplete."""
    try:
        checks = [Check(**x) for x in json.loads(_results_path(device, dtype).read_bytes())]
    except PARSE_ERRORS:
        return None
    if [(x.operation, x.use) for x in checks] != CHECKED:
        return None
    return checks


def _results_path(device: torch.device, dtype: torch.dtype) -> Path:
    """Return the cache file for this card, these versions of the libraries, and this source."""
    card = torch.cuda.get_device_name(device), torch.cuda.get_device_capability(device)
    triton = importlib.import_module("triton").__version__ if find_spec("triton") else None
    sources = sorted(Path(__file__).parents[2].rglob("*.py"))
    versions = torch.__version__, torch.version.cuda, triton
    key = fingerprint(card, versions, str(dtype), *map(file_digest, sources))
    return cache_folder() / f"gpu-{key}.json"


def run_selftest(device: torch.device, dtype: torch.dtype) -> list[Check]:
    """Check every kernel, and cache the results unless a check ran out of memory.

    If a check kills the subprocess, it counts as failed, and a new subprocess runs the rest.
    """
    checks: list[Check] = []
    while len(checks) < len(CHECKED):
        lines, error = _run_in_subprocess(device, dtype, len(checks))
        if _STARTED not in lines:
            return checks + [_failed_to_run(*x, dtype, error) for x in CHECKED[len(checks) :]]
        results = (line.removeprefix(_RESULT) for line in lines if line.startswith(_RESULT))
        checks += [Check(**json.loads(result)) for result in results]
        if len(checks) < len(CHECKED):  # the next check killed the process
            checks.append(_failed_to_run(*CHECKED[len(checks)], dtype, error))
    if not any(_OUT_OF_MEMORY.search(check.error or "") for check in checks):
        with suppress(OSError):  # a container's home is often read-only
            cache_folder().mkdir(parents=True, exist_ok=True)
            write_json(
                _results_path(device, dtype), [dataclasses.asdict(check) for check in checks]
            )
    return checks


def _failed_to_run(operation: str, use: str, dtype: torch.dtype, error: str) -> Check:
    return Check(operation, use, UNCHECKED.kernel_name(operation, dtype), None, False, error)


def _run_in_subprocess(
    device: torch.device, dtype: torch.dtype, first: int
) -> tuple[list[str], str]:
    """Run `report` in a new process. Return its output's lines, and the likely cause of a crash."""
    call = f"from {__name__} import report; report({str(device)!r}, {str(dtype)!r}, {first})"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    try:
        ended = subprocess.run(
            [sys.executable, "-P", "-c", call],
            capture_output=True,
            env=environment,
            timeout=_TIMEOUT_SECONDS,
            check=False,
        )
    except subprocess.TimeoutExpired as late:
        return (late.stdout or b"").decode(errors="replace").splitlines(), "it did not end"
    stderr = ended.stderr.decode(errors="replace").splitlines()
    error = next((x for x in reversed(stderr) if "error" in x.lower()), "")
    lines = ended.stdout.decode(errors="replace").splitlines()
    return lines, one_line(error or f"it ended with status {ended.returncode}")


def report(device_name: str, dtype_name: str, first: int) -> None:
    """Run the checks in `CHECKED[first:]`, and print each result as a line of JSON."""
    device, dtype = torch.device(device_name), getattr(torch, dtype_name.removeprefix("torch."))
    torch.get_device_module(device).set_device(device.index or 0)
    torch.set_float32_matmul_precision("highest")  # NVIDIA's containers turn TF32 on
    torch.zeros(1, device=device).item()
    print(_STARTED, flush=True)
    for operation, use in CHECKED[first:]:
        try:
            check = check_operation(UNCHECKED, operation, use, device, dtype)
        except Exception as error:
            torch.zeros(1, device=device).item()  # raises too, if the CUDA context is lost
            check = _failed_to_run(operation, use, dtype, one_line(error))
        print(_RESULT + json.dumps(dataclasses.asdict(check)), flush=True)
