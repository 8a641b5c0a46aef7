"""Starting weights that can be made one at a time, so that no process needs room for a whole model.

A module's constructor gets its matrices from `drawn` and `deferred`, which ordinarily make them at
once. Under `one_at_a_time` they return placeholders on the meta device, and note how to make each.
The draws are then replayed in their order, so a seed gives the same values either way. Small
tensors, such as biases and the gains of norms, need neither function.
"""

from collections.abc import Callable, Container, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field

import torch
from torch import Tensor

from retro.errors import require

Fill = Callable[..., Tensor]  # is called as `Tensor.normal_` is, with a tensor and a `generator`


@dataclass(frozen=True, eq=False)
class _Draw:
    """A placeholder, and the random function that fills a tensor of its shape."""

    placeholder: Tensor
    fill: Fill

    def replay(self, generator: torch.Generator) -> Tensor:
        shape, dtype = self.placeholder.shape, self.placeholder.dtype
        return self.fill(torch.empty(shape, dtype=dtype, device="cpu"), generator=generator)


@dataclass(frozen=True)
class _Plan:
    """How to make a placeholder's values: as a `function` of a `draw`, or from either alone."""

    placeholder: Tensor
    draw: _Draw | None
    function: Callable[..., Tensor] | None

    def make(self, *values: Tensor) -> Tensor:
        """Make the tensor, given the `values` of the draw if there is one."""
        if self.function is None:
            return values[0]
        with torch.device("cpu"):
            return self.function(*values).contiguous()


@dataclass
class _Record:
    """What constructors have asked for. A parameter shares the storage of its placeholder."""

    draws: list[_Draw] = field(default_factory=list)
    plans: dict[torch.UntypedStorage, _Plan] = field(default_factory=dict)

    def add(self, plan: _Plan) -> Tensor:
        self.plans[plan.placeholder.untyped_storage()] = plan
        return plan.placeholder

    def plan_of(self, name: str, tensor: Tensor) -> _Plan:
        """Return the plan of a placeholder, and refuse one that has been changed since."""
        plan = self.plans.get(tensor.untyped_storage())
        is_same = plan is not None and _layout(tensor) == _layout(plan.placeholder)
        require(
            is_same and not tensor._version,
            f"{name} is computed from a starting weight that is not drawn yet; compute it with "
            "deferred(function, weight), from retro.ops.deferred",
        )
        assert plan is not None
        return plan


_record: ContextVar[_Record | None] = ContextVar("record", default=None)


def drawn(rows: int, columns: int, fill: Fill) -> Tensor:
    """Return a matrix that `fill` has filled with random numbers."""
    record = _record.get()
    if record is None:
        matrix = torch.empty(rows, columns)
        return matrix if matrix.is_meta else fill(matrix)  # which is slow even there
    draw = _Draw(torch.empty(rows, columns, device="meta"), fill)
    record.draws.append(draw)
    return record.add(_Plan(draw.placeholder, draw, None))


def deferred(function: Callable[..., Tensor], source: Tensor | None = None) -> Tensor:
    """Return `function()`, or `function(source)` for a `source` that `drawn` has returned.

    The function must draw nothing, and leave `source` as it is.
    """
    record, arguments = _record.get(), [] if source is None else [source]
    if record is None:
        return function(*arguments)
    draw = None
    if source is not None:
        plan = record.plan_of("the source of a deferred weight", source)
        require(plan.function is None, "a deferred weight has a deferred source; join the two")
        draw = plan.draw
    with torch.device("meta"):
        like = function(*arguments)
        return record.add(_Plan(torch.empty(like.shape, dtype=like.dtype), draw, function))


def zeros(rows: int, columns: int) -> Tensor:
    """Return a deferred matrix of zeros."""
    dtype = torch.get_default_dtype()
    return deferred(lambda: torch.zeros(rows, columns, dtype=dtype))


def one_at_a_time(
    build: Callable[[], Mapping[str, Tensor]], seed: int, wanted: Container[str] | None
) -> Iterator[tuple[str, Tensor]]:
    """Yield the `wanted` tensors of `build()`, as it would make them on the CPU from `seed`.

    Only one matrix exists at a time, beside the draw that it is computed from. Draws after the last
    one that is wanted are not made, and the global random state is left alone.
    """
    record, tensors = _recorded(build)
    by_draw: dict[_Draw, list[tuple[str, _Plan]]] = {}
    for name, tensor in tensors.items():
        if wanted is not None and name not in wanted:
            continue
        if not tensor.is_meta:
            yield name, tensor
            continue
        plan = record.plan_of(name, tensor)
        if plan.draw is None:
            yield name, plan.make()
        else:
            by_draw.setdefault(plan.draw, []).append((name, plan))

    generator = torch.Generator("cpu").manual_seed(seed)
    for draw in record.draws:
        if not by_draw:
            return
        values = draw.replay(generator)  # even if it is not wanted, as later draws depend on it
        # The draw itself goes last, in case the caller changes it.
        for name, plan in sorted(by_draw.pop(draw, []), key=lambda x: x[1].function is None):
            yield name, plan.make(values)
        del values


def _recorded(build: Callable[[], Mapping[str, Tensor]]) -> tuple[_Record, Mapping[str, Tensor]]:
    """Run `build` with placeholders for its matrices. Returns the record, and its result."""
    record = _Record()
    token = _record.set(record)
    try:
        # Under inference mode, a tensor would not count its changes.
        with torch.random.fork_rng(devices=[]), torch.device("cpu"), torch.inference_mode(False):
            before = torch.get_rng_state()
            tensors = build()
            require(
                torch.equal(before, torch.get_rng_state()),
                "a module draws starting weights by itself, as nn.Linear and torch.randn do; take "
                "them from input_weight or output_weight, in retro.model.weights",
            )
    finally:
        _record.reset(token)
    return record, tensors


def _layout(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype
