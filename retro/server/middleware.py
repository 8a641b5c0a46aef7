"""What every HTTP call passes through before it reaches a route."""

import asyncio
import hmac
import ipaddress
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass

import anyio
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from retro.server.connections import Connection
from retro.server.protocol import ApiError
from retro.server.quota import Quota, Reservation

_UNREAD_SECONDS = 60  # how far a client may fall behind this speed
_MIN_BYTES_PER_SECOND = 100_000
_SENT_AT_ONCE = 1 << 16  # bytes
_SMALL_BODY = 1 << 14  # bytes; these need no quota, as the limit on connections bounds them


def is_loopback(host: str) -> bool:
    """Return whether `host` is an address or a name that only this machine can have."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower().rstrip(".").rpartition(".")[2] == "localhost"


@dataclass(frozen=True)
class RequestMiddleware:
    """Checks the client, reads the body, and cancels a route whose client has gone."""

    app: ASGIApp
    api_key: str | None
    is_local: bool  # without a key, whether to answer only to this machine's own names
    max_body_bytes: int
    body_quota: Quota
    count_response: Callable[[int], None]  # takes the status

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = HttpRequest(scope, receive)
        connection: Connection = request.state.connection
        send = _Sender(send, connection, self.count_response)
        with ExitStack() as reservations:
            try:
                self._check_client(request)
                request.state.body = await self._read_body(request, reservations)
            except ApiError as error:
                with connection.answering():
                    return await error.response()(scope, receive, send)
            except ClientDisconnect:
                return None
            with connection.answering():
                await _while_connected(self.app, scope, receive, send)

    def _check_client(self, request: HttpRequest) -> None:
        """Require the key if there is one, and otherwise a local name for this server."""
        if self.api_key is None:
            # Otherwise a web page could point its own name at this machine, and read the database.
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

    async def _read_body(self, request: HttpRequest, reservations: ExitStack) -> bytes:
        """Return the body. A large one counts against the quota until `reservations` unwinds."""
        too_large = ApiError(413, f"the body is over {self.max_body_bytes:,} bytes; send less")
        declared = int(request.headers.get("content-length", 0))
        if declared > self.max_body_bytes:
            raise too_large
        body, allowed = bytearray(), _SMALL_BODY
        async for received in request.stream():
            body += received
            if len(body) > self.max_body_bytes:
                raise too_large
            if len(body) > allowed:
                # A body without a declared length may grow to the limit.
                allowed = declared if declared >= len(body) else self.max_body_bytes
                reservation = Reservation(allowed.bit_length(), requests=1, amount=allowed)
                self.body_quota.reserve(reservation)
                reservations.callback(self.body_quota.release, reservation)
        return bytes(body)


async def _while_connected(app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
    """Run `app` on a request whose body has been read, until it ends or its client goes."""

    async def receive_nothing() -> Message:
        return await asyncio.Future()

    async with anyio.create_task_group() as group:

        async def cancel_on_disconnect() -> None:
            await receive()  # after the body, nothing comes but the end of the connection
            group.cancel_scope.cancel()

        group.start_soon(cancel_on_disconnect)
        await app(scope, receive_nothing, send)
        group.cancel_scope.cancel()


class _Sender:
    """Sends a response in slices, and drops a client that reads it too slowly."""

    def __init__(
        self, send: Send, connection: Connection, count_response: Callable[[int], None]
    ) -> None:
        self._send = send
        self._connection = connection
        self._count_response = count_response
        self._seconds_left: float = _UNREAD_SECONDS

    async def __call__(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._count_response(message["status"])
            return await self._send_in_time(message)
        body, has_more = message.get("body", b""), message.get("more_body", False)
        for start in range(0, max(len(body), 1), _SENT_AT_ONCE):  # an empty body is sent too
            if start or has_more:
                await asyncio.sleep(0)  # sending lets no other call run until the socket is full
            end = start + _SENT_AT_ONCE
            more_body = has_more or end < len(body)
            await self._send_in_time({**message, "body": body[start:end], "more_body": more_body})

    async def _send_in_time(self, message: Message) -> None:
        """Send `message`. Waiting uses up the client's time, and each byte sent earns some back."""
        started = time.monotonic()
        deadline = asyncio.get_running_loop().call_later(self._seconds_left, self._connection.drop)
        try:
            await self._send(message)
        finally:
            deadline.cancel()
        waited = time.monotonic() - started
        earned = len(message.get("body", b"")) / _MIN_BYTES_PER_SECOND
        self._seconds_left = min(_UNREAD_SECONDS, self._seconds_left + earned - waited)
