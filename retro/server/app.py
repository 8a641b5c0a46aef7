"""The web application: the API, the page, and the routes for monitoring."""

import time
from collections.abc import AsyncIterator
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import anyio
from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from retro.errors import RetroError
from retro.server.async_engine import AsyncEngine
from retro.server.choices import Json
from retro.server.handler import CallHandler
from retro.server.protocol import ApiError
from retro.server.replies import Reply, json_response

_PAGE = {
    "/": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
}


async def _until_answered() -> AsyncIterator[ExitStack]:
    """Yield a stack that unwinds once the response has been sent, or its caller has gone."""
    with ExitStack() as stack:
        yield stack


Held = Annotated[ExitStack, Depends(_until_answered)]


class Routes:
    def __init__(self, engine: AsyncEngine, name: str) -> None:
        self._engine, self._handler, self._name = engine, CallHandler(engine), name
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
        core, config = self._engine.core, self._engine.core.model_config
        return {
            "id": name,
            "object": "model",
            "created": self._created,
            "owned_by": "retro",
            "max_model_len": min(config.trained_length, core.max_length),
            "sequence_length": config.sequence_length,
            "chat": self._handler.chat_encoder is not None,
            "retrieves": config.retrieves and core.input_processor.db is not None,
        }

    async def search(self, request: Request, held: Held) -> Response:
        call, body = held.enter_context(self._engine.open_call()), request.state.body
        return json_response(
            await self._engine.run_task(call, self._handler.search(call, body), len(body))
        )

    async def completions(self, request: Request, held: Held) -> Response:
        call, body = held.enter_context(self._engine.open_call()), request.state.body
        options = await self._engine.run_task(
            call, self._handler.completions(call, body), len(body)
        )
        return await Reply(self._name, self._engine, call, options).response()

    async def chat(self, request: Request, held: Held) -> Response:
        call, body = held.enter_context(self._engine.open_call()), request.state.body
        options = await self._engine.run_task(call, self._handler.chat(call, body), len(body))
        return await Reply(self._name, self._engine, call, options).response()


def make_app(engine: AsyncEngine, name: str) -> FastAPI:
    # FastAPI's own documentation pages load their scripts from elsewhere.
    app = FastAPI(openapi_url=None)
    app.include_router(Routes(engine, name).router)
    for kind in (ApiError, RetroError, HTTPException, Exception):
        app.add_exception_handler(kind, _error_response)

    # Read once, so that a request takes no file descriptor beside its connection's.
    files = {x: (Path(__file__).parent / "page" / x).read_bytes() for x, _ in _PAGE.values()}

    async def page(request: Request) -> Response:
        file, media_type = _PAGE[request.scope["path"]]
        return Response(files[file], media_type=media_type, headers=_PAGE_HEADERS)

    for path in _PAGE:
        app.add_route(path, page)

    one_thread = anyio.CapacityLimiter(1)  # a database that has changed takes a while to open

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        if engine.failure:
            raise ApiError(503, str(engine.failure))
        await anyio.to_thread.run_sync(engine.database, limiter=one_thread)
        return JSONResponse({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(engine.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return app


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, RetroError):
        error = ApiError(400, str(error))
    elif isinstance(error, HTTPException):
        message = f"{request.method} {request.scope['path']}: {error.detail}; the API is below /v1"
        error = ApiError(error.status_code, message)
    if not isinstance(error, ApiError):
        error = ApiError(500, "the server failed on this request; see its log")
    return error.response()
