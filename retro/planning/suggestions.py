"""Finding the layouts under which a run fits on its GPUs, the fastest first.

They are ranked by a rough estimate of a step's time: its arithmetic, the waits of a pipeline,
and what the ranks send each other. Only FSDP's messages are taken to overlap with the arithmetic.
"""

import dataclasses
import itertools
import json
import math
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

from retro.config import ParallelConfig, RunConfig
from retro.errors import RetroError
from retro.planning.plan import Planner

USABLE_SHARE = 0.75  # of a GPU's memory. The rest is for the allocator and the libraries
_MOST_SUGGESTIONS = 5
# Round figures for a node of H100s. Only their ratios matter.
_FLOPS, _BYTES_IN_NODE, _BYTES_BETWEEN_NODES = 400e12, 200e9, 40e9
_RECOMPUTING = 4 / 3


class _Candidate(NamedTuple):
    """The settings that change a run's speed and memory, and nothing else."""

    layout: ParallelConfig
    micro_batch_size: int
    recomputes: bool

    def applied_to(self, config: RunConfig) -> RunConfig:
        model = dataclasses.replace(config.model, activation_checkpointing=self.recomputes)
        data = dataclasses.replace(config.data, micro_batch_size=self.micro_batch_size)
        return dataclasses.replace(config, model=model, data=data, parallel=self.layout)


def suggest(planner: Planner, gpu_bytes: float) -> list[dict[str, Any]]:
    """Return the best layouts for GPUs of `gpu_bytes`, with the overrides that choose each.

    Of the candidates that split the weights alike, only the fastest that fits is given.
    """
    runs, room = dict(_possible_runs(planner)), USABLE_SHARE * gpu_bytes
    times = {candidate: _relative_time(planner, run) for candidate, run in runs.items()}

    @cache
    def memory(candidate: _Candidate) -> float:
        if planner.least_memory(runs[candidate]) > room:
            return math.inf
        return int(planner.figures(runs[candidate])["memory"]["total"])

    suggestions: dict[object, dict[str, Any]] = {}
    for candidate in sorted(runs, key=lambda x: round(times[x], 2)):
        layout = candidate.layout
        split = layout.tensor, layout.pipeline, layout.shard_weights
        # If the smallest run of a layout does not fit, one look rules out all the others.
        smallest = _Candidate(layout, micro_batch_size=1, recomputes=True)
        if split in suggestions or memory(smallest) > room or memory(candidate) > room:
            continue
        suggestions[split] = {
            "overrides": _overrides(runs[candidate], planner),
            "memory": memory(candidate),
            "relative_time": times[candidate],
        }
        if len(suggestions) == _MOST_SUGGESTIONS:
            break
    return list(suggestions.values())


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


def _layouts(devices: int, node_size: int) -> Iterator[ParallelConfig]:
    """Yield the ways to split a model over `devices`, the simplest first."""
    for context in _divisors(devices):
        for pipeline, tensor in itertools.product(_divisors(devices), _divisors(node_size)):
            replicas, rest = divmod(devices, tensor * pipeline)
            if rest or replicas % context:
                continue
            layout = ParallelConfig(
                tensor=tensor, pipeline=pipeline, context=context, sequence=tensor > 1
            )
            yield layout
            if pipeline > 1:
                yield dataclasses.replace(layout, interleave=2)
            if replicas > 1:
                yield dataclasses.replace(layout, shard_weights=True)


def _possible_runs(planner: Planner) -> Iterator[tuple[_Candidate, RunConfig]]:
    """Yield each candidate that training would accept, with its run."""
    config, devices = planner.config, planner.hardware.devices
    for layout in _layouts(devices, planner.hardware.node_size):
        share = config.data.global_batch_size // layout.data_ranks(devices)
        for recomputes, size in itertools.product((False, True), reversed(_divisors(share))):
            candidate = _Candidate(layout, size, recomputes)
            try:
                run = candidate.applied_to(config)
                planner.step(run)
            except RetroError:
                continue
            yield candidate, run


def _relative_time(planner: Planner, run: RunConfig) -> float:
    """Estimate a step's time, against that of its arithmetic alone."""
    model, layout, step = run.model, run.parallel, planner.step(run)
    replicas, matmul_size = step.groups.replicas.size, step.matmul_dtype.itemsize
    tokens, model_ranks = step.tokens * step.micro_batches, layout.tensor * layout.pipeline
    arithmetic = tokens * planner.flops_per_token / model_ranks / _FLOPS
    passes = 3 if model.activation_checkpointing else 2

    def seconds(size: float, ranks: int, stride: int) -> float:
        """Return the time to gather `size` bytes over `ranks` that lie `stride` apart."""
        is_in_node = ranks * stride <= planner.hardware.node_size
        return size * (ranks - 1) / ranks / (_BYTES_IN_NODE if is_in_node else _BYTES_BETWEEN_NODES)

    # In each pass a layer all-reduces its stream twice, and an all-reduce costs two gathers.
    layers = model.num_layers / layout.pipeline
    stream = tokens * model.hidden_size * matmul_size
    sending = seconds(4 * passes * layers * stream, layout.tensor, 1)
    # Keys and values go round the ring in each pass, and their gradients once.
    keys = 2 * tokens * layout.context * model.kv_heads * model.head_width * matmul_size
    sending += seconds((passes + 1) * layers * keys / layout.tensor, layout.context, layout.tensor)
    if layout.pipeline > 1:
        sending += seconds(4 * layout.interleave * stream, 2, layout.tensor * replicas)

    busy = arithmetic * layout.pipeline * planner.largest_flops_share(layout)
    if model.activation_checkpointing:
        busy *= _RECOMPUTING
    gradients = planner.trained_parameters * step.weight_dtype.itemsize / model_ranks
    if layout.shard_weights:  # each micro-batch gathers the weights twice
        exchanged = 2 * planner.parameters * matmul_size / model_ranks + gradients
        busy = max(busy, seconds(step.micro_batches * exchanged, replicas, layout.tensor))
    else:  # an all-reduce, and then the updated weights
        sending += seconds(3 * gradients, replicas, layout.tensor)
    return (busy + sending) / (1 - step.idle_fraction) / arithmetic


def _overrides(run: RunConfig, planner: Planner) -> list[str]:
    """Return what turns the planner's settings into those of `run`."""
    given, layout = planner.config, run.parallel
    ranks = layout.data_ranks(planner.hardware.devices), layout.pipeline
    if given.data.micro_batches(*ranks) == run.data.micro_batches(*ranks):
        run = dataclasses.replace(run, data=given.data)

    def settings(config: RunConfig) -> dict[str, Any]:
        return {f"parallel.{name}": x for name, x in config.parallel.to_dict().items()} | {
            "data.micro_batch_size": config.data.micro_batch_size,
            "model.activation_checkpointing": config.model.activation_checkpointing,
        }

    changed = {key: x for key, x in settings(run).items() if x != settings(given)[key]}
    return [f"{key}={json.dumps(x)}" for key, x in changed.items()]
