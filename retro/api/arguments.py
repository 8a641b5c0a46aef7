"""Checks of the arguments that several workflows share."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

from retro.corpus.inputs import ReadingOptions
from retro.errors import require_known


def check_keywords(function: Callable[..., Any], keywords: Iterable[str]) -> None:
    """Refuse any of the extra `keywords` given to `function` that is no option for reading."""
    named = inspect.signature(function).parameters.keys() - {"reading"}
    otherwise = None
    if "overrides" in named:
        otherwise = "settings go in `overrides`, as in {'trainer.max_steps': 100}"
    require_known(keywords, named | ReadingOptions.__optional_keys__, otherwise=otherwise)
