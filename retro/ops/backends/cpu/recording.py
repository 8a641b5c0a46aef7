"""Recording the calls that a function makes, to repeat them without running its Python.

This does for a CPU what a CUDA graph does for a GPU. A decoding step is hundreds of small
operations, and choosing each one takes longer than doing it.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from retro.ops.backends.cpu import calls

_aten = torch.ops.aten
_ALLOCATIONS = {_aten.empty, _aten.empty_like, _aten.new_empty}
# These are repeated through their Python bindings, which are quicker and take `out=`.
_WITH_OUT: dict[Any, Callable[..., Tensor]] = {
    _aten.add.Tensor: torch.add,
    _aten.mul.Tensor: torch.mul,
    _aten.cat.default: torch.cat,
    _aten.cos.default: torch.cos,
    _aten.sin.default: torch.sin,
    _aten.index_select.default: torch.index_select,
}


class _Call(NamedTuple):
    repeat: Callable[[], object]
    reads: set[int]  # storages, by address
    makes: set[int] | None  # the storages that it creates; None if it writes in place


class Recording:
    """The recorded calls of `compute()`, whose control flow must not depend on tensors' values.

    As in a CUDA graph, a replay reads its inputs and the weights at the addresses that they had
    when it was recorded, and reuses the memory of `result`.
    """

    def __init__(self, compute: Callable[[], Tensor]) -> None:
        recorder = _Recorder()
        with recorder, calls.reported_to(recorder.add_kernel):
            self.result = compute()
        self._memory = recorder.memory
        needed = _drop_unused(recorder.calls, self.result)
        self._repeats = [call.repeat for call in _drop_constant(needed)]

    def replay(self) -> Tensor:
        """Return the result for the inputs' present values. The next replay overwrites it."""
        for repeat in self._repeats:
            repeat()
        return self.result


class _Recorder(TorchDispatchMode):
    """Collects each PyTorch operator and C++ kernel that runs, with a way to repeat it."""

    sees_kernels = True

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[_Call] = []
        # Held so that no address is used twice, and none that a kernel was given is freed.
        self.memory: dict[int, torch.UntypedStorage] = {}

    def add_kernel(self, repeat: Callable[[], object], arguments: Sequence[object]) -> None:
        self.calls.append(_Call(repeat, self._storages(arguments), None))

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        reads, makes = self._storages([args, kwargs]), self._storages(result)
        assert makes or not reads or func._schema.is_mutable, f"a replay could not act on {func}"
        if func._schema.is_mutable:
            self.calls.append(_Call(partial(func._op, *args, **kwargs), reads, None))
        elif not (makes <= reads or func.overloadpacket in _ALLOCATIONS):  # skip views too
            repeat: Callable[[], object]
            if func in _WITH_OUT:
                repeat = partial(_WITH_OUT[func], *args, **kwargs, out=result)
            else:
                repeat = partial(_refill, tree_leaves(result), partial(func._op, *args, **kwargs))
            self.calls.append(_Call(repeat, reads, makes))
        return result

    def _storages(self, values: object) -> set[int]:
        """Return the addresses of the storages in nested `values`, and keep them alive."""
        if isinstance(values, Tensor):
            storage = values.untyped_storage()
            self.memory[storage.data_ptr()] = storage
            return {storage.data_ptr()}
        if isinstance(values, dict):
            values = list(values.values())
        if isinstance(values, list | tuple):
            return set().union(*map(self._storages, values))
        return set()


def _refill(results: list[Tensor], compute: Callable[[], Any]) -> None:
    new = compute()
    if isinstance(new, Tensor):
        new = [new]
    for result, values in zip(results, new, strict=True):
        result.copy_(values)


def _drop_unused(recorded: list[_Call], result: Tensor) -> list[_Call]:
    """Drop the calls whose results nothing reads."""
    wanted, kept = {result.untyped_storage().data_ptr()}, []
    for call in reversed(recorded):
        if call.makes is None or call.makes & wanted:
            wanted |= call.reads
            kept.append(call)
    return kept[::-1]


def _drop_constant(recorded: list[_Call]) -> list[_Call]:
    """Drop the calls that depend on no outside tensor, and so always give the same result."""
    changeable = set().union(*(call.reads for call in recorded if call.makes is None))
    constant: set[int] = set()
    kept = []
    for call in recorded:
        if call.makes and call.reads <= constant and not call.makes & changeable:
            constant |= call.makes
        else:
            kept.append(call)
    return kept
