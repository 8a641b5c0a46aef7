"""`retro doctor`: shows which kernels this machine uses, and checks them against the reference."""

import dataclasses
from argparse import Namespace

import torch

from retro.cli.output import show
from retro.errors import require
from retro.evaluation.tables import as_text
from retro.ops.backends import BACKENDS, backend_name
from retro.ops.backends.checks import CHECKED, Check, check_operation
from retro.ops.backends.cuda.selftest import run_selftest
from retro.ops.hardware import best_device, best_precision, dtype_for


def run(arguments: Namespace) -> None:
    device = best_device()
    precision = arguments.precision or best_precision(device)
    dtype = dtype_for(precision, device)
    backend = backend_name(device.type)
    falls_back = backend == "cuda"  # only this one stops using a kernel that fails
    if falls_back:
        checks = run_selftest(device, dtype)  # which replaces the cached results
    else:
        torch.set_float32_matmul_precision("highest")
        checks = [check_operation(BACKENDS[backend], *x, device, dtype) for x in CHECKED]

    name = _device_name(device)
    report = {
        "device": device.type,
        "name": name,
        "precision": precision,
        "operations": [dataclasses.asdict(check) for check in checks],
    }
    header = f"Device: {device.type} ({name})\nPrecision: {precision}\nBack end: {backend}"
    rows = [["Operation", "In", "Kernel", "Difference from reference", "Check"]]
    rows += [_row(check, falls_back) for check in checks]
    errors = dict.fromkeys(f"{x.kernel} cannot run: {x.error}" for x in checks if x.error)
    show(arguments.json, report, "\n\n".join([header, as_text(rows), *errors]))

    wrong = ", ".join(dict.fromkeys(x.operation for x in checks if not (x.passed or x.error)))
    remedy = "slower forms are used instead" if falls_back else "set RETRO_KERNELS=reference"
    require(
        not wrong,
        f"wrong results from {wrong}; {remedy}. Please report this to the back end's authors",
    )


def _device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    processor = torch.cpu.get_capabilities().get("cpu_name") or "unnamed"
    return f"{processor}, {torch.get_num_threads()} threads"


def _row(check: Check, falls_back: bool) -> list[str]:
    if check.passed:
        outcome = "passed"
    elif falls_back:
        outcome = "FAILED, not used"
    else:
        outcome = "FAILED"
    difference = "" if check.difference is None else f"{check.difference:.1e}"
    return [check.operation, check.use, check.kernel, difference, outcome]
