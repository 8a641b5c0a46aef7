"""`retro doctor`."""

import dataclasses
from argparse import Namespace

import torch

from retro.cli.output import show
from retro.errors import require
from retro.evaluation.tables import as_text
from retro.ops.backends.checks import check_operations
from retro.ops.hardware import best_device, best_precision, dtype_for


def run(arguments: Namespace) -> None:
    device = best_device()
    precision = arguments.precision or best_precision(device)
    checks = list(check_operations(device, dtype_for(precision, device)))
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
    else:
        processor = torch.cpu.get_capabilities().get("cpu_name") or "unnamed"
        name = f"{processor}, {torch.get_num_threads()} threads"
    machine = {"device": device.type, "name": name, "precision": precision}
    rows = [["Operation", "In", "Kernel", "Difference from reference", "Check"]] + [
        [x.operation, x.use, x.kernel, f"{x.difference:.1e}", "passed" if x.passed else "FAILED"]
        for x in checks
    ]
    show(
        arguments.json,
        machine | {"operations": [dataclasses.asdict(check) for check in checks]},
        f"Device: {device.type} ({name})\nPrecision: {precision}\n\n{as_text(rows)}",
    )
    failed = ", ".join(dict.fromkeys(check.operation for check in checks if not check.passed))
    require(
        not failed, f"wrong results from {failed}; set RETRO_KERNELS=reference, and report this"
    )
