"""Running a step's micro-batches through pipeline stages, on PyTorch's schedules."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.pipelining import (
    PipelineStage,
    Schedule1F1B,
    ScheduleGPipe,
    ScheduleInterleaved1F1B,
)

from retro.model.placement import Placement, boundary_shapes
from retro.model.retro import RetroModel
from retro.ops.tensors import wide_dtype
from retro.parallel.collectives import raw_all_reduce
from retro.training.batches import Inputs

# Given a micro-batch's number and a stage's, it returns the context for that forward pass.
ForwardContext = Callable[[Tensor, int], AbstractContextManager[Any]]
_Schedule = ScheduleInterleaved1F1B | Schedule1F1B | ScheduleGPipe


class _Stage(nn.Module):
    """One of this rank's parts of `model`, in the form that PyTorch's schedules call."""

    def __init__(self, model: RetroModel, placement: Placement, context: ForwardContext) -> None:
        super().__init__()
        self.model, self._placement, self._context = model, placement, context

    def forward(self, *received: Tensor, numbers: Tensor, **inputs: Tensor) -> tuple[Tensor, ...]:
        """Return what the next stage receives or, on the last stage, the sum of the losses."""
        with self._context(numbers[0], self._placement.stage):
            outputs = self.model.forward_step(self._placement, *received, **inputs)
        if self._placement.is_last:
            return outputs
        return tuple(x.to(_dtype_of(self.model)).contiguous() for x in outputs)

    def scheduled(self, micro_batch_size: int) -> PipelineStage:
        """Wrap this stage, with the shapes of what it receives and sends."""
        model, placement = self.model, self._placement
        # Given shapes spare a trial pass, which would feed the model unwritten memory.
        hidden, encoded = (
            torch.empty(shape, dtype=_dtype_of(model), device="meta", requires_grad=True)
            for shape in boundary_shapes(model.config, model.groups, micro_batch_size)
        )
        loss = torch.empty((), dtype=wide_dtype(hidden), device="meta", requires_grad=True)
        received = [hidden] if placement.stage > 0 else []
        if placement.receives_encoded:
            received.append(encoded)
        sent = [loss] if placement.is_last else [hidden]
        if placement.sends_encoded:
            sent.append(encoded)
        return PipelineStage(
            self,
            placement.stage,
            placement.stages,
            model.device,
            input_args=tuple(received),
            output_args=tuple(sent),
            group=model.groups.pipeline.handle,
        )


class Pipeline:
    """The schedule of a step's passes through this rank's stages."""

    def __init__(
        self, model: RetroModel, context: ForwardContext, micro_batch_size: int, micro_batches: int
    ) -> None:
        self._group, self._device = model.groups.pipeline, model.device
        self._stages = [_Stage(model, placement, context) for placement in model.placements]
        self._micro_batch_size, self._micro_batches = micro_batch_size, micro_batches
        self._schedule: _Schedule | None = None
        self._has_trained = False

    def _new_schedule(self) -> _Schedule:
        stages = [stage.scheduled(self._micro_batch_size) for stage in self._stages]
        arguments = self._micro_batches, _scaled_loss
        if len(stages) > 1:
            return ScheduleInterleaved1F1B([*stages], *arguments, scale_grads=False)
        if self._micro_batches >= self._group.size:
            return Schedule1F1B(stages[0], *arguments, scale_grads=False)
        return ScheduleGPipe(stages[0], *arguments, scale_grads=False)  # as 1F1B cannot alternate

    def run(self, inputs: Inputs, number: int = 0, scale: float = 1.0) -> Tensor:
        """Return the sum of the token losses times `scale`, on every stage.

        `inputs` hold all of a step's micro-batches, and `number` is that of their first sequence.
        If gradients are enabled, this also runs the backward passes.
        """
        tokens, trains = inputs["input_ids"], torch.is_grad_enabled()
        # In PyTorch 2.11, a schedule that has begun with a validation cannot go on to train.
        if self._schedule is None or (trains and not self._has_trained):
            self._schedule, self._has_trained = self._new_schedule(), trains
        zero = torch.zeros((), dtype=torch.float32, device=self._device)  # whatever the default
        losses: list[Tensor] = []
        run: Any = self._schedule.step if trains else self._schedule.eval
        with torch.autocast(self._device.type, enabled=False):  # which is not for backward passes
            run(
                target=zero.new_full((len(tokens),), scale),
                losses=losses,
                return_outputs=False,
                numbers=number + torch.arange(len(tokens)),
                **inputs,
            )
        loss_sum = sum((loss.detach().float() for loss in losses), zero)  # 0 but on the last stage
        return raw_all_reduce(loss_sum, self._group)


def _scaled_loss(outputs: tuple[Tensor], scales: Tensor) -> Tensor:
    """Scale the loss that the model has computed. The schedule passes `scales` as its "target"."""
    return outputs[0] * scales[0]


def _dtype_of(model: RetroModel) -> torch.dtype:
    return next(model.parameters()).dtype
