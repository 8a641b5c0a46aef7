"""`retro serve`."""

import dataclasses
import logging
import os
import signal
from argparse import Namespace
from contextlib import closing
from typing import Any

from retro.cli.arguments import given
from retro.cli.process import keep_freed_memory
from retro.config.serving import ServerConfig
from retro.errors import RetroError, import_extra, one_line, require
from retro.inference.core import EngineCore
from retro.inference.executors import DriverExecutor, SPMDExecutor, open_core
from retro.ops.hardware import precision_name
from retro.parallel.joining import has_peers

log = logging.getLogger(__name__)


def run(arguments: Namespace) -> None:
    config = ServerConfig(**given(arguments, *(x.name for x in dataclasses.fields(ServerConfig))))
    for module in ("fastapi", "uvicorn", "prometheus_client"):
        import_extra(module, "serve")
    from retro.server.server import Server, bind

    key = os.environ.get("RETRO_API_KEY")
    require(key is None or key.strip(), "RETRO_API_KEY is empty; give it a value, or unset it")
    require(not (key and config.public), "--public serves without a key; unset RETRO_API_KEY")
    if has_peers() and int(os.environ["RANK"]):
        return _follow(_open(arguments, config))
    with bind(config, key) as listener, closing((core := _open(arguments, config)).executor):
        if db := core.reader.db:
            db.search("0")  # so that no request waits for the kernels or the embedder to load
        server = Server(core, config, listener, _name_of(arguments.model), key and key.strip())

        def drain(*_: object) -> None:
            _on_signals(signal.default_int_handler)
            log.info("Finishing the open requests; press Ctrl-C to drop them")
            server.stop()

        _on_signals(drain)
        if config.public:
            log.warning("Anyone who reaches this port can read the database")
        precision = precision_name(core.executor.model.embedding.weight.dtype)
        log.info("Serving %s in %s at %s", arguments.model, precision, server.url)
        server.run()


def _name_of(model: str) -> str:
    """Clients are not told where a folder lies."""
    return os.path.basename(os.path.abspath(model)) if os.path.exists(model) else model


def _open(arguments: Namespace, config: ServerConfig) -> EngineCore:
    ranks = arguments.tensor_parallel
    launched = int(os.environ["WORLD_SIZE"]) if has_peers() else ranks
    require(
        ranks == launched, f"torchrun started {launched} ranks; give --tensor-parallel {launched}"
    )
    keep_freed_memory()
    core = open_core(arguments.model, arguments.db, config, arguments.precision, ranks)
    if isinstance(core.executor, SPMDExecutor):
        core.executor = DriverExecutor(core.executor.runner)
    return core


def _follow(core: EngineCore) -> None:
    assert isinstance(core.executor, DriverExecutor)
    _on_signals(signal.SIG_IGN)  # the first rank may have requests to finish, and then says stop
    try:
        core.executor.follow()
    except RuntimeError as error:
        raise RetroError(f"this rank lost the others ({one_line(error)}); start again") from error


def _on_signals(handler: Any) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, handler)
