"""Servers on threads of the test's own process."""

import threading
import time
from contextlib import contextmanager

import httpx2 as httpx

from benchmarks.load import metrics
from retro.config.serving import ServerConfig
from retro.inference.launch import open_batcher
from retro.server.server import Server, bind


@contextmanager
def serving(model, db=None, api_key=None, **settings):
    config = ServerConfig(port=0, **settings)
    with bind(config) as listener:
        server = Server(open_batcher(model, db, config), config, listener, "my/model", api_key)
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
    """Until the metrics `retro_NAME` have these values."""
    deadline = time.monotonic() + 120
    while time.monotonic() < deadline:
        found = metrics(url)
        if all(found[f"retro_{name}"] == value for name, value in wanted.items()):
            return found
        time.sleep(0.02)
    raise AssertionError(found)
