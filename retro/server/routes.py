"""The routes below `/v1`."""

import time
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack
from typing import Annotated

from fastapi import APIRouter, Depends, Request, Response
from starlette.concurrency import run_in_threadpool

from retro.inference.prompts import Text
from retro.server.choices import ChatChoice, Choice, Json, TextChoice, passage_json
from retro.server.errors import ApiError
from retro.server.protocol import Chat, Completions, Search
from retro.server.replies import Reply
from retro.server.service import Service
from retro.tokenizer.chat import ChatEncoder

_MAX_CALL_TOKENS = 1 << 18  # unless the cache is larger


async def _until_answered() -> AsyncIterator[ExitStack]:
    """It unwinds once the response has been sent, or its caller has gone."""
    with ExitStack() as stack:
        yield stack


Call = Annotated[ExitStack, Depends(_until_answered)]


class Routes:
    def __init__(self, service: Service, name: str) -> None:
        self._service, self._batcher, self._name = service, service.batcher, name
        self._tokenizer = tokenizer = service.batcher.reader.tokenizer
        self._chat = ChatEncoder(tokenizer) if tokenizer and tokenizer.chat else None
        self._created = int(time.time())
        self.router = router = APIRouter(prefix="/v1")
        router.get("/models")(self.models)
        router.get("/models/{name:path}")(self.model)
        router.post("/completions")(self.completions)
        router.post("/chat/completions")(self.chat)
        router.post("/search")(self.search)

    async def models(self) -> Json:
        return {"object": "list", "data": [await self.model(self._name)]}

    async def model(self, name: str) -> Json:
        if name != self._name:
            raise ApiError(404, f"there is no such model; this one is {self._name}", "model")
        limits = self._batcher.max_length, self._batcher.config.max_length
        own = {"max_model_len": min(filter(None, limits)), "chat": self._chat is not None}
        own["sequence_length"] = self._batcher.config.sequence_length
        return {"id": name, "object": "model", "created": self._created, "owned_by": "retro", **own}

    async def search(self, request: Request, call: Call) -> Json:
        body, db = Search.parse(request.state.body), self._batcher.reader.db
        if db is None:
            raise ApiError(400, "there is no database; start the server with --db")
        call.enter_context(self._service.job(1))
        found = await run_in_threadpool(
            db.search, body.query, body.k, document_prefixes=body.document_prefixes
        )
        return {"object": "list", "data": [passage_json(passage) for passage in found]}

    async def completions(self, request: Request, call: Call) -> Response:
        body = await run_in_threadpool(Completions.parse, request.state.body)
        prompts = body.prompts
        return await self._answer(
            call, body, len(prompts), lambda: self._choices(TextChoice, body, prompts)
        )

    async def chat(self, request: Request, call: Call) -> Response:
        body, chat = await run_in_threadpool(Chat.parse, request.state.body), self._chat
        if chat is None:
            raise ApiError(400, "this model's tokenizer has no chat template; use /v1/completions")
        messages = (message.for_template() for message in body.messages)
        return await self._answer(
            call, body, 1, lambda: self._choices(ChatChoice, body, [chat.encode(messages)])
        )

    def _choices(
        self, kind: type[Choice], body: Completions | Chat, prompts: list[Text]
    ) -> list[Choice]:
        batcher, tokenizer = self._batcher, self._tokenizer
        contexts = body.contexts and [batcher.reader.encode(x, "context") for x in body.contexts]
        limit = max(_MAX_CALL_TOKENS, batcher.max_length)
        tokens = len(prompts) * sum(map(len, contexts or []))
        choices = []
        for given in prompts:
            prompt = batcher.reader.read(given, body.align, contexts, body.document_prefixes)
            if (tokens := tokens + body.n * len(prompt.tokens)) > limit:
                raise ApiError(
                    400,
                    f"the choices' prompts and contexts have over {limit:,} tokens; split the call",
                )
            room = batcher.max_length - len(prompt.tokens)
            requests = [batcher.request(prompt, body.params(n, room)) for n in range(body.n)]
            text = given if isinstance(given, str) else tokenizer.decode(given) if tokenizer else ""
            choices += [kind(request, tokenizer, text, body.echo) for request in requests]
        return choices

    async def _answer(
        self,
        call: ExitStack,
        body: Completions | Chat,
        prompts: int,
        prepare: Callable[[], list[Choice]],
    ) -> Response:
        job = call.enter_context(self._service.job(prompts * body.n))
        choices = await run_in_threadpool(prepare)  # tokenizing would hold up other streams
        self._service.start(job, [choice.request for choice in choices], body.stream)
        return await Reply(self._name, body, choices).of(job)
