"""What every HTTP call passes through before it reaches a route."""

import asyncio
import hmac
import ipaddress
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass

import anyio
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from retro.server.connections import Connection
from retro.server.protocol import ApiError
from retro.server.quota import Quota, Reservation

UNREAD_SECONDS = 60
_SLOWEST_READER = 100_000  # bytes a second
_SENT_AT_ONCE = 1 << 16  # bytes
_SMALL_BODY = 1 << 14  # bytes, of which the limit on connections lets few be held


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower().rstrip(".").rpartition(".")[2] == "localhost"


class _Sender:
    """Sends a response in parts, and drops a caller who falls behind the slowest reader."""

    def __init__(self, send: Send, connection: Connection, count: Callable[[int], None]) -> None:
        self._send, self._connection, self._count = send, connection, count
        self._patience: float = UNREAD_SECONDS

    async def __call__(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._count(message["status"])
            return await self._send_in_time(message)
        body, has_more = message.get("body", b""), message.get("more_body", False)
        for start in range(0, len(body) or 1, _SENT_AT_ONCE):
            if start or has_more:
                await asyncio.sleep(0)  # sending lets no other call run until the socket is full
            end = start + _SENT_AT_ONCE
            part = {"body": body[start:end], "more_body": has_more or end < len(body)}
            await self._send_in_time({**message, **part})

    async def _send_in_time(self, message: Message) -> None:
        started = time.monotonic()
        deadline = asyncio.get_running_loop().call_later(self._patience, self._connection.drop)
        try:
            await self._send(message)
        finally:
            deadline.cancel()
        earned = len(message.get("body", b"")) / _SLOWEST_READER
        self._patience = min(UNREAD_SECONDS, self._patience + earned - time.monotonic() + started)


@dataclass(frozen=True)
class RequestMiddleware:
    """Checks the caller and the body's size, and cancels a route whose caller has gone."""

    app: ASGIApp
    api_key: str | None
    is_local: bool
    max_body_bytes: int
    bodies: Quota
    count: Callable[[int], None]  # is told each response's status

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        connection: Connection = request.state.connection
        send = _Sender(send, connection, self.count)
        with ExitStack() as held:
            try:
                self._check_caller(request)
                request.state.body = await self._read(request, held)
            except ApiError as error:
                with connection.answering():
                    return await error.response()(scope, receive, send)
            except ClientDisconnect:
                return None
            with connection.answering():
                await _while_connected(self.app, scope, receive, send)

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

    async def _read(self, request: Request, held: ExitStack) -> bytes:
        """Return the body. Room for a large one stays claimed as long as `held`."""
        too_large = ApiError(413, f"the body is over {self.max_body_bytes:,} bytes; send less")
        declared = int(request.headers.get("content-length", 0))
        if declared > self.max_body_bytes:
            raise too_large
        body, room = bytearray(), _SMALL_BODY
        async for piece in request.stream():
            body += piece
            if len(body) > self.max_body_bytes:
                raise too_large
            if len(body) > room:
                room = declared if declared >= len(body) else self.max_body_bytes
                self.bodies.reserve(reservation := Reservation(room.bit_length(), 1, room))
                held.callback(self.bodies.release, reservation)
        return bytes(body)


async def _while_connected(app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
    """Run `app` on a request whose body has been read, until it ends or its caller goes."""

    async def silence() -> Message:
        return await asyncio.Future()

    async with anyio.create_task_group() as tasks:

        async def watch() -> None:
            await receive()  # after the body, nothing comes but the end of the connection
            tasks.cancel_scope.cancel()

        tasks.start_soon(watch)
        await app(scope, silence, send)
        tasks.cancel_scope.cancel()
