"""What every HTTP call passes through before it reaches a route."""

import asyncio
import hmac
import ipaddress
from collections.abc import Callable
from dataclasses import dataclass

import anyio
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from retro.server.errors import ApiError

UNREAD_SECONDS = 60  # after which a caller who takes no more of a response counts as gone


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower().rstrip(".").rpartition(".")[2] == "localhost"


@dataclass(frozen=True)
class Gate:
    """Checks the caller and the body's size, and cancels a route whose caller has gone."""

    app: ASGIApp
    api_key: str | None
    is_local: bool
    max_body_bytes: int
    count: Callable[[int], None]  # is told each response's status

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def counting(message: Message) -> None:
            if message["type"] == "http.response.start":
                self.count(message["status"])
            await send(message)

        request = Request(scope, receive)
        try:
            self._check_caller(request)
            request.state.body = await self._read(request)
        except ApiError as error:
            return await error.response()(scope, receive, counting)
        except ClientDisconnect:
            return None

        async def silence() -> Message:
            return await asyncio.Future()

        async with anyio.create_task_group() as tasks:

            async def watch() -> None:
                await receive()  # after the body, nothing comes but the end of the connection
                tasks.cancel_scope.cancel()

            async def impatiently(message: Message) -> None:
                with anyio.move_on_after(UNREAD_SECONDS) as waiting:
                    await counting(message)
                if waiting.cancelled_caught:  # it would hold its places in the queue for ever
                    tasks.cancel_scope.cancel()

            tasks.start_soon(watch)
            await self.app(scope, silence, impatiently)
            tasks.cancel_scope.cancel()

    def _check_caller(self, request: Request) -> None:
        if self.api_key is None:
            # Or any web page could point a name of its own at this machine, and read the database.
            if self.is_local and not is_loopback(request.url.hostname or ""):
                raise ApiError(
                    403,
                    "this server answers only as localhost; behind a proxy, set RETRO_API_KEY",
                )
        elif request.scope["path"].startswith("/v1"):
            scheme, _, key = request.headers.get("authorization", "").partition(" ")
            matches = hmac.compare_digest(key.strip().encode("latin-1"), self.api_key.encode())
            if not (matches and scheme.lower() == "bearer"):
                raise ApiError(
                    401, "the API key is missing or wrong; send Authorization: Bearer KEY"
                )

    async def _read(self, request: Request) -> bytes:
        too_large = ApiError(413, f"the body is over {self.max_body_bytes:,} bytes; send less")
        if int(request.headers.get("content-length", 0)) > self.max_body_bytes:
            raise too_large
        body = bytearray()
        async for piece in request.stream():
            body += piece
            if len(body) > self.max_body_bytes:
                raise too_large
        return bytes(body)
