"""Servers on threads of the test's own process."""

import json
import socket
import threading
import time
from contextlib import contextmanager
from urllib.parse import urlsplit

import httpx2 as httpx

from benchmarks.load import metrics
from retro.config.serving import ServerConfig
from retro.inference.core import open_core
from retro.server.server import Server, bind


@contextmanager
def serving(model, db=None, api_key=None, **settings):
    config = ServerConfig(port=0, **settings)
    with bind(config, api_key) as listener:
        server = Server(open_core(model, db, config), config, listener, "my/model", api_key)
        thread = threading.Thread(target=server.run, daemon=True)
        thread.start()
        try:
            yield server.url
        finally:
            server.stop()
            thread.join()


def client_of(url):
    return httpx.Client(base_url=url, timeout=120, trust_env=False)


def wait_for(url, **wanted):
    """Wait until the metrics `retro_NAME` have these values."""
    deadline = time.monotonic() + 120
    while time.monotonic() < deadline:
        found = metrics(url)
        if all(found[f"retro_{name}"] == value for name, value in wanted.items()):
            return found
        time.sleep(0.02)
    raise AssertionError(found)


def message(body):
    """Return a call for completions, as it goes over the wire."""
    content = json.dumps(body)
    head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(content)}"
    return f"{head}\r\n\r\n{content}".encode()


def connect(url, sent):
    connection = socket.create_connection(("127.0.0.1", urlsplit(url).port), timeout=120)
    connection.sendall(sent)
    return connection


def status_of(connection):
    return int(connection.recv(12, socket.MSG_WAITALL)[-3:])
