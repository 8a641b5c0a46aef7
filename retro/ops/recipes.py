"""Making a tensor again in the backward pass, from others that are kept for it anyway."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

_ATTRIBUTE = "_retro_recipe"


class Recipe(NamedTuple):
    make: Callable[..., Tensor]
    ingredients: tuple[Tensor | None, ...]


def with_recipe(x: Tensor, make: Callable[..., Tensor], *ingredients: Tensor | None) -> Tensor:
    """Note on `x` that it equals `make(*ingredients)`."""
    setattr(x, _ATTRIBUTE, (x._version, Recipe(make, ingredients)))
    return x


def recipe_of(x: Tensor) -> Recipe:
    """A tensor that has none, or that has been changed since, is its own ingredient."""
    version, recipe = getattr(x, _ATTRIBUTE, (None, None))
    return recipe if recipe and version == x._version else Recipe(lambda kept: kept, (x,))
