"""`retro.serve`."""

import logging
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import nn

from retro.config.serving import ServerConfig
from retro.errors import RetroError, import_extra, one_line, require
from retro.inference.core import EngineCore, open_core
from retro.inference.executors import DriverExecutor, SPMDExecutor
from retro.ops.hardware import precision_name
from retro.parallel import launch
from retro.process import keeping_freed_memory, switching_threads_often
from retro.retrieval.database import Database
from retro.retrieval.suffixes.index import SuffixIndex, suffixes_of
from retro.storage import StrPath

if TYPE_CHECKING:
    from retro.server.server import Server

log = logging.getLogger(__name__)

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def serve(
    model: StrPath | nn.Module,
    db: Database | StrPath | None = None,
    *,
    precision: str | None = None,
    tensor_parallel: int = 1,
    on_ready: "Callable[[Server], object] | None" = None,
    **options: Any,
) -> None:
    """Answer OpenAI's HTTP API with `model` and its sources, until Ctrl-C or SIGTERM.

    `options` are those of `retro serve`, such as `host` and `port`. Clients must give the key that
    is in the environment variable RETRO_API_KEY, if it is set.

    Once the server listens, `on_ready` is called with it in a new thread. `server.url` is its
    address, which tells the port that `port=0` chose. `server.stop()` makes `serve` return.
    """
    config = ServerConfig.from_dict(options)
    require(on_ready is None or callable(on_ready), "`on_ready` must be a function of the server")
    for module in ("fastapi", "uvicorn", "prometheus_client"):
        import_extra(module, "serve")
    from retro.server.server import Server, bind

    api_key = _api_key(config)
    world_size = launch.world_size()
    require(
        world_size in (1, tensor_parallel),
        f"torchrun started {world_size} ranks; give `tensor_parallel={world_size}`",
    )

    def open_server_core() -> EngineCore:
        core = open_core(model, db, config, precision, tensor_parallel)
        if isinstance(core.executor, SPMDExecutor):  # only the first rank has the requests
            core.executor = DriverExecutor(core.executor.runner)
        return core

    if not launch.is_first_rank():
        with keeping_freed_memory():
            _follow_first_rank(open_server_core())
        return

    name = "retro" if isinstance(model, nn.Module) else os.fspath(model)
    with keeping_freed_memory(), bind(config, api_key) as listener:
        core = open_server_core()
        with closing(core.executor):
            _warm_up(core)
            server = Server(core, config, listener, _public_name(name), api_key)
            with _draining_on_signals(server), switching_threads_often():
                if config.public:
                    log.warning("Anyone who reaches this port can read the database")
                dtype = core.executor.model.embedding.weight.dtype
                log.info("Serving %s in %s at %s", name, precision_name(dtype), server.url)
                if on_ready:
                    threading.Thread(target=on_ready, args=(server,), daemon=True).start()
                server.run()


def _warm_up(core: EngineCore) -> None:
    """Search once, so that no request waits for an upgrade, for kernels or for an embedder."""
    config, database = core.model_config, core.input_processor.db
    if database:
        database.search("0")
        if core.input_processor.can_search and config.reads_neighbors:
            database.search_chunks(np.zeros((1, database.chunk_size), np.int64), 1)
    if config.suffix_head or (database and core.drafter):
        SuffixIndex.of_texts([[0]], config.vocab_size).look_up(suffixes_of(np.zeros(1, np.int64)))


def _api_key(config: ServerConfig) -> str | None:
    key = os.environ.get("RETRO_API_KEY")
    if key is None:
        return None
    require(key.strip(), "RETRO_API_KEY is empty; give it a value, or unset it")
    require(not config.public, "`public=True` serves without a key; unset RETRO_API_KEY")
    return key.strip()


def _public_name(model: str) -> str:
    """Return the model's name without its folder, which clients are not told."""
    return os.path.basename(os.path.abspath(model)) if os.path.exists(model) else model


def _follow_first_rank(core: EngineCore) -> None:
    """Run the steps that the first rank sends, until it says stop."""
    assert isinstance(core.executor, DriverExecutor)
    try:
        with _handling_signals(signal.SIG_IGN):  # the first rank may have requests to finish
            core.executor.follow()
    except RuntimeError as error:
        raise RetroError(f"this rank lost the others ({one_line(error)}); start again") from error


@contextmanager
def _draining_on_signals(server: "Server") -> Iterator[None]:
    """Let a first signal stop `server` once its requests are answered, and a second at once."""

    def drain(*_: object) -> None:
        for number in _STOP_SIGNALS:
            signal.signal(number, signal.default_int_handler)
        log.info("Finishing the open requests; press Ctrl-C to drop them")
        server.stop()

    with _handling_signals(drain):
        yield


@contextmanager
def _handling_signals(handler: Any) -> Iterator[None]:
    """Give SIGINT and SIGTERM to `handler` within the block. Only the main thread can."""
    earlier_handlers = {}
    if threading.current_thread() is threading.main_thread():
        earlier_handlers = {number: signal.signal(number, handler) for number in _STOP_SIGNALS}
    try:
        yield
    finally:
        for number, earlier in earlier_handlers.items():
            # None stands for a handler that was not set from Python, and cannot be set again.
            signal.signal(number, signal.SIG_DFL if earlier is None else earlier)
