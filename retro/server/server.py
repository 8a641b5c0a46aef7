"""Listening, and ending well."""

import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn

from retro.config.serving import ServerConfig
from retro.errors import RetroError, one_line
from retro.inference.batcher import Batcher
from retro.server.app import make_app
from retro.server.errors import ApiError
from retro.server.gate import Gate, is_loopback
from retro.server.service import Service

DRAINING_SECONDS = 30


def bind(config: ServerConfig) -> socket.socket:
    """Take the port before the model loads. Connections are refused until the server runs."""
    with _claiming(config):
        family, kind, protocol, _, address = socket.getaddrinfo(
            config.host, config.port, type=socket.SOCK_STREAM
        )[0]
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
            "give another --host or --port"
        ) from error


class Server:
    def __init__(
        self,
        batcher: Batcher,
        config: ServerConfig,
        listener: socket.socket,
        name: str,
        api_key: str | None,
    ) -> None:
        host, port = listener.getsockname()[:2]
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        self.is_local = is_loopback(host)
        self._listener, self._service = listener, Service(batcher, config.max_queue)
        responses = self._service.metrics.responses
        gate = Gate(
            make_app(self._service, name),
            api_key,
            self.is_local,
            config.max_body_bytes,
            lambda status: responses.labels(status).inc(),
        )
        settings = uvicorn.Config(
            gate,
            interface="asgi3",
            lifespan="off",
            ws="none",
            log_level="warning",
            timeout_graceful_shutdown=DRAINING_SECONDS + 5,
        )
        self._http = uvicorn.Server(settings)
        with _claiming(config):  # another server may have been loading on the same port
            listener.listen(settings.backlog)

    def run(self) -> None:
        """Run the engine in this thread, and HTTP in another, until `stop` or an error."""
        http = threading.Thread(target=self._answer, daemon=True)
        http.start()
        try:
            self._service.run()
        except RetroError as error:
            self._service.fail(ApiError(500, str(error)))
            raise
        except Exception as error:
            failure = f"the engine failed ({type(error).__name__}: {one_line(error)}); start again"
            self._service.fail(ApiError(500, failure))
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

    def _drop_open_calls(self) -> None:
        self._service.fail(ApiError(503, "the server was stopped"))

    def _answer(self) -> None:
        try:
            self._http.run([self._listener])
        finally:
            self._service.stop()
