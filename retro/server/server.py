"""Listening, and ending well."""

import asyncio
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, cast

import uvicorn

from retro.config.serving import ServerConfig
from retro.errors import RetroError, one_line, require
from retro.inference.core import EngineCore
from retro.server.app import make_app
from retro.server.async_engine import AsyncEngine
from retro.server.connections import Connection, Connections, connection_limit
from retro.server.middleware import RequestMiddleware, is_loopback
from retro.server.protocol import ApiError
from retro.server.quota import Quota

DRAINING_SECONDS = 30
_LAST_WORDS_SECONDS = 1  # for dropped calls to be told so
_LARGEST_BODIES = 32  # as many as may be held at once
_BACKLOG = 2048
_ACCEPTED_AT_ONCE = 16  # each has a descriptor before it can be counted


def bind(config: ServerConfig, api_key: str | None = None) -> socket.socket:
    """Take the port before the model loads. Connections are refused until the server runs."""
    with _claiming(config):
        family, kind, protocol, _, address = socket.getaddrinfo(
            config.host, config.port, type=socket.SOCK_STREAM
        )[0]
        require(
            api_key or config.public or is_loopback(str(address[0])),
            f"with `host={config.host!r}` and no key, anyone who reaches the port could read the "
            "database; set RETRO_API_KEY, or give `public=True` to allow that",
        )
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    return listener


@contextmanager
def _claiming(config: ServerConfig) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError) as error:
        raise RetroError(
            f"cannot listen on {config.host}, port {config.port} ({one_line(error)}); "
            "give another `host` or `port`"
        ) from error


class _Http(uvicorn.Server):
    loop: asyncio.AbstractEventLoop | None = None

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        self.loop = asyncio.get_running_loop()
        await super().startup(sockets)
        for listener in sockets or []:  # asyncio has one number for this and for accepts at once
            listener.listen(_BACKLOG)


class Server:
    def __init__(
        self,
        core: EngineCore,
        config: ServerConfig,
        listener: socket.socket,
        name: str,
        api_key: str | None,
    ) -> None:
        host, port = listener.getsockname()[:2]
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        self._listener, self._engine = listener, AsyncEngine(core, config.max_queue)
        responses, max_requests = self._engine.metrics.responses, self._engine.max_requests
        self._connections = Connections(connection_limit(max_requests))
        middleware = RequestMiddleware(
            make_app(self._engine, name),
            api_key,
            is_loopback(host) and not config.public,
            config.max_body_bytes,
            Quota(max_requests, _LARGEST_BODIES * config.max_body_bytes, "bytes"),
            lambda status: responses.labels(status).inc(),
        )
        settings = uvicorn.Config(
            middleware,
            interface="asgi3",
            lifespan="off",
            loop="asyncio",
            http=cast(Any, partial(Connection, self._connections)),
            ws="none",
            backlog=_ACCEPTED_AT_ONCE,
            log_level="error",  # its warnings are about bad requests, which could fill the log
            timeout_graceful_shutdown=DRAINING_SECONDS + 5,
        )
        self._http = _Http(settings)
        with _claiming(config):  # another server may have been loading on the same port
            listener.listen(_BACKLOG)

    def run(self) -> None:
        """Run the engine in this thread, and HTTP in another, until `stop` or an error."""
        http = threading.Thread(target=self._answer, daemon=True)
        http.start()
        try:
            self._engine.run()
        except Exception as error:  # whose message may name paths, and so is not for clients
            self._drop_open_calls(ApiError(500, "the engine failed; see the server's log"))
            if isinstance(error, RetroError):
                raise
            failure = f"the engine failed ({type(error).__name__}: {one_line(error)}); start again"
            raise RetroError(failure) from error
        except KeyboardInterrupt:
            self._drop_open_calls()
            raise
        finally:
            self.stop()
            http.join()

    def stop(self) -> None:
        """Take no more calls, and end once the open ones are answered."""
        if not self._http.should_exit:
            self._http.should_exit = True
            deadline = threading.Timer(DRAINING_SECONDS, self._drop_open_calls)
            deadline.daemon = True
            deadline.start()

    def _drop_open_calls(self, failure: ApiError | None = None) -> None:
        """Answer them with an error, and then close the connections that still linger."""
        self._engine.fail(failure or ApiError(503, "the server was stopped"))
        if loop := self._http.loop:
            with suppress(RuntimeError):  # it has ended already
                drop = self._connections.drop_all
                loop.call_soon_threadsafe(loop.call_later, _LAST_WORDS_SECONDS, drop)

    def _answer(self) -> None:
        try:
            self._http.run([self._listener])
        finally:
            self._engine.stop()
