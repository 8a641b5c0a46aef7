"""The web application: the API, the page, and the routes for monitoring."""

import time
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Annotated

import anyio
from fastapi import APIRouter, Depends, FastAPI, Response
from fastapi import Request as HttpRequest
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from retro.errors import RetroError
from retro.server.async_engine import AsyncEngine, Call
from retro.server.handler import CallHandler
from retro.server.protocol import ApiError, Json
from retro.server.replies import json_response
from retro.server.tasks import Resumable, T

_PAGE_FILES = {
    "/": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    **{
        f"/{name}": (name, "text/javascript")
        for name in ("page.js", "api.js", "ask.js", "complete.js", "dom.js", "passage.js")
    },
}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
}


def make_app(engine: AsyncEngine, model_name: str) -> FastAPI:
    """Build the application. It expects `RequestMiddleware` to have read each request's body."""
    # FastAPI's own documentation pages load their scripts from elsewhere.
    app = FastAPI(openapi_url=None)
    app.include_router(_api_router(engine, model_name))
    _add_page(app)
    _add_monitoring(app, engine)
    for kind in (ApiError, RetroError, HTTPException, Exception):
        app.add_exception_handler(kind, _error_response)
    return app


def _api_router(engine: AsyncEngine, model_name: str) -> APIRouter:
    router, handler = APIRouter(prefix="/v1"), CallHandler(engine, model_name)
    model_config = engine.core.model_config
    model_card: Json = {
        "id": model_name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "retro",
        "max_model_len": min(model_config.trained_length, engine.core.max_length),
        "sequence_length": model_config.sequence_length,
        "chat": handler.can_chat,
        "can_think": handler.can_think,
        "thinks_by_default": handler.thinks_by_default,
        "searches": engine.core.input_processor.db is not None,
        "retrieves": engine.core.input_processor.can_search,
    }

    async def open_call() -> AsyncIterator[Call]:
        """Yield a call, which is closed once its response has been sent or its client has gone."""
        with engine.open_call() as call:
            yield call

    async def handle(
        method: Callable[[Call, bytes], Resumable[T]], call: Call, request: HttpRequest
    ) -> T:
        body = request.state.body
        return await engine.run_task(call, method(call, body), cost=len(body))

    @router.get("/models")
    async def models() -> Json:
        return {"object": "list", "data": [model_card]}

    @router.get("/models/{name:path}")
    async def model(name: str) -> Json:
        if name != model_name:
            raise ApiError(404, f"there is no such model; this one is {model_name}", "model")
        return model_card

    @router.post("/completions")
    async def completions(
        request: HttpRequest, call: Annotated[Call, Depends(open_call)]
    ) -> Response:
        reply = await handle(handler.completions, call, request)
        return await reply.response()

    @router.post("/chat/completions")
    async def chat(request: HttpRequest, call: Annotated[Call, Depends(open_call)]) -> Response:
        reply = await handle(handler.chat, call, request)
        return await reply.response()

    @router.post("/search")
    async def search(request: HttpRequest, call: Annotated[Call, Depends(open_call)]) -> Response:
        return json_response(await handle(handler.search, call, request))

    @router.post("/document")
    async def document(request: HttpRequest, call: Annotated[Call, Depends(open_call)]) -> Response:
        return json_response(await handle(handler.document, call, request))

    return router


def _add_page(app: FastAPI) -> None:
    # Read once, so that a request takes no file descriptor beside its connection's.
    folder = Path(__file__).parent / "page"
    contents = {name: (folder / name).read_bytes() for name, _ in _PAGE_FILES.values()}

    async def page(request: HttpRequest) -> Response:
        name, media_type = _PAGE_FILES[request.scope["path"]]
        return Response(contents[name], media_type=media_type, headers=_PAGE_HEADERS)

    for path in _PAGE_FILES:
        app.add_route(path, page)


def _add_monitoring(app: FastAPI, engine: AsyncEngine) -> None:
    one_thread = anyio.CapacityLimiter(1)

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        if engine.failure:
            raise ApiError(503, str(engine.failure))
        # Not in the event loop, as a database that has changed takes a while to open.
        await anyio.to_thread.run_sync(engine.database, limiter=one_thread)
        return JSONResponse({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(engine.metrics.registry), media_type=CONTENT_TYPE_LATEST)


async def _error_response(request: HttpRequest, error: Exception) -> Response:
    if isinstance(error, RetroError):
        error = ApiError(400, str(error))
    elif isinstance(error, HTTPException):
        message = f"{request.method} {request.scope['path']}: {error.detail}; the API is below /v1"
        error = ApiError(error.status_code, message)
    if not isinstance(error, ApiError):
        error = ApiError(500, "the server failed on this request; see its log")
    return error.response()
