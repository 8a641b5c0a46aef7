"""Calculating a run's parameters, FLOPs and memory from its settings."""

import logging
from dataclasses import replace
from functools import cache, partial
from typing import Any

from retro.config import ParallelConfig, RunConfig
from retro.errors import RetroError, require
from retro.model.balance import stage_layers
from retro.model.flops import flops_by_layer
from retro.model.loading import meta_model
from retro.model.placement import placements_of
from retro.model.retro import RetroModel
from retro.ops.hardware import TRAINING_DTYPES
from retro.parallel.groups import Group, Groups
from retro.planning.activations import (
    Savings,
    Step,
    estimated_savings,
    measured_savings,
    peak_activations,
)
from retro.planning.hardware import available_memory, hardware_of, has_room_for_copies, shortage
from retro.planning.state import checkpoint_bytes, held_sizes, state_memory

log = logging.getLogger(__name__)

# Training keeps freed memory, and glibc cannot reuse all of it. This share is fitted to real runs.
_HEAP_GAPS = 0.55


class Planner:
    """Plans the run `config`, or any that differs from it only in speed and memory.

    The devices need not exist.
    """

    def __init__(self, config: RunConfig) -> None:
        self.config, self.hardware = config, hardware_of(config)
        require(
            self.hardware.precision in TRAINING_DTYPES,
            f"trainer.precision is {self.hardware.precision!r}; it must be auto, 32, bf16, 16 or "
            f"one of {', '.join(TRAINING_DTYPES)}",
        )
        self._build = cache(lambda groups: meta_model(config.model, groups, config.freezes_base))
        full_model = self._build(Groups())
        self._flops_by_layer = flops_by_layer(full_model)
        self._stage_layers = cache(partial(stage_layers, costs=self._flops_by_layer))
        self.flops_per_token = sum(self._flops_by_layer)
        self.parameters = sum(x.numel() for x in full_model.parameters())
        self.trained_parameters = sum(x.numel() for x in full_model.parameters() if x.requires_grad)

    def step(self, run: RunConfig) -> Step:
        """Return what the first rank computes in a step, or refuse a layout that is impossible."""
        layout, (devices, _, on_cpu, precision) = run.parallel, self.hardware
        layout.check_precision(precision == "16-mixed")
        data_ranks = layout.data_ranks(devices)
        size, count = run.data.micro_batches(data_ranks, layout.pipeline)
        layout.check_micro_batches(count)
        groups, device_type = _planned_groups(layout, data_ranks), "cpu" if on_cpu else "cuda"
        dtypes = TRAINING_DTYPES[precision]
        return Step(run.model, groups, size, count, device_type, *dtypes, layout.interleave)

    def least_memory(self, run: RunConfig) -> float:
        """Return a lower bound on the fullest rank's bytes, without building its model."""
        step, layout = self.step(run), run.parallel
        weights = (self.parameters + self.trained_parameters) / step.groups.weights.size
        moments = 2 * self.trained_parameters / step.groups.replicas.size
        return (weights + moments) * step.weight_dtype.itemsize / layout.tensor / layout.pipeline

    def figures(self, run: RunConfig, measure: bool = True) -> dict[str, Any]:
        """Return the figures that `retro plan --json` prints.

        Without `measure`, a CPU's activations are estimated as a GPU's are, which is quicker.
        """
        layout, step = run.parallel, self.step(run)
        all_layers = self._build(Groups(tensor=step.groups.tensor))
        if self.hardware.on_cpu and measure:
            savings = measured_savings(all_layers, step)
        else:
            savings = estimated_savings(all_layers, step)
        stages = [
            self._rank_figures(self._build(groups), step, savings)
            for groups in self._pipeline_ranks(layout)
        ]
        memories = [stage["memory"] for stage in stages]
        return {
            "parameters": self.parameters,
            "flops_per_token": self.flops_per_token,
            "devices": self.hardware.devices,
            "accelerator": "cpu" if self.hardware.on_cpu else "gpu",
            "precision": self.hardware.precision,
            "layout": layout.to_dict() | {"data": layout.data_ranks(self.hardware.devices)},
            "micro_batch_size": step.micro_batch_size,
            "micro_batches": step.micro_batches,
            "idle_fraction": step.idle_fraction,
            "memory": max(memories, key=lambda memory: memory["total"]),
            "checkpoint_copy": max(map(checkpoint_bytes, memories)) * run.checkpoint.background,
            "stages": stages,
        }

    def largest_flops_share(self, layout: ParallelConfig) -> float:
        """Return the share of a token's FLOPs on the pipeline rank that the others wait for."""
        return max(map(self._flops_share, self._pipeline_ranks(layout)))

    def _flops_share(self, groups: Groups) -> float:
        layers = (x for stage in placements_of(self.config.model, groups) for x in stage.layers)
        return sum(self._flops_by_layer[layer] for layer in layers) / self.flops_per_token

    def _pipeline_ranks(self, layout: ParallelConfig) -> list[Groups]:
        """Return, for each pipeline rank, the groups that decide the shapes of its weights."""
        tensor, counts = Group(size=layout.tensor), self._stage_layers(layout)
        return [
            Groups(tensor, pipeline=Group(size=layout.pipeline, rank=rank), stage_layers=counts)
            for rank in range(layout.pipeline)
        ]

    def _rank_figures(self, model: RetroModel, step: Step, savings: Savings) -> dict[str, Any]:
        """Describe the fullest replica of a pipeline rank, which holds `model`."""
        memory = state_memory(model, step, self.config.optimizer)
        memory["activations"] = round(peak_activations(model, step, savings))
        memory["total"] = sum(memory.values())
        if step.device_type == "cpu":
            freed = memory["activations"] + memory["gradients"] + memory.get("gathered", 0)
            memory["resident"] = memory["total"] + round(_HEAP_GAPS * freed)
        return {
            "layers": [layer.spec.index for layer in model.layers],
            "flops_share": self._flops_share(model.groups),
            "parameters": sum(held_sizes(model, step).values()),
            "memory": memory,
        }


