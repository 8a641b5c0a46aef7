"""A job's response: one JSON object, or a stream of events."""

import json
import time
import uuid
from collections.abc import AsyncIterator, Sequence

from starlette.concurrency import run_in_threadpool
from starlette.responses import JSONResponse, Response, StreamingResponse

from retro.inference.sequence import Completion
from retro.server.choices import ChatChoice, Choice, Json
from retro.server.errors import ApiError
from retro.server.protocol import Generation
from retro.server.service import Job


class Reply:
    def __init__(self, model: str, body: Generation, choices: Sequence[Choice]) -> None:
        self._body, self._choices = body, choices
        prefix, kind = "cmpl", "text_completion"
        if isinstance(choices[0], ChatChoice):
            prefix, kind = "chatcmpl", "chat.completion" + ".chunk" * body.stream
        name = f"{prefix}-{uuid.uuid4().hex}"
        self._head = {"id": name, "object": kind, "created": int(time.time()), "model": model}

    async def of(self, job: Job) -> Response:
        if self._body.stream:
            headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
            return StreamingResponse(self._events(job), 200, headers, "text/event-stream")
        parts = {index: part async for index, part in job.parts()}
        return await run_in_threadpool(self._whole, parts)

    def _whole(self, parts: dict[int, Completion]) -> Response:
        choices = [choice.format(n, parts[n], False) for n, choice in enumerate(self._choices)]
        return JSONResponse(self._object(choices) | {"usage": self._usage()})

    async def _events(self, job: Job) -> AsyncIterator[str]:
        try:
            async for index, part in job.parts():
                is_large = part.prompt_logprobs or len(part.sources) > 1  # as a prompt can be
                yield (
                    await run_in_threadpool(self._part, index, part)
                    if is_large
                    else self._part(index, part)
                )
        except ApiError as error:
            yield _event(error.body())
            return
        if self._body.stream_options.include_usage:
            yield _event(self._object([]) | {"usage": self._usage()})
        yield "data: [DONE]\n\n"

    def _part(self, index: int, part: Completion) -> str:
        return _event(self._object([self._choices[index].format(index, part, True)]))

    def _object(self, choices: list[Json]) -> Json:
        """The `sources` at the top are the first choice's."""
        sources = choices[0]["sources"] if choices and not choices[0]["index"] else []
        return {**self._head, "choices": choices, "sources": sources}

    def _usage(self) -> Json:
        prompts = [choice.request.prompt for choice in self._choices[:: self._body.n]]
        given = sum(len(prompt.tokens) - prompt.lead for prompt in prompts)
        new = sum(choice.new_tokens for choice in self._choices)
        return {"prompt_tokens": given, "completion_tokens": new, "total_tokens": given + new}


def _event(value: Json) -> str:
    return f"data: {json.dumps(value)}\n\n"
