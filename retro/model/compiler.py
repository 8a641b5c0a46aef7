"""Running a model's layers as compiled graphs."""

import logging
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import torch

from retro.errors import one_line

log = logging.getLogger(__name__)

T = TypeVar("T")


class Compiler:
    """A caller of `torch.compile`, which compiles each kind of layer once.

    If it `falls_back`, a failure costs only a warning.
    """

    def __init__(self, falls_back: bool = False) -> None:
        self._falls_back, self._has_failed = falls_back, False

    def run(self, function: Callable[..., T], *inputs: Any) -> T:
        """Return `function(*inputs)`, from its graph where it has one."""
        if self._has_failed:
            return function(*inputs)
        try:
            return _run_compiled(function, *inputs)
        except torch._dynamo.exc.TorchDynamoException as error:  # before any of the graph has run
            if not self._falls_back:
                raise
            self._has_failed = True
            log.warning(
                "Compiling failed (%s), so training goes on without. compile=false silences this.",
                one_line(error),
            )
            return function(*inputs)


def _run_compiled(function: Callable[..., T], *inputs: Any) -> T:
    try:
        result: T = _compiled(function)(*inputs)
    except torch._dynamo.exc.FailOnRecompileLimitHit:
        torch.compiler.reset()  # the graphs of this process's earlier runs count towards the limit
        result = _compiled(function)(*inputs)
    return result


@cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    # Every kind of layer counts as a recompilation. DDP would cut graphs up to overlap its
    # all-reduces with them, which it can do between layers anyway.
    tracing = torch._dynamo.config.patch(recompile_limit=256, optimize_ddp=False)
    # A failure in the midst of a backward pass would be too late to fall back.
    lowering = torch._functorch.config.patch(force_non_lazy_backward_lowering=True)
    return tracing(lowering(torch.compile(function, fullgraph=True, dynamic=False)))
