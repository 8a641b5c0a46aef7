"""The stack of blocks that both the encoder and the decoder are."""

from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from retro.attention.context import Context, CrossStates
from retro.config import LayerSpec, RetroConfig
from retro.model.block import Block
from retro.model.compiler import Compiler
from retro.parallel.groups import Groups

T = TypeVar("T")


class Stack(nn.ModuleList):
    """Blocks in order. A pipeline stage keeps only those `held`, under their own numbers."""

    def __init__(
        self,
        config: RetroConfig,
        specs: Iterable[LayerSpec],
        groups: Groups,
        held: Container[int] | None = None,
    ) -> None:
        super().__init__()
        for spec in specs:
            # Other stages' blocks are drawn and dropped, so that a seed gives one model.
            block = Block(config, spec, groups)
            if held is None or spec.index in held:
                self.add_module(str(spec.index), block)
        self.recomputes = config.activation_checkpointing
        self.compiler: Compiler | None = None

    def __iter__(self) -> Iterator[Block]:
        return cast(Iterator[Block], super().__iter__())

    def forward(self, x: Tensor, context: Context, cross_states: CrossStates | None) -> Tensor:
        """Run `x` [b, n, hidden] through every block."""
        for block in self:
            x = self.run(_whole, block, x, context, cross_states)
        return x

    def run_to_encoder(self, x: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        """Run as far as the first cross-attention. Returns the residual stream and its input."""
        *below, crossing = list(self)[: self._first_crossing() + 1]
        for block in below:
            x = self.run(_whole, block, x, context, None)
        return self.run(Block.begin, crossing, x, context)

    def run_from_encoder(
        self, x: Tensor, y: Tensor, context: Context, encoded: CrossStates | None
    ) -> Tensor:
        """Go on from what `run_to_encoder` has returned, to the end."""
        crossing, *above = list(self)[self._first_crossing() :]
        x = self.run(Block.finish, crossing, x, y, context, encoded)
        for block in above:
            x = self.run(_whole, block, x, context, encoded)
        return x

    def _first_crossing(self) -> int:
        return [block.cross_attention is not None for block in self].index(True)

    def run(self, part: Callable[..., T], block: nn.Module, *inputs: Any) -> T:
        """Call `part` of a `block`. In training, it may be compiled, or recomputed later."""
        if not self.training:
            return part(block, *inputs)
        if self.compiler is None or torch.compiler.is_compiling():
            return _run(part, self.recomputes, block, *inputs)
        return self.compiler.run(_run, part, self.recomputes, block, *inputs)


def _whole(block: nn.Module, *inputs: Any) -> Tensor:
    return block(*inputs)


def _run(part: Callable[..., T], recomputes: bool, *inputs: Any) -> T:
    return checkpoint(part, *inputs, use_reentrant=False) if recomputes else part(*inputs)