def fit_to_memory(config: RunConfig, has_full_batches: bool) -> RunConfig:
    """Return `config`, without background saves if this machine has no room for their copies.

    A run that is certain to need more memory than there is, even so, is refused.
    """
    try:
        planner = Planner(config)
        figures = planner.figures(config, measure=False)
    except RetroError:  # training either accepts such settings, or reports them itself
        return config
    nodes, memory = config.trainer.get("num_nodes", 1), figures["memory"]
    if figures["accelerator"] == "cpu":
        # The estimate settles it if twice the activations would fit. Under attention dropout they
        # can be far more than that, as a CPU then saves the scores.
        is_close = memory["total"] + memory["activations"] > available_memory(figures, nodes)
        if is_close or config.model.attention_dropout:
            figures = planner.figures(config)
    reason = shortage(figures, nodes, has_full_batches)
    require(not reason, f"this run cannot fit: {reason}")
    if not config.checkpoint.background or has_room_for_copies(figures, nodes):
        return config
    log.info("Training will wait for each checkpoint, as memory is too short to write a copy")
    return replace(config, checkpoint=replace(config.checkpoint, background=False))


def _planned_groups(layout: ParallelConfig, data_ranks: int) -> Groups:
    """Return the first rank's groups, which have their sizes but no processes behind them."""
    tensor, replicas = Group(size=layout.tensor), Group(size=data_ranks * layout.context)
    return Groups(
        tensor=tensor,
        context=Group(size=layout.context),
        pipeline=Group(size=layout.pipeline),
        replicas=replicas,
        sequence=tensor if layout.sequence else Group(),
        weights=replicas if layout.shard_weights else Group(),
    )
