"""Replaying the parts of a decoding step: from CUDA graphs on a GPU, and recordings on a CPU."""

import logging
from collections import OrderedDict
from collections.abc import Callable, Hashable

import torch
from torch import Tensor, nn
from torch.nn.modules import module as modules

from retro.errors import one_line
from retro.model.retro import RetroModel
from retro.ops.backends import backend_for
from retro.ops.backends.cpu.backend import FEW_ROWS, CpuBackend
from retro.ops.backends.cpu.recording import Recording
from retro.ops.backends.cuda.backend import CudaBackend
from retro.ops.backends.cuda.graph import CudaGraph, GraphPool
from retro.ops.tensors import is_plain

log = logging.getLogger(__name__)

_MAX_RECORDINGS = 48  # each holds its own activations, where CUDA graphs share theirs
_MAX_CUDA_GRAPHS = 256
_MAX_CUDA_TOKENS = 8192  # more keep a GPU busy without a graph


class GraphRunner:
    """A graph for each recent shape of work. Only an unsharded model of our own code gets any."""

    def __init__(self, model: RetroModel) -> None:
        self._model, self._device = model, model.device
        self._graphs: OrderedDict[Hashable, Recording | CudaGraph] = OrderedDict()
        self._pool: GraphPool | None = None
        self._model_state: list[object] = []
        self._can_capture = self._has_failed = False

    def check_model(self) -> None:
        """Drop the graphs if the model's owner has changed it.

        If they have added hooks or modules of their own, stop replaying, which would skip those.
        """
        model, weight = self._model, self._model.embedding.weight
        backend = backend_for(weight)
        self._can_capture = (
            isinstance(backend, CpuBackend | CudaBackend)
            # A subclass may call kernels that a recording would miss.
            and type(backend) is {"cpu": CpuBackend, "cuda": CudaBackend}.get(weight.device.type)
            and backend.accepts("paged attention", weight)
            and model.groups.tensor.size == 1
            and not (modules._global_forward_hooks or modules._global_forward_pre_hooks)
            and all(map(_runs_our_code, model.modules()))
        )
        state = list(map(_state_of, model.modules())) if self._can_capture else []
        if state != self._model_state:
            self._model_state = state
            self.clear()

    def clear(self) -> None:
        """Drop the graphs, as must be done whenever a tensor that they read is replaced."""
        self._graphs.clear()
        self._pool = None

    def captures(self, num_tokens: int) -> bool:
        """Return whether `run` uses a graph for work on this many tokens."""
        device_type = self._device.type
        most_tokens = _MAX_CUDA_TOKENS if device_type == "cuda" else FEW_ROWS
        if self._has_failed or not self._can_capture or num_tokens > most_tokens:
            return False
        return not torch.is_autocast_enabled(device_type)

    def run(self, key: Hashable, num_tokens: int, compute: Callable[[], Tensor]) -> Tensor:
        """Return `compute()`, from the graph of an earlier call with this `key` if there is one.

        Calls with one key must do the same operations on the same tensors, and running one twice
        must do no harm. The next call may overwrite the result.
        """
        if not self.captures(num_tokens):
            return compute()
        key = key, torch.get_num_threads()
        if graph := self._graphs.get(key):
            self._graphs.move_to_end(key)
            return graph.replay()
        if self._device.type == "cuda":
            return self._capture(key, compute)
        if len(self._graphs) == _MAX_RECORDINGS:
            self._graphs.popitem(last=False)
        recording = self._graphs[key] = Recording(compute)
        return recording.result

    def _capture(self, key: Hashable, compute: Callable[[], Tensor]) -> Tensor:
        """Return `compute()`, and keep its CUDA graph. If that fails, do without from then on."""
        # They go all together, as destroying one may free the cuBLAS workspace that they share.
        if len(self._graphs) == _MAX_CUDA_GRAPHS:
            self.clear()
        try:
            self._pool = self._pool or GraphPool(self._device)
            graph = self._graphs[key] = CudaGraph(compute, self._pool)
            return graph.result
        except BaseException as error:
            self.clear()
            if not isinstance(error, RuntimeError):
                raise
            reason = one_line(error)
        result = compute()  # which raises the error again, unless capturing was its cause
        self._has_failed = True
        log.warning("Capturing a CUDA graph failed (%s), so decoding is slower", reason)
        return result


def _runs_our_code(module: nn.Module) -> bool:
    return (
        type(module).__module__.startswith(("retro.", "torch.nn.modules."))
        and not (module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))
        and all(map(is_plain, module._parameters.values()))
    )


def _state_of(module: nn.Module) -> object:
    """Return what a graph has built in: the module's settings, and its tensors' addresses."""
    public = (x for name, x in vars(module).items() if not name.startswith("_"))
    values = (*public, *module._parameters.values(), *module._buffers.values())
    return module, [(x.data_ptr(), x.dtype) if isinstance(x, Tensor) else x for x in values]
