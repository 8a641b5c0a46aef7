"""Deciding which decoding steps are replayed from a recording."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Iterable

import torch
from torch import Tensor, nn
from torch.nn.modules import module as modules

from retro.model.retro import RetroModel
from retro.ops.backends import backend_for
from retro.ops.backends.cpu.backend import CpuBackend
from retro.ops.backends.cpu.recording import Recording
from retro.ops.tensors import is_plain

_STEPS_BEFORE_RECORDING = 3  # which costs about what replaying so many would have saved
_MAX_RECORDINGS = 8  # each holds one step's activations


class GraphRunner:
    """A recording for each recent shape of step. Only one process on a CPU makes any."""

    def __init__(self, model: RetroModel) -> None:
        self._model = model
        self._recordings: OrderedDict[Hashable, Recording] = OrderedDict()
        self._seen: Counter[Hashable] = Counter()
        self._state: list[object] = []
        self.are_possible = False

    def check_model(self) -> None:
        """Its owner may have changed it, or added code of their own, which a replay would skip."""
        model, weight = self._model, self._model.embedding.weight
        backend = backend_for(weight)
        self.are_possible = (
            isinstance(backend, CpuBackend)
            and backend.accepts("paged attention", weight)
            and model.groups.tensor.size == 1
            and not (modules._global_forward_hooks or modules._global_forward_pre_hooks)
            and all(map(_runs_our_code, model.modules()))
        )
        state = list(map(_state_of, model.modules())) if self.are_possible else []
        if state != self._state:
            self._state = state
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


def _runs_our_code(module: nn.Module) -> bool:
    return (
        type(module).__module__.startswith(("retro.", "torch.nn.modules."))
        and not (module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))
        and all(map(is_plain, module._parameters.values()))
    )


def _state_of(module: nn.Module) -> object:
    """What a recording has built in: the module's settings, and where its tensors lie."""
    public = (x for name, x in vars(module).items() if name[0] != "_")
    values = (*public, *module._parameters.values(), *module._buffers.values())
    return module, [(x.data_ptr(), x.dtype) if isinstance(x, Tensor) else x for x in values]
