"""The web application: the API, the page, and the routes for monitoring."""

from pathlib import Path

import anyio
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from retro.errors import RetroError
from retro.server.errors import ApiError
from retro.server.routes import Routes
from retro.server.service import Service

_PAGE = {
    "/": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
}


def make_app(service: Service, name: str) -> FastAPI:
    # FastAPI's own documentation pages load their scripts from elsewhere.
    app = FastAPI(openapi_url=None)
    app.include_router(Routes(service, name).router)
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
        if service.failure:
            raise ApiError(503, str(service.failure))
        await anyio.to_thread.run_sync(service.database, limiter=one_thread)
        return JSONResponse({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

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
