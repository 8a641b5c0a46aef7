"""Deciding which decoding steps are replayed from a recording."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Iterable

import torch
from torch import Tensor
from torch.nn.modules import module as modules

from retro.model.retro import RetroModel
from retro.ops.cpu import kernels
from retro.ops.cpu.recording import Recording
from retro.ops.kernels import kernels_for

_STEPS_BEFORE_RECORDING = 3  # which costs about what replaying so many would have saved
_MAX_RECORDINGS = 8  # each holds one step's activations


class Replays:
    """A recording for each recent shape of step. Only one process on a CPU makes any."""

    def __init__(self, model: RetroModel) -> None:
        self._model = model
        self._recordings: OrderedDict[Hashable, Recording] = OrderedDict()
        self._seen: Counter[Hashable] = Counter()
        self._addresses: list[int] = []
        self.are_possible = False

    def check_model(self) -> None:
        """Its owner may have replaced weights, or added hooks, which a replay would not call."""
        model = self._model
        self.are_possible = (
            kernels_for(model.embedding.weight) is kernels
            and model.groups.tensor.size == 1
            and not (modules._global_forward_hooks or modules._global_forward_pre_hooks)
        )
        addresses: list[int] = []
        for module in model.modules() if self.are_possible else ():
            addresses += (x.data_ptr() for x in module._parameters.values() if x is not None)
            if module._forward_hooks or module._forward_pre_hooks:
                self.are_possible = False
        if addresses != self._addresses:
            self._addresses = addresses
            self._recordings.clear()

    def run(self, compute: Callable[[], Tensor], inputs: Iterable[Hashable]) -> Tensor:
        """`compute()`, where `inputs` are all that differs between its calls."""
        tensors, shapes = [], []
        for x in inputs:
            if isinstance(x, Tensor):
                tensors.append(x)
                x = x.shape
            shapes.append(x)
        key = torch.get_num_threads(), *shapes
        if recording := self._recordings.get(key):
            self._recordings.move_to_end(key)
            return recording.replay(tensors)
        self._seen[key] += 1
        if self._seen[key] <= _STEPS_BEFORE_RECORDING:
            if len(self._seen) > _MAX_RECORDINGS:
                del self._seen[next(iter(self._seen))]
            return compute()
        del self._seen[key]
        recording = self._recordings[key] = Recording(compute, tensors)
        if len(self._recordings) > _MAX_RECORDINGS:
            self._recordings.popitem(last=False)
        return recording.result
