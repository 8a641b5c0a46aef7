"""`retro.serve`."""

import logging
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from torch import nn

from retro.config.serving import ServerConfig
from retro.errors import RetroError, import_extra, one_line, require
from retro.inference.core import EngineCore, open_core
from retro.inference.executors import DriverExecutor, SPMDExecutor
from retro.ops.hardware import precision_name
from retro.parallel import launch
from retro.process import keeping_freed_memory
from retro.retrieval.database import Database
from retro.storage import StrPath

log = logging.getLogger(__name__)


def serve(
    model: StrPath | nn.Module,
    db: Database | StrPath | None = None,
    *,
    precision: str | None = None,
    tensor_parallel: int = 1,
    **options: Any,
) -> None:
    """Answer OpenAI's HTTP API with `model` and its sources, until Ctrl-C or SIGTERM.

    `options` are those of `retro serve`, such as `host` and `port`. Clients must give the key that
    is in the environment variable RETRO_API_KEY, if it is set.
    """
    config = ServerConfig.from_dict(options)
    for module in ("fastapi", "uvicorn", "prometheus_client"):
        import_extra(module, "serve")
    from retro.server.server import Server, bind

    key = os.environ.get("RETRO_API_KEY")
    require(key is None or key.strip(), "RETRO_API_KEY is empty; give it a value, or unset it")
    require(not (key and config.public), "`public=True` serves without a key; unset RETRO_API_KEY")
    launched = launch.world_size()
    require(
        launched in (1, tensor_parallel),
        f"torchrun started {launched} ranks; give `tensor_parallel={launched}`",
    )

    def open_driven_core() -> EngineCore:
        core = open_core(model, db, config, precision, tensor_parallel)
        if isinstance(core.executor, SPMDExecutor):  # only the first rank has the requests
            core.executor = DriverExecutor(core.executor.runner)
        return core

    if not launch.is_first_rank():
        with keeping_freed_memory():
            return _follow(open_driven_core())
    with (
        keeping_freed_memory(),
        bind(config, key) as listener,
        closing((core := open_driven_core()).executor),
    ):
        if database := core.input_processor.db:
            database.search("0")  # so that no request waits for the kernels or the embedder to load
        name = "retro" if isinstance(model, nn.Module) else os.fspath(model)
        server = Server(core, config, listener, _public_name(name), key and key.strip())

        def drain(*_: object) -> None:
            _handle_signals(signal.default_int_handler)
            log.info("Finishing the open requests; press Ctrl-C to drop them")
            server.stop()

        with _handling_signals(drain):
            if config.public:
                log.warning("Anyone who reaches this port can read the database")
            dtype = core.executor.model.embedding.weight.dtype
            log.info("Serving %s in %s at %s", name, precision_name(dtype), server.url)
            server.run()


def _public_name(model: str) -> str:
    """Return the model's name without its folder, which clients are not told."""
    return os.path.basename(os.path.abspath(model)) if os.path.exists(model) else model


def _follow(core: EngineCore) -> None:
    """Run the steps that the first rank sends, until it says stop."""
    assert isinstance(core.executor, DriverExecutor)
    try:
        with _handling_signals(signal.SIG_IGN):  # the first rank may have requests to finish
            core.executor.follow()
    except RuntimeError as error:
        raise RetroError(f"this rank lost the others ({one_line(error)}); start again") from error


def _handle_signals(handler: Any) -> dict[int, Any]:
    """Give SIGINT and SIGTERM to `handler`, if this thread may. Return the earlier handlers."""
    if threading.current_thread() is not threading.main_thread():
        return {}
    return {number: signal.signal(number, handler) for number in (signal.SIGINT, signal.SIGTERM)}


@contextmanager
def _handling_signals(handler: Any) -> Iterator[None]:
    earlier = _handle_signals(handler)
    try:
        yield
    finally:
        for number, own in earlier.items():
            signal.signal(number, own)
