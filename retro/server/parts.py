"""Cutting a long completion into parts that each take little time or room, and joining them."""

from collections.abc import Iterator
from typing import Any

from retro.inference.sequence import Completion
from retro.server.choices import Json

ENTRIES_AT_ONCE = 64  # scored tokens, or chunks with their passages


def slices(part: Completion) -> Iterator[Completion]:
    """Yield `part` with a few of its scores and sources at a time. The last has all the rest."""
    scores, step = part.prompt_logprobs + part.logprobs, ENTRIES_AT_ONCE
    *starts, last = range(0, max(len(scores), len(part.sources), 1), step)
    for start in starts:
        own = slice(start, start + step)
        yield Completion("", [], None, part.sources[own], scores[own])
    yield Completion(
        part.text, part.token_ids, part.finish_reason, part.sources[last:], scores[last:]
    )


def extend(choice: Json, more: Json) -> None:
    """Add to a formatted `choice` the part that follows it."""
    for name, value in more.items():
        if isinstance(value, dict):
            extend(choice[name], value)
        elif name == "finish_reason":
            choice[name] = value
        elif isinstance(value, str | list):
            choice[name] += value


def halves(choice: Json) -> tuple[Json, Json]:
    """Return two parts that `extend` would join into `choice`."""
    first: dict[str, Any] = {}
    second: dict[str, Any] = {}
    for name, value in choice.items():
        if isinstance(value, dict):
            first[name], second[name] = halves(value)
        elif name == "finish_reason":
            first[name], second[name] = None, value
        elif name == "role":
            first[name] = value
        elif isinstance(value, str | list):
            first[name], second[name] = value[: len(value) // 2], value[len(value) // 2 :]
        else:
            first[name] = second[name] = value
    return first, second


def is_divisible(choice: Json) -> bool:
    """Return whether `halves` would make both parts smaller than `choice`."""
    return any(
        is_divisible(value) if isinstance(value, dict) else len(value) > 1
        for name, value in choice.items()
        if isinstance(value, dict | str | list) and name not in ("finish_reason", "role")
    )
