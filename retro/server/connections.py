"""How many connections are open, and how long each may take to send a request."""

import asyncio
import itertools
import os
import resource
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

_REQUEST_SECONDS = 20  # for a client to send a whole request
_MAX_CONNECTIONS = 1024  # unless the queue is long
_MAX_PIPELINED = 8  # requests in a row that each arrive before the last one is answered
# A body may come in this many HTTP chunks, and in one more for every so many bytes.
_FREE_CHUNKS, _BYTES_PER_CHUNK = 1024, 256


def connection_limit(max_requests: int) -> int:
    """Return how many connections may be open, leaving a quarter of the free descriptors."""
    descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = max(_MAX_CONNECTIONS, 3 * max_requests)
    if descriptors == resource.RLIM_INFINITY:
        return wanted
    return min(wanted, (descriptors - len(os.listdir("/dev/fd"))) * 3 // 4)


class Connections:
    """The open connections, with a deadline for each that has yet to send its next request."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._open: set[Connection] = set()
        self._deadlines: dict[Connection, asyncio.TimerHandle] = {}  # the earliest first

    def add(self, connection: "Connection") -> None:
        """Register a new connection. Past the limit, drop the least useful one."""
        self._open.add(connection)
        if len(self._open) > self.limit:
            # First the one that has owed a request the longest, then one that does not read.
            not_reading = (other for other in self._open if other.flow.write_paused)
            candidates = itertools.chain(self._deadlines, not_reading, [connection])
            next(candidates).drop()
        self.start_clock(connection)

    def remove(self, connection: "Connection") -> None:
        self._open.discard(connection)
        self.stop_clock(connection)

    def start_clock(self, connection: "Connection") -> None:
        """Drop `connection` unless it sends a whole request in time."""
        self.stop_clock(connection)
        if connection in self._open:
            loop = asyncio.get_running_loop()
            self._deadlines[connection] = loop.call_later(_REQUEST_SECONDS, connection.drop)

    def stop_clock(self, connection: "Connection") -> None:
        if deadline := self._deadlines.pop(connection, None):
            deadline.cancel()

    def drop_all(self) -> None:
        for connection in list(self._open):
            connection.drop()


class Connection(H11Protocol):
    """uvicorn's HTTP connection, with limits. A request finds it in `request.state.connection`."""

    def __init__(self, connections: Connections, **options: Any) -> None:
        options["app_state"] = {"connection": self}
        super().__init__(**options)
        self.conn = _Parser(h11.SERVER)
        self._connections = connections
        self._num_answering = 0
        self._num_pipelined = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._connections.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._connections.remove(self)
        super().connection_lost(exc)

    def on_response_complete(self) -> None:
        if self.conn.their_state is h11.DONE and self.conn.trailing_data[0]:  # the next has begun
            self._num_pipelined += 1
        else:
            self._num_pipelined = 0
        if self._num_pipelined > _MAX_PIPELINED:  # each costs the server far more than the client
            self.transport.close()
        super().on_response_complete()

    def send_400_response(self, msg: str) -> None:
        if self.conn.our_state in (h11.IDLE, h11.SEND_RESPONSE):
            super().send_400_response(msg)
        else:  # it has had its answer, and a second one would put a traceback in the log
            self.drop()

    def drop(self) -> None:
        """Close at once, whatever the client has yet to read."""
        self._connections.remove(self)
        self.transport.abort()

    @contextmanager
    def answering(self) -> Iterator[None]:
        """Stop the client's clock, as it is the server's turn."""
        self._num_answering += 1  # the next may begin before this one has unwound
        self._connections.stop_clock(self)
        try:
            yield
        finally:
            self._num_answering -= 1
            if not self._num_answering:
                self._connections.start_clock(self)


class _Parser(h11.Connection):
    """Refuses a body in tiny chunks, as each costs the event loop as much as a large one."""

    _num_chunks = _num_bytes = 0

    def next_event(self) -> h11.Event | type[h11.NEED_DATA] | type[h11.PAUSED]:
        event = super().next_event()
        if isinstance(event, h11.Request):
            self._num_chunks = self._num_bytes = 0
        elif isinstance(event, h11.Data):
            if event.chunk_start:
                self._num_chunks += 1
            self._num_bytes += len(event.data)
            if self._num_chunks > _FREE_CHUNKS + self._num_bytes // _BYTES_PER_CHUNK:
                raise h11.RemoteProtocolError("too many chunks")
        return event
