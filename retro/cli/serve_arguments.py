"""The command line of `retro serve`."""

from pathlib import Path
from typing import Any

from retro.cli.arguments import add_command, add_model, flag_of
from retro.config.serving import ServerConfig


def add_serve(commands: Any) -> None:
    summary = "answer OpenAI's HTTP API, with sources; set RETRO_API_KEY to require a key"
    parser = add_command(commands, "serve", "serve:run", summary)
    add_model(parser)
    parser.add_argument("--db", type=Path, help="the database; without one, retrieval is off")
    defaults = ServerConfig()
    for name, meaning in {
        "host": "the address to listen on; any but loopback needs a key or --public",
        "port": "0 takes a free one",
        "max_batch_size": "requests that run at once",
        "max_queue": "requests that may wait beyond those; more get 429",
        "cache_tokens": "of all running requests, and so the limit for one; more gets 400",
        "block_size": "tokens in a block of the cache",
        "prefill_tokens": "of prompts in one step, which others wait for (default: by the model)",
        "max_body_bytes": "more gets 413",
    }.items():
        default = getattr(defaults, name)
        kind, metavar = (str, "H") if name == "host" else (int, "N")
        text = meaning if default is None else f"{meaning} (default: {default})"
        parser.add_argument(flag_of(name), type=kind, metavar=metavar, help=text)
    parser.add_argument(
        "--public", action="store_true", help="let anyone who reaches the port in, with no key"
    )
