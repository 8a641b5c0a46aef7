"""The command line. Nothing heavy is imported here, so that help and mistakes answer at once."""

import argparse
import os
import re
from pathlib import Path
from typing import Any

from retro.cli.arguments import Parser, add_command, add_json, flag_of
from retro.cli.database_arguments import (
    add_convert,
    add_database_options,
    add_db,
    add_document_prefix,
    add_prepare,
    add_reading_options,
)
from retro.config.serving import ServerConfig
from retro.version import VERSION

_OVERRIDE = re.compile(r"[+~]*[\w.]+(@[\w.]+)?=|hydra/\w+=|~[\w.]+$")
_MODEL_HELP = "a model folder, a run, or a Hugging Face name or folder"


def is_override(word: str) -> bool:
    return bool(_OVERRIDE.match(word)) and not os.path.exists(word)


def parse(words: list[str]) -> argparse.Namespace:
    parser = Parser(prog="retro", description="Language models that read a text database.")
    parser.add_argument("--version", action="version", version=VERSION)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    adders = (
        _quickstart,
        add_prepare,
        _train,
        _retrofit,
        _plan,
        _eval,
        _generate,
        _serve,
        add_convert,
        add_db,
        _doctor,
    )
    for add in adders:
        add(commands)
    return parser.parse_args(words)


def _quickstart(commands: Any) -> None:
    summary = "prepare, train with and without retrieval, and compare"
    parser = add_command(commands, "quickstart", "quickstart:run", summary)
    parser.add_argument(
        "words",
        nargs="*",
        metavar="CORPUS|OVERRIDE",
        help="files or folders (default: Python's standard library), and KEY=VALUE as for train",
    )
    parser.add_argument(
        "--out", type=Path, default="runs/quickstart", metavar="DIR", help="default: %(default)s"
    )
    add_database_options(parser)
    add_json(parser)


def _train(commands: Any) -> None:
    parser = add_command(commands, "train", "train:run", "train a model, or resume its training")
    _add_init(parser)
    _add_training(parser)


def _retrofit(commands: Any) -> None:
    summary = "add retrieval to a pretrained model, and train the new weights"
    parser = add_command(commands, "retrofit", "train:retrofit", summary)
    parser.add_argument("init", metavar="BASE", help=_MODEL_HELP)
    parser.add_argument(
        "--unfreeze", action="store_true", help="train the model's own weights too, gently"
    )
    _add_training(parser)


def _add_init(parser: Parser) -> None:
    parser.add_argument("--init", metavar="MODEL", help=f"start from {_MODEL_HELP}")


def _add_training(parser: Parser) -> None:
    parser.add_argument("--db", help="the database to retrieve from")
    parser.add_argument("--out", metavar="RUN", help="the folder for checkpoints and the model")
    _add_data(parser, "text, or prompts with completions, in place of the training split")
    _add_run_settings(parser).add_argument(
        "--multirun", "-m", action="store_true", help="sweep KEY=A,B into RUN/0, RUN/1, ..."
    )


def _plan(commands: Any) -> None:
    summary = "check a run's layout, and calculate its size and memory"
    parser = add_command(commands, "plan", "plan:run", summary)
    parser.add_argument("--db", help="gives model.vocab_size and model.chunk_size")
    parser.add_argument("--out", metavar="RUN", help="check that a run could be kept there")
    add_json(parser)
    _add_init(parser)
    _add_run_settings(parser)
    parser.set_defaults(multirun=False)


def _doctor(commands: Any) -> None:
    summary = "Show which kernel each operation uses on this machine, and check it"
    parser = add_command(commands, "doctor", "doctor:run", summary)
    _add_precision(parser)
    add_json(parser)


def _add_run_settings(parser: Parser) -> Any:
    parser.add_argument(
        "words", nargs="*", metavar="OVERRIDE", help="KEY=VALUE, such as model=small; see --cfg job"
    )
    hydra = parser.add_argument_group("Hydra's options")
    hydra.add_argument("--cfg", choices=["job", "hydra", "all"], help="print the configuration")
    hydra.add_argument("--resolve", action="store_true", help="with --cfg, fill in references")
    hydra.add_argument("--config-dir", metavar="DIR", help="a folder of further presets")
    hydra.add_argument("--config-name", metavar="NAME", help="a file there to start from")
    return hydra


