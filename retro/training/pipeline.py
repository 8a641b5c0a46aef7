"""Running a step's micro-batches through pipeline stages, on PyTorch's 1F1B schedule."""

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
    """This rank's part of `model`, in the form that PyTorch's schedule calls.

    Each forward pass runs within `forward_context(number)`, given its micro-batch's number.
    """

    def __init__(
        self, model: RetroModel, forward_context: Callable[[Tensor], AbstractContextManager[Any]]
    ) -> None:
        super().__init__()
        self.model, self._forward_context = model, forward_context

    def forward(self, *received: Tensor, numbers: Tensor, **inputs: Tensor) -> tuple[Tensor, ...]:
        """Return what the next stage receives or, on the last stage, the sum of the losses."""
        with self._forward_context(numbers[0]):
            outputs = self.model.forward_step(*received, **inputs)
        if self.model.placement.is_last:
            return outputs
        return tuple(x.to(_dtype_of(self.model)).contiguous() for x in outputs)


class Pipeline:
    """The schedule of a step's passes through a `Stage`, which may be wrapped in DDP."""

    def __init__(
        self, stage: nn.Module, model: RetroModel, micro_batch_size: int, micro_batches: int
    ) -> None:
        self._group, self._device, placement = model.groups.pipeline, model.device, model.placement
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
        scheduled = PipelineStage(
            stage,
            placement.stage,
            placement.stages,
            model.device,
            input_args=tuple(received),
            output_args=tuple(sent),
            group=self._group.handle,
        )
        # With fewer micro-batches than stages 1F1B never alternates, and PyTorch refuses it.
        schedule = Schedule1F1B if micro_batches >= placement.stages else ScheduleGPipe
        self._schedule = schedule(scheduled, micro_batches, _scaled_loss, scale_grads=False)

    def run(self, inputs: Inputs, number: int = 0, scale: float = 1.0) -> Tensor:
        """Return the sum of the token losses times `scale`, on every stage.

        `inputs` hold all of a step's micro-batches, and `number` is that of their first sequence.
        If gradients are enabled, this also runs the backward passes.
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
        loss_sum = sum((loss.detach().float() for loss in losses), zero)  # 0 but on the last stage
        return raw_all_reduce(loss_sum, self._group)


def _scaled_loss(outputs: tuple[Tensor], scales: Tensor) -> Tensor:
    """Scale the loss that the model has computed. The schedule passes `scales` as its "target"."""
    return outputs[0] * scales[0]


def _dtype_of(model: RetroModel) -> torch.dtype:
    return next(model.parameters()).dtype
