"""The routes below `/v1`."""

import time
from collections.abc import AsyncIterator
from contextlib import ExitStack
from typing import Annotated

from fastapi import APIRouter, Depends, Request, Response

from retro.server.choices import Json
from retro.server.errors import ApiError
from retro.server.intake import Intake
from retro.server.replies import Reply, json_response
from retro.server.service import Service


async def _until_answered() -> AsyncIterator[ExitStack]:
    """Yield a stack that unwinds once the response has been sent, or its caller has gone."""
    with ExitStack() as stack:
        yield stack


Held = Annotated[ExitStack, Depends(_until_answered)]


class Routes:
    def __init__(self, service: Service, name: str) -> None:
        self._service, self._intake, self._name = service, Intake(service), name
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
        batcher, config = self._service.batcher, self._service.batcher.config
        return {
            "id": name,
            "object": "model",
            "created": self._created,
            "owned_by": "retro",
            "max_model_len": min(config.trained_length, batcher.max_length),
            "sequence_length": config.sequence_length,
            "chat": self._intake.chat_encoder is not None,
            "retrieves": config.retrieves and batcher.reader.db is not None,
        }

    async def search(self, request: Request, held: Held) -> Response:
        job, body = held.enter_context(self._service.job()), request.state.body
        return json_response(await self._service.do(job, self._intake.search(job, body), len(body)))

    async def completions(self, request: Request, held: Held) -> Response:
        job, body = held.enter_context(self._service.job()), request.state.body
        call = await self._service.do(job, self._intake.completions(job, body), len(body))
        return await Reply(self._name, self._service, job, call).response()

    async def chat(self, request: Request, held: Held) -> Response:
        job, body = held.enter_context(self._service.job()), request.state.body
        call = await self._service.do(job, self._intake.chat(job, body), len(body))
        return await Reply(self._name, self._service, job, call).response()
