"""Opening the port, running the two threads, and shutting down."""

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

_DRAIN_SECONDS = 30
_LINGER_SECONDS = 1  # for dropped calls to get their error before their connections close
_LARGEST_BODIES = 32  # this many may be held at once
_BACKLOG = 2048
_ACCEPTED_AT_ONCE = 16  # each takes a descriptor before `Connections` can count it


def bind(config: ServerConfig, api_key: str | None = None) -> socket.socket:
    """Take the port before the model loads. Connections are refused until the server runs."""
    with _explaining_socket_errors(config):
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
def _explaining_socket_errors(config: ServerConfig) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError) as error:
        raise RetroError(
            f"cannot listen on {config.host}, port {config.port} ({one_line(error)}); "
            "give another `host` or `port`"
        ) from error


class _Uvicorn(uvicorn.Server):
    """uvicorn's server, with its event loop exposed and a long backlog."""

    loop: asyncio.AbstractEventLoop | None = None

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        self.loop = asyncio.get_running_loop()
        await super().startup(sockets)
        # asyncio uses `backlog` both for this and for the connections that it accepts at once.
        for listener in sockets or []:
            listener.listen(_BACKLOG)


class Server:
    """The HTTP server around an engine. It answers at `url` while `run` runs."""

    def __init__(
        self,
        core: EngineCore,
        config: ServerConfig,
        listener: socket.socket,
        model_name: str,
        api_key: str | None,
    ) -> None:
        host, port = listener.getsockname()[:2]
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        self._listener = listener
        self._engine = engine = AsyncEngine(core, config.max_queue)
        self._connections = Connections(connection_limit(engine.max_requests))
        self._drain_timer: threading.Timer | None = None
        app = RequestMiddleware(
            make_app(engine, model_name),
            api_key,
            is_local=is_loopback(host) and not config.public,
            max_body_bytes=config.max_body_bytes,
            body_quota=Quota(engine.max_requests, _LARGEST_BODIES * config.max_body_bytes, "bytes"),
            count_response=lambda status: engine.metrics.responses.labels(status).inc(),
        )
        settings = uvicorn.Config(
            app,
            interface="asgi3",
            lifespan="off",
            loop="asyncio",
            http=cast(Any, partial(Connection, self._connections)),
            ws="none",
            backlog=_ACCEPTED_AT_ONCE,
            log_config=None,  # configuring the logs would close the caller's handlers
            log_level="error",  # its warnings are about bad requests, which could fill the log
            timeout_graceful_shutdown=_DRAIN_SECONDS + 5,
        )
        self._http = _Uvicorn(settings)
        with _explaining_socket_errors(config):  # another server may have taken the port meanwhile
            listener.listen(_BACKLOG)

    def run(self) -> None:
        """Run the engine in this thread, and HTTP in another, until `stop` or an error."""
        http_thread = threading.Thread(target=self._run_http, daemon=True)
        http_thread.start()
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
            http_thread.join()
            if self._drain_timer:  # or it would keep the model and the cache in memory
                self._drain_timer.cancel()

    def stop(self) -> None:
        """Take no more calls, and end once the open ones are answered. Any thread may call this."""
        if not self._http.should_exit:
            self._http.should_exit = True
            self._drain_timer = threading.Timer(_DRAIN_SECONDS, self._drop_open_calls)
            self._drain_timer.daemon = True
            self._drain_timer.start()

    def _run_http(self) -> None:
        try:
            self._http.run([self._listener])
        finally:
            self._engine.stop()

    def _drop_open_calls(self, failure: ApiError | None = None) -> None:
        """Answer the open calls with an error, and then close the connections that linger."""
        self._engine.fail(failure or ApiError(503, "the server was stopped"))
        if loop := self._http.loop:
            with suppress(RuntimeError):  # it has ended already
                drop_all = self._connections.drop_all
                loop.call_soon_threadsafe(loop.call_later, _LINGER_SECONDS, drop_all)
