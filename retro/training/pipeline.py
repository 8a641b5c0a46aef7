"""Runs a step's micro-batches through the stages, on PyTorch's 1F1B schedule."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

from retro.model.placement import boundary_shapes
from retro.model.retro import RetroModel
from retro.ops.tensors import wide_dtype
from retro.parallel.collectives import raw_all_reduce
from retro.training.batches import Inputs


class Stage(nn.Module):
    """This rank's part of `model`. `prepare` gives the context for a micro-batch's number."""

    def __init__(
        self, model: RetroModel, prepare: Callable[[Tensor], AbstractContextManager[Any]]
    ) -> None:
        super().__init__()
        self.model, self._prepare = model, prepare

    def forward(self, *received: Tensor, numbers: Tensor, **inputs: Tensor) -> tuple[Tensor, ...]:
        with self._prepare(numbers[0]):
            outputs = self.model.run_stage(*received, **inputs)
        if self.model.placement.is_last:
            return outputs
        return tuple(x.to(_dtype_of(self.model)).contiguous() for x in outputs)


class Pipeline:
    """For `count` micro-batches of `rows` sequences. `stage` may be wrapped in DDP."""

    def __init__(self, stage: nn.Module, model: RetroModel, rows: int, count: int) -> None:
        self._group, self._device, placement = model.groups.pipeline, model.device, model.placement
        # Given shapes spare a trial pass, which would feed the model unwritten memory.
        hidden, encoded = (
            torch.empty(shape, dtype=_dtype_of(model), device="meta", requires_grad=True)
            for shape in boundary_shapes(model.config, model.groups, rows)
        )
        loss = torch.empty((), dtype=wide_dtype(hidden), device="meta", requires_grad=True)
        received = (hidden, encoded)[: 1 + placement.receives_encoded] if placement.stage else ()
        sent = (loss,) if placement.is_last else (hidden, encoded)[: 1 + placement.sends_encoded]
        scheduled = PipelineStage(
            *(stage, placement.stage, placement.stages, model.device, received, sent),
            group=self._group.handle,
        )
        # With fewer micro-batches than stages 1F1B never alternates, and PyTorch refuses it.
        schedule = Schedule1F1B if count >= placement.stages else ScheduleGPipe
        self._schedule = schedule(scheduled, count, _scaled, scale_grads=False)

    def run(self, inputs: Inputs, number: int = 0, scale: float = 1.0) -> Tensor:
        """The sum of the token losses times `scale`, on every stage. `number` is the first row's.

        If gradients are enabled, those of that sum are added to the parameters'.
        """
        tokens = inputs["input_ids"]
        zero = torch.zeros((), dtype=torch.float32, device=self._device)  # whatever the default
        losses: list[Tensor] = []
        run: Any = self._schedule.step if torch.is_grad_enabled() else self._schedule.eval
        with torch.autocast(self._device.type, enabled=False):  # which is not for backward passes
            run(
                target=zero.new_full((len(tokens),), scale),
                losses=losses,
                return_outputs=False,
                numbers=number + torch.arange(len(tokens)),
                **inputs,
            )
        own = sum((loss.detach().float() for loss in losses), zero)
        return raw_all_reduce(own, self._group)


def _scaled(outputs: tuple[Tensor], scales: Tensor) -> Tensor:
    return outputs[0] * scales[0]


def _dtype_of(model: RetroModel) -> torch.dtype:
    return next(model.parameters()).dtype
