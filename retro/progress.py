"""Progress bars, on standard error."""

import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


def progress(title: str, items: Iterable[Any] | None = None, **options: Any) -> "tqdm[Any]":
    """Return a bar that appears only once the work takes a while, and updates rarely in a log."""
    interval = 0.2 if sys.stderr.isatty() else 15
    defaults: dict[str, Any] = {
        "delay": max(2, interval),
        "mininterval": interval,
        "dynamic_ncols": True,
    }
    return tqdm(items, title, **(defaults | options))