def _eval(commands: Any) -> None:
    summary = "score held-out text or answers with real, random and no neighbours"
    parser = add_command(commands, "eval", "evaluate:run", summary)
    _add_model(parser)
    parser.add_argument("--db", type=Path, help="the database to retrieve from")
    _add_data(parser, "text, or prompts with completions, in place of the validation split")
    parser.add_argument(
        "--sequence-length", type=int, metavar="N", help="of the windows (default: the model's)"
    )
    parser.add_argument(
        "--stride", type=int, metavar="N", help="how far windows advance (default: half of one)"
    )
    parser.add_argument("--baseline", metavar="MODEL", help="a second model to compare with")
    parser.add_argument(
        "--sweep",
        action=argparse.BooleanOptionalAction,
        help="vary the neighbours and the size of the database (default: with --report)",
    )
    parser.add_argument("--report", type=Path, metavar="FILE.html", help="write a page too")
    parser.add_argument(
        "--devices",
        type=int,
        metavar="N",
        help="in this node (default: torchrun's, or one model's)",
    )
    add_json(parser)


def _generate(commands: Any) -> None:
    parser = add_command(commands, "generate", "generate:run", "continue a prompt, with sources")
    _add_model(parser)
    parser.add_argument("--db", type=Path, help="the database; without one, retrieval is off")
    prompt = parser.add_mutually_exclusive_group(required=True)
    prompt.add_argument("--prompt", metavar="TEXT")
    prompt.add_argument("--prompt-file", type=Path, metavar="FILE", help="UTF-8 text")
    parser.add_argument(
        "--align", action="store_true", help="pad the prompt, so that the first new token retrieves"
    )
    parser.add_argument(
        "--context",
        action="append",
        metavar="TEXT",
        help="read this, and search nothing; repeatable",
    )
    add_document_prefix(parser)
    parser.add_argument("--max-new-tokens", type=int, metavar="N", help="default: 64")
    parser.add_argument("--temperature", type=float, metavar="T", help="default: 1; 0 is greedy")
    parser.add_argument("--top-k", type=int, metavar="K", help="draw from the K likeliest tokens")
    parser.add_argument("--top-p", type=float, metavar="P", help="or from those that make up P")
    parser.add_argument("--repetition-penalty", type=float, metavar="F", help="default: 1, or none")
    parser.add_argument("--stop", action="append", metavar="TEXT", help="end before it; repeatable")
    parser.add_argument("--seed", type=int, metavar="N", help="makes sampling repeatable")
    add_json(parser)


def _serve(commands: Any) -> None:
    summary = "answer OpenAI's HTTP API, with sources; set RETRO_API_KEY to require a key"
    parser = add_command(commands, "serve", "serve:run", summary)
    _add_model(parser)
    parser.add_argument("--db", type=Path, help="the database; without one, retrieval is off")
    defaults = ServerConfig()
    for name, meaning in {
        "host": "the address to listen on",
        "port": "0 takes a free one",
        "max_batch_size": "requests that run at once",
        "max_queue": "requests that may wait beyond those; more get 429",
        "cache_tokens": "of all running requests, and so the limit for one; more gets 400",
        "block_size": "tokens in a block of the cache",
        "prefill_tokens": "of prompts in one step, which running requests wait for",
        "max_body_bytes": "more gets 413",
    }.items():
        default = getattr(defaults, name)
        kind, text = type(default), f"{meaning} (default: {default})"
        parser.add_argument(
            flag_of(name), type=kind, metavar="N" if kind is int else "H", help=text
        )


def _add_data(parser: Parser, meaning: str) -> None:
    parser.add_argument("--data", action="append", metavar="CORPUS", help=f"{meaning}; repeatable")
    add_reading_options(parser)


def _add_model(parser: Parser) -> None:
    parser.add_argument("model", metavar="MODEL", help=_MODEL_HELP)
    _add_precision(parser)
    parser.add_argument(
        "--tensor-parallel",
        type=int,
        default=1,
        metavar="N",
        help="devices that share one copy (default: 1)",
    )


def _add_precision(parser: Parser) -> None:
    parser.add_argument(
        "--precision", choices=["32", "bf16", "16"], help="default: the fastest on this machine"
    )
