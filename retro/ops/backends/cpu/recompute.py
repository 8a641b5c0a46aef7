"""Making a tensor again in the backward pass, from others that are kept for it anyway."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

_RECIPES = WeakTensorKeyDictionary()  # not an attribute, which `torch.save` would keep


class Recipe(NamedTuple):
    make: Callable[..., Tensor]
    ingredients: tuple[Tensor | None, ...]


def with_recipe(x: Tensor, make: Callable[..., Tensor], *ingredients: Tensor | None) -> Tensor:
    """Note on `x` that it equals `make(*ingredients)`."""
    _RECIPES[x] = x._version, Recipe(make, ingredients)
    return x


def recipe_of(x: Tensor) -> Recipe:
    """A tensor that has none, or that has been changed since, is its own ingredient."""
    version, recipe = _RECIPES.get(x, (None, None))
    return recipe if recipe and version == x._version else Recipe(lambda kept: kept, (x,))
