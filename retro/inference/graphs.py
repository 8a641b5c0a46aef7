"""Replaying decoding steps from recordings, which are to a CPU what CUDA graphs are to a GPU."""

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

_STEPS_BEFORE_RECORDING = 3  # recording costs about as much as this many replays save
_MAX_RECORDINGS = 8  # each holds one step's activations


class GraphRunner:
    """A recording for each recent shape of step. Only an unsharded model on a CPU gets any."""

    def __init__(self, model: RetroModel) -> None:
        self._model = model
        self._recordings: OrderedDict[Hashable, Recording] = OrderedDict()
        self._times_seen: Counter[Hashable] = Counter()  # the shapes that have no recording yet
        self._model_state: list[object] = []
        self._can_record = False

    @property
    def is_enabled(self) -> bool:
        """Whether `run` may be called."""
        return self._can_record and not torch.is_autocast_enabled("cpu")

    def check_model(self) -> None:
        """Drop the recordings if the model's owner has changed it.

        If they have added hooks or modules of their own, stop replaying, which would skip those.
        """
        model, weight = self._model, self._model.embedding.weight
        backend = backend_for(weight)
        self._can_record = (
            type(backend) is CpuBackend  # a subclass may call kernels that a recording would miss
            and backend.accepts("paged attention", weight)
            and model.groups.tensor.size == 1
            and not (modules._global_forward_hooks or modules._global_forward_pre_hooks)
            and all(map(_runs_our_code, model.modules()))
        )
        state = list(map(_state_of, model.modules())) if self._can_record else []
        if state != self._model_state:
            self._model_state = state
            self._recordings.clear()

    def run(self, compute: Callable[[], Tensor], inputs: Iterable[Hashable]) -> Tensor:
        """Return `compute()`, from a recording once steps of its shape have come often enough.

        `inputs` must be all that differs between calls. The next call may overwrite the result.
        """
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

        self._times_seen[key] += 1
        if self._times_seen[key] <= _STEPS_BEFORE_RECORDING:
            if len(self._times_seen) > _MAX_RECORDINGS:
                oldest = next(iter(self._times_seen))
                del self._times_seen[oldest]
            return compute()

        del self._times_seen[key]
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
    """Return what a recording has built in: the module's settings, and its tensors' addresses."""
    public = (x for name, x in vars(module).items() if not name.startswith("_"))
    values = (*public, *module._parameters.values(), *module._buffers.values())
    return module, [(x.data_ptr(), x.dtype) if isinstance(x, Tensor) else x for x in values]
