"""A call's response: one JSON object, or a stream of server-sent events."""

import dataclasses
import time
import uuid
from collections.abc import AsyncIterator, Iterable, Iterator

from pydantic_core import to_json
from starlette.responses import Response, StreamingResponse

from retro.inference.request import Completion
from retro.server.async_engine import AsyncEngine, Call
from retro.server.choices import Choice
from retro.server.protocol import ApiError, ChatCompletionBody, GenerationBody, Json
from retro.server.tasks import Resumable, T

_MAX_EVENT_BYTES = 64_000  # aiohttp reads no line much longer
# An entry is a scored token, or a chunk with its passages. This many are formatted without a pause.
_ENTRIES_AT_ONCE = 64
_ENTRY_COST = 32  # in the unit of `Task.cost`
# JSON leaves these unescaped, but some clients take them for the end of a line.
_LINE_ENDS = {end.encode(): rb"\u%04x" % ord(end) for end in "\x85\u2028\u2029"}


def json_response(value: Json) -> Response:
    return Response(to_json(value), media_type="application/json")


class Reply:
    """Turns the outputs of a call's requests into its HTTP response."""

    def __init__(
        self,
        engine: AsyncEngine,
        call: Call,
        model_name: str,
        body: GenerationBody,
        choices: list[Choice],
    ) -> None:
        self._engine = engine
        self._call = call
        self._choices = choices
        self._choices_per_prompt = body.n
        self._streams_usage = body.stream_options.include_usage
        if not isinstance(body, ChatCompletionBody):
            id_prefix, kind = "cmpl", "text_completion"
        elif body.stream:
            id_prefix, kind = "chatcmpl", "chat.completion.chunk"
        else:
            id_prefix, kind = "chatcmpl", "chat.completion"
        self._repeated = ["sources"]
        if isinstance(body, ChatCompletionBody):
            self._repeated += ["passages", "citations"]
        self._common_fields = {
            "id": f"{id_prefix}-{uuid.uuid4().hex}",
            "object": kind,
            "created": int(time.time()),
            "model": model_name,
        }

    async def response(self) -> Response:
        """Return a stream at once, or else the whole response once every choice has finished."""
        if self._call.streams:
            headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
            return StreamingResponse(self._stream(), 200, headers, "text/event-stream")
        outputs = {index: output async for index, output in self._call.outputs()}
        return await self._run(self._format_response(outputs), outputs.values())

    async def _stream(self) -> AsyncIterator[bytes]:
        try:
            async for index, delta in self._call.outputs():
                for event in await self._run(self._format_events(index, delta), [delta]):
                    yield event
        except ApiError as error:
            yield _event(error.body())
            return
        if self._streams_usage:
            yield _event(self._wrap([]) | {"usage": self._usage()})
        yield b"data: [DONE]\n\n"

    async def _run(self, formatting: Resumable[T], outputs: Iterable[Completion]) -> T:
        """Format short `outputs` here, and long ones as a task, to keep the event loop free."""
        num_entries = sum(
            1 + len(output.prompt_logprobs) + len(output.logprobs) + len(output.sources)
            for output in outputs
        )
        if num_entries > _ENTRIES_AT_ONCE:
            return await self._engine.run_task(self._call, formatting, _ENTRY_COST * num_entries)
        try:
            while True:
                next(formatting)
        except StopIteration as end:
            result: T = end.value
            return result

    def _format_response(self, outputs: dict[int, Completion]) -> Resumable[Response]:
        formatted = []
        for index, choice in enumerate(self._choices):
            slices = _slices(outputs[index])
            formatted.append(choice.format(index, next(slices), streams=False))
            yield None
            for delta in slices:
                _extend(formatted[-1], choice.format(index, delta, streams=False))
                yield None
        return json_response(self._wrap(formatted) | {"usage": self._usage()})

    def _format_events(self, index: int, output: Completion) -> Resumable[list[bytes]]:
        events: list[bytes] = []
        for delta in _slices(output):
            events += self._short_events(self._choices[index].format(index, delta, streams=True))
            yield None
        return events

    def _short_events(self, choice: Json) -> Iterator[bytes]:
        """Yield `choice` as one event, or as several if that would be too long."""
        event = _event(self._wrap([choice]))
        if len(event) <= _MAX_EVENT_BYTES or not _is_divisible(choice):
            yield event
            return
        for half in _halves(choice):
            yield from self._short_events(half)

    def _wrap(self, choices: list[Json]) -> Json:
        """Return the object that holds `choices`. It repeats the lists of passages of choice 0."""
        is_first = choices and choices[0]["index"] == 0
        repeated: Json = {name: choices[0][name] if is_first else [] for name in self._repeated}
        return {**self._common_fields, "choices": choices, **repeated}

    def _usage(self) -> Json:
        prompts = [choice.request.prompt for choice in self._choices[:: self._choices_per_prompt]]
        prompt_tokens = sum(prompt.num_given_tokens for prompt in prompts)
        completion_tokens = sum(choice.num_new_tokens for choice in self._choices)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
        }


def _event(value: Json) -> bytes:
    line = to_json(value)
    for end, escaped in _LINE_ENDS.items():
        line = line.replace(end, escaped)
    return b"data: " + line + b"\n\n"


def _slices(output: Completion) -> Iterator[Completion]:
    """Yield `output` with a few of its scores and sources at a time. The last has all the rest."""
    logprobs = output.prompt_logprobs + output.logprobs
    *starts, last = range(0, max(len(logprobs), len(output.sources), 1), _ENTRIES_AT_ONCE)
    for start in starts:
        end = start + _ENTRIES_AT_ONCE
        yield Completion("", [], None, output.sources[start:end], logprobs[start:end])
    yield dataclasses.replace(
        output, sources=output.sources[last:], logprobs=logprobs[last:], prompt_logprobs=[]
    )


def _extend(choice: Json, delta: Json) -> None:
    """Append to a formatted `choice` the formatted `delta` that follows it."""
    for name, value in delta.items():
        if isinstance(value, dict):
            _extend(choice[name], value)
        elif name == "finish_reason" or choice[name] is None:
            choice[name] = value
        elif isinstance(value, str | list):
            choice[name] += value


def _halves(choice: Json) -> tuple[Json, Json]:
    """Return two deltas that `_extend` would join into `choice`."""
    first: Json = {}
    second: Json = {}
    for name, value in choice.items():
        if isinstance(value, dict):
            first[name], second[name] = _halves(value)
        elif name == "finish_reason":
            first[name], second[name] = None, value
        elif name == "role":
            first[name] = value
        elif isinstance(value, str | list):
            first[name], second[name] = value[: len(value) // 2], value[len(value) // 2 :]
        else:
            first[name] = second[name] = value
    return first, second


def _is_divisible(choice: Json) -> bool:
    """Return whether `_halves` would make both deltas smaller than `choice`."""
    for name, value in choice.items():
        if name in ("finish_reason", "role"):
            continue
        if isinstance(value, dict) and _is_divisible(value):
            return True
        if isinstance(value, str | list) and len(value) > 1:
            return True
    return False
