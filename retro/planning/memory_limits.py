"""Whether a run can fit in this machine's memory."""

import re
import resource
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

_OVERESTIMATE = 1.2  # the most by which a plan has been measured to be too high
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def shortage(figures: dict[str, Any], nodes: int, counts_activations: bool = True) -> str | None:
    """Return why the run with the plan `figures` cannot fit here, if that is certain."""
    memory = figures["memory"]
    needed = memory["total"] - (0 if counts_activations else memory["activations"])
    if figures["accelerator"] == "cpu":
        stages = figures["stages"]
        # Other stages of a pipeline take less than the fullest.
        ranks = max(1, figures["devices"] // nodes // len(stages))
        room, holder = min(_host_memory() / ranks, _process_limit()), "this machine"
    elif torch.cuda.is_available():
        room, holder = torch.cuda.get_device_properties(0).total_memory, "a GPU"
    else:
        return None
    if needed <= _OVERESTIMATE * room:
        return None
    remedy = "use a smaller model, or more devices with parallel.tensor or parallel.pipeline"
    if memory["total"] - memory["activations"] < room:
        remedy = "lower data.micro_batch_size, or set model.activation_checkpointing=true"
    return (
        f"a rank needs about {needed / 2**30:,.1f} GiB of memory, and {holder} has "
        f"{room / 2**30:,.1f} GiB for it; {remedy}"
    )


def _host_memory() -> int:
    """Return the bytes of memory and swap, within a container's limit."""
    info = Path("/proc/meminfo").read_text()
    sizes = {name: 1024 * int(size) for name, size in re.findall(r"(\w+Total):\s*(\d+)", info)}
    memory = sizes["MemTotal"]
    for path in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):  # it is absent, or says "max"
            memory = min(memory, int(Path(path).read_text()))
    return memory + sizes.get("SwapTotal", 0)


def _process_limit() -> float:
    limits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    return min((x for x in limits if x != resource.RLIM_INFINITY), default=float("inf"))
