"""Making a tensor again in the backward pass, from others that are kept for it anyway."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

_RECOMPUTES = WeakTensorKeyDictionary()  # not an attribute, which `torch.save` would keep


class Recompute(NamedTuple):
    make: Callable[..., Tensor]
    inputs: tuple[Tensor | None, ...]


def recomputable(x: Tensor, make: Callable[..., Tensor], *inputs: Tensor | None) -> Tensor:
    """Note on `x` that it equals `make(*inputs)`."""
    _RECOMPUTES[x] = x._version, Recompute(make, inputs)
    return x


def recompute_of(x: Tensor) -> Recompute:
    """Return how to make `x` again. Without a note, or once it is changed, it must be kept."""
    version, recompute = _RECOMPUTES.get(x, (None, None))
    return recompute if recompute and version == x._version else Recompute(lambda kept: kept, (x,))
