"""Calculating a run's parameters, FLOPs and memory from its settings."""

import dataclasses
from functools import cache
from typing import Any

import torch

from retro.config import OptimizerConfig, ParallelConfig, RunConfig
from retro.errors import RetroError, require
from retro.model.flops import flops_per_token
from retro.model.loading import meta_model
from retro.model.retro import RetroModel
from retro.model.retrofit import freeze_base
from retro.parallel.groups import Group, Groups
from retro.planning.activations import (
    Savings,
    Step,
    estimated_savings,
    measured_savings,
    peak_activations,
)
from retro.planning.hardware import available_memory, hardware_of, shortage
from retro.training.optimizer import parameter_groups

# Training keeps freed memory, and glibc cannot reuse all of it. This share is fitted to real runs.
_HEAP_GAPS = 0.55
# The dtype of the weights, and of matmuls.
_PRECISIONS = {
    "64-true": (torch.float64, torch.float64),
    "32-true": (torch.float32, torch.float32),
    "bf16-mixed": (torch.float32, torch.bfloat16),
    "16-mixed": (torch.float32, torch.float16),
    "bf16-true": (torch.bfloat16, torch.bfloat16),
    "16-true": (torch.float16, torch.float16),
}


def plan(config: RunConfig, measure: bool = True) -> dict[str, Any]:
    """Return the figures that `retro plan --json` prints. The devices need not exist.

    Without `measure`, a CPU's activations are estimated as a GPU's are, which is quicker.
    """
    devices, on_cpu, precision = hardware_of(config)
    require(
        precision in _PRECISIONS,
        f"trainer.precision is {precision!r}; it must be auto, 32, bf16, 16 or one of "
        f"{', '.join(_PRECISIONS)}",
    )
    layout = config.parallel
    layout.check_precision(precision == "16-mixed")
    data_ranks = layout.data_ranks(devices)
    micro_batch_size, micro_batches = config.data.micro_batches(data_ranks, layout.pipeline)
    groups = _planned_groups(layout, data_ranks)
    device_type = "cpu" if on_cpu else "cuda"
    step = Step(
        config.model, groups, micro_batch_size, micro_batches, device_type, *_PRECISIONS[precision]
    )

    @cache
    def build(groups: Groups) -> RetroModel:
        model = meta_model(config.model, groups)
        if config.freezes_base:
            freeze_base(model)
        return model

    full_model = build(Groups())
    flops = flops_per_token(full_model)
    all_layers = build(dataclasses.replace(groups, pipeline=Group()))
    if on_cpu and measure:
        savings = measured_savings(all_layers, step)
    else:
        savings = estimated_savings(all_layers, step)
    stages: list[dict[str, Any]] = []
    for rank in range(layout.pipeline):
        pipeline = Group(size=layout.pipeline, rank=rank)
        stage = build(dataclasses.replace(groups, pipeline=pipeline))
        unsharded_stage = build(Groups(pipeline=pipeline))
        stages.append(
            {
                "layers": list(stage.placement.layers),
                "flops_share": flops_per_token(unsharded_stage) / flops,
                "parameters": _count_parameters(stage),
                "memory": _memory(stage, step, savings, config.optimizer),
            }
        )
    return {
        "parameters": _count_parameters(full_model),
        "flops_per_token": flops,
        "devices": devices,
        "accelerator": "cpu" if on_cpu else "gpu",
        "precision": precision,
        "layout": layout.to_dict() | {"data": data_ranks},
        "micro_batch_size": micro_batch_size,
        "micro_batches": micro_batches,
        "idle_fraction": (layout.pipeline - 1) / (micro_batches + layout.pipeline - 1),
        "memory": max((stage["memory"] for stage in stages), key=lambda memory: memory["total"]),
        "stages": stages,
    }


def require_fit(config: RunConfig, has_full_batches: bool) -> None:
    """Refuse a run that is certain to need more memory than this machine has."""
    try:
        figures = plan(config, measure=False)
    except RetroError:  # training either accepts such settings, or reports them itself
        return
    nodes, memory = config.trainer.get("num_nodes", 1), figures["memory"]
    if figures["accelerator"] == "cpu":
        # The estimate settles it if twice the activations would fit. Under attention dropout they
        # can be far more than that, as a CPU then saves the scores.
        is_close = memory["total"] + memory["activations"] > available_memory(figures, nodes)
        if is_close or config.model.attention_dropout:
            figures = plan(config)
    reason = shortage(figures, nodes, has_full_batches)
    require(not reason, f"this run cannot fit: {reason}")


def _planned_groups(layout: ParallelConfig, data_ranks: int) -> Groups:
    """Return the first rank's groups, which have their sizes but no processes behind them."""
    tensor = Group(size=layout.tensor)
    return Groups(
        tensor=tensor,
        context=Group(size=layout.context),
        pipeline=Group(size=layout.pipeline),
        replicas=Group(size=data_ranks * layout.context),
        sequence=tensor if layout.sequence else Group(),
    )


def _count_parameters(model: RetroModel) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def _memory(
    stage: RetroModel, step: Step, savings: Savings, optimizer: OptimizerConfig
) -> dict[str, int]:
    """Return the bytes on the fullest rank of a pipeline `stage`, by what holds them."""
    size = step.weight_dtype.itemsize
    memory = {
        "weights": _count_parameters(stage) * size,
        "gradients": sum(x.numel() for x in stage.parameters() if x.requires_grad) * size,
        "optimizer": 2 * _largest_optimizer_shard(stage, optimizer) * size,  # Adam's two moments
        "activations": round(peak_activations(stage, step, savings)),
    }
    memory["total"] = sum(memory.values())
    if step.device_type == "cpu":
        freed = memory["activations"] + memory["gradients"]
        memory["resident"] = memory["total"] + round(_HEAP_GAPS * freed)
    return memory


def _largest_optimizer_shard(model: RetroModel, optimizer: OptimizerConfig) -> int:
    """Return the most weights that one replica updates.

    The optimizer deals out whole parameters, the largest first, each to the emptiest replica.
    """
    shards = [0] * model.groups.replicas.size
    for group in parameter_groups(model, model.config, optimizer):
        for size in sorted((parameter.numel() for parameter in group["params"]), reverse=True):
            shards[shards.index(min(shards))] += size
    return max(shards)
