"""A run's size, arithmetic and memory, from its settings."""

import dataclasses
from typing import Any

from retro.config import OptimizerConfig, RunConfig
from retro.errors import RetroError, require
from retro.model.flops import flops_per_token
from retro.model.loading import meta_model
from retro.model.retro import RetroModel
from retro.model.retrofit import freeze_base
from retro.ops.backends import BACKENDS, choose
from retro.ops.backends.cpu.backend import OWN_BF16_IS_FASTEST
from retro.parallel.groups import Group, Groups
from retro.planning.activations import Activations, Arithmetic
from retro.planning.hardware import hardware_of, shortage
from retro.training.optimizer import parameter_groups

# Training keeps freed memory, of which glibc cannot reuse all. The share is a measured one.
_HEAP_GAPS = 0.6
# Bytes in a weight, and in a product.
_PRECISIONS = {
    "64-true": (8, 8),
    "32-true": (4, 4),
    **dict.fromkeys(("bf16-mixed", "16-mixed"), (4, 2)),
    **dict.fromkeys(("bf16-true", "16-true"), (2, 2)),
}


def plan(config: RunConfig) -> dict[str, Any]:
    """The figures that `retro plan --json` prints. The devices need not exist."""
    (devices, on_cpu, precision), layout = hardware_of(config), config.parallel
    require(
        precision in _PRECISIONS,
        f"trainer.precision is {precision!r}; it must be auto, 32, bf16, 16 or one of "
        f"{', '.join(_PRECISIONS)}",
    )
    layout.check_precision(precision == "16-mixed")
    data = layout.data_ranks(devices)
    rows, count = config.data.micro_batches(data, layout.pipeline)
    stored, computed = _PRECISIONS[precision]
    backend = choose("cpu" if on_cpu else "cuda")
    remakes = backend == "cpu" and precision.startswith("bf16") and OWN_BF16_IS_FASTEST
    arithmetic = Arithmetic(stored, computed, on_cpu, BACKENDS[backend], remakes)

    def outline_for(groups: Groups) -> RetroModel:
        model = meta_model(config.model, groups)
        if config.optimizer.freezes_base:
            freeze_base(model)
        return model

    whole = outline_for(Groups())
    flops, tensor = flops_per_token(whole), Group(size=layout.tensor)
    groups = Groups(
        tensor=tensor,
        context=Group(size=layout.context),
        replicas=Group(size=data * layout.context),
        sequence=tensor if layout.sequence else Group(),
    )
    stages: list[dict[str, Any]] = []
    for stage in range(layout.pipeline):
        pipeline = Group(size=layout.pipeline, rank=stage)
        model = outline_for(dataclasses.replace(groups, pipeline=pipeline))
        uncut = outline_for(Groups(pipeline=pipeline))
        stages.append(
            {
                "layers": list(model.placement.layers),
                "flops_share": flops_per_token(uncut) / flops,
                "parameters": _parameters(model),
                "memory": _memory(Activations(model, arithmetic, rows, count), config.optimizer),
            }
        )
    return {
        "parameters": _parameters(whole),
        "flops_per_token": flops,
        "devices": devices,
        "accelerator": "cpu" if arithmetic.on_cpu else "gpu",
        "precision": precision,
        "layout": layout.to_dict() | {"data": data},
        "micro_batch_size": rows,
        "micro_batches": count,
        "idle_fraction": (layout.pipeline - 1) / (count + layout.pipeline - 1),
        "memory": max((stage["memory"] for stage in stages), key=lambda parts: parts["total"]),
        "stages": stages,
    }


def require_fit(config: RunConfig, has_full_batches: bool) -> None:
    """Refuse a run that is certain to need more memory than this machine has."""
    try:
        figures = plan(config)
    except RetroError:  # training has its own word for such settings, or takes them
        return
    reason = shortage(figures, config.trainer.get("num_nodes", 1), has_full_batches)
    require(not reason, f"this run cannot fit: {reason}")


def _parameters(model: RetroModel) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def _memory(activations: Activations, optimizer: OptimizerConfig) -> dict[str, int]:
    """In bytes, on the fullest rank of a stage."""
    model, size = activations.model, activations.arithmetic.stored
    parts = {
        "weights": _parameters(model) * size,
        "gradients": sum(x.numel() for x in model.parameters() if x.requires_grad) * size,
        "optimizer": 2 * _largest_share(model, optimizer) * size,
        "activations": round(activations.peak()),
    }
    total = sum(parts.values())
    if not activations.arithmetic.on_cpu:
        return parts | {"total": total}
    freed = parts["activations"] + parts["gradients"]
    return parts | {"total": total, "resident": total + round(_HEAP_GAPS * freed)}


def _largest_share(model: RetroModel, optimizer: OptimizerConfig) -> int:
    """The optimizer deals whole parameters, the largest first, each to the emptiest replica."""
    shares = [0] * model.groups.replicas.size
    for group in parameter_groups(model, optimizer):
        for size in sorted((parameter.numel() for parameter in group["params"]), reverse=True):
            shares[shares.index(min(shares))] += size
    return max(shares)
