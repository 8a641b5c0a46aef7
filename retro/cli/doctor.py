"""`retro doctor`."""

import dataclasses
from argparse import Namespace

import torch

from retro.cli.output import show
from retro.errors import require
from retro.evaluation.tables import as_text
from retro.ops.backends import backend_on, choose
from retro.ops.backends.checks import CHECKED, Check, check_operation
from retro.ops.backends.cuda.selftest import run_selftest
from retro.ops.hardware import best_device, best_precision, dtype_for


def run(arguments: Namespace) -> None:
    device = best_device()
    precision = arguments.precision or best_precision(device)
    dtype, falls_back = dtype_for(precision, device), choose(device.type) == "cuda"
    if falls_back:  # later runs go by these results
        checks = run_selftest(device, dtype)
    else:
        torch.set_float32_matmul_precision("highest")
        checks = [check_operation(backend_on(device.type), *x, device, dtype) for x in CHECKED]
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
    else:
        processor = torch.cpu.get_capabilities().get("cpu_name") or "unnamed"
        name = f"{processor}, {torch.get_num_threads()} threads"
    machine = {"device": device.type, "name": name, "precision": precision}
    rows = [["Operation", "In", "Kernel", "Difference from reference", "Check"]]
    rows += [_row(check, falls_back) for check in checks]
    errors = dict.fromkeys(f"{x.kernel} cannot run: {x.error}" for x in checks if x.error)
    show(
        arguments.json,
        machine | {"operations": [dataclasses.asdict(check) for check in checks]},
        "\n\n".join(
            [f"Device: {device.type} ({name})\nPrecision: {precision}", as_text(rows), *errors]
        ),
    )
    wrong = ", ".join(dict.fromkeys(x.operation for x in checks if not (x.passed or x.error)))
    remedy = "slower forms are used instead" if falls_back else "set RETRO_KERNELS=reference"
    require(not wrong, f"wrong results from {wrong}; {remedy}. Please report this")


def _row(check: Check, falls_back: bool) -> list[str]:
    outcome = "passed" if check.passed else "FAILED, not used" if falls_back else "FAILED"
    difference = "" if check.difference is None else f"{check.difference:.1e}"
    return [check.operation, check.use, check.kernel, difference, outcome]
