"""A job's response: one JSON object, or a stream of events."""

import time
import uuid
from collections.abc import AsyncIterator, Iterable, Iterator
from typing import Any

from pydantic_core import to_json
from starlette.responses import Response, StreamingResponse

from retro.inference.request import Completion
from retro.server.async_engine import AsyncEngine, Call
from retro.server.choices import ChatChoice, Json
from retro.server.handler import ReplyOptions
from retro.server.protocol import ApiError
from retro.server.tasks import Resumable, T

ENTRIES_AT_ONCE = 64  # scored tokens, or chunks with their passages

EVENT_BYTES = 64_000  # aiohttp reads no line much longer
_ENTRY_COST = 32  # as for `Chore`
_LINE_ENDS = {end.encode(): rb"\u%04x" % ord(end) for end in "\x85\u2028\u2029"}  # to some clients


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


def json_response(value: Json) -> Response:
    return Response(to_json(value), media_type="application/json")


class Reply:
    def __init__(self, model: str, engine: AsyncEngine, call: Call, options: ReplyOptions) -> None:
        self._engine, self._call, self._options = engine, call, options
        prefix, kind = "cmpl", "text_completion"
        if isinstance(options.choices[0], ChatChoice):
            prefix, kind = "chatcmpl", "chat.completion" + ".chunk" * call.streams
        name = f"{prefix}-{uuid.uuid4().hex}"
        self._head = {"id": name, "object": kind, "created": int(time.time()), "model": model}

    async def response(self) -> Response:
        if self._call.streams:
            headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
            return StreamingResponse(self._stream(), 200, headers, "text/event-stream")
        parts = {index: part async for index, part in self._call.parts()}
        return await self._formatted(self._whole(parts), parts.values())

    async def _stream(self) -> AsyncIterator[bytes]:
        try:
            async for index, part in self._call.parts():
                for event in await self._formatted(self._events(index, part), [part]):
                    yield event
        except ApiError as error:
            yield _event(error.body())
            return
        if self._options.streams_usage:
            yield _event(self._object([]) | {"usage": self._usage()})
        yield b"data: [DONE]\n\n"

    async def _formatted(self, work: Resumable[T], parts: Iterable[Completion]) -> T:
        """Do `work` here if `parts` are short, and else as a chore, to keep the event loop free."""
        entries = sum(1 + len(x.prompt_logprobs) + len(x.logprobs) + len(x.sources) for x in parts)
        if entries > ENTRIES_AT_ONCE:
            return await self._engine.run_task(self._call, work, _ENTRY_COST * entries)
        try:
            while True:
                next(work)
        except StopIteration as end:
            result: T = end.value
            return result

    def _whole(self, parts: dict[int, Completion]) -> Resumable[Response]:
        choices = []
        for index, choice in enumerate(self._options.choices):
            formatted = (choice.format(index, x, streams=False) for x in slices(parts[index]))
            choices.append(next(formatted))
            yield None
            for more in formatted:
                extend(choices[-1], more)
                yield None
        return json_response(self._object(choices) | {"usage": self._usage()})

    def _events(self, index: int, part: Completion) -> Resumable[list[bytes]]:
        events: list[bytes] = []
        for short in slices(part):
            events += self._fitted(self._options.choices[index].format(index, short, streams=True))
            yield None
        return events

    def _fitted(self, choice: Json) -> Iterator[bytes]:
        """Yield `choice` as one event, or as several if that would be too long."""
        event = _event(self._object([choice]))
        if len(event) <= EVENT_BYTES or not is_divisible(choice):
            yield event
            return
        for half in halves(choice):
            yield from self._fitted(half)

    def _object(self, choices: list[Json]) -> Json:
        """Return the object for `choices`. The `sources` at its top are the first choice's."""
        sources = choices[0]["sources"] if choices and not choices[0]["index"] else []
        return {**self._head, "choices": choices, "sources": sources}

    def _usage(self) -> Json:
        choices = self._options.choices
        prompts = [choice.request.prompt for choice in choices[:: self._options.n]]
        given = sum(len(prompt.tokens) - prompt.num_added_tokens for prompt in prompts)
        new = sum(choice.new_tokens for choice in choices)
        return {"prompt_tokens": given, "completion_tokens": new, "total_tokens": given + new}


def _event(value: Json) -> bytes:
    line = to_json(value)
    for end, escaped in _LINE_ENDS.items():
        line = line.replace(end, escaped)
    return b"data: " + line + b"\n\n"
