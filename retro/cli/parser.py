"""The command line. Nothing heavy is imported here, so that help and mistakes answer at once."""

import argparse
import os
import re
from pathlib import Path
from typing import Any

from retro.cli.arguments import MODEL_HELP, Parser, add_command, add_json, add_model, add_precision
from retro.cli.database_arguments import (
    add_convert,
    add_database_options,
    add_db,
    add_document_prefix,
    add_prepare,
    add_reading_options,
)
from retro.cli.serve_arguments import add_serve
from retro.version import VERSION

_OVERRIDE = re.compile(r"[+~]*[\w.]+(@[\w.]+)?=|hydra/\w+=|~[\w.]+$")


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
        add_serve,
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
    parser.add_argument("init", metavar="BASE", help=MODEL_HELP)
    parser.add_argument(
        "--unfreeze", action="store_true", help="train the model's own weights too, gently"
    )
    _add_training(parser)


def _add_init(parser: Parser) -> None:
    parser.add_argument("--init", metavar="MODEL", help=f"start from {MODEL_HELP}")


def _add_training(parser: Parser) -> None:
    parser.add_argument("--db", help="the database to retrieve from")
    parser.add_argument("--out", metavar="RUN", help="the folder for checkpoints and the model")
    _add_data(parser, "text, or prompts with completions, in place of the training split")
    parser.add_argument(
        "--use-current-db",
        action="store_true",
        help="resume on the database as it is now, and not as it was when the run began",
    )
    _add_run_settings(parser).add_argument(
        "--multirun", "-m", action="store_true", help="sweep KEY=A,B into RUN/0, RUN/1, ..."
    )


def _plan(commands: Any) -> None:
    summary = "check a run's layout, and calculate its size and memory"
    parser = add_command(commands, "plan", "plan:run", summary)
    parser.add_argument("--db", help="gives model.vocab_size and model.chunk_size")
    parser.add_argument("--out", metavar="RUN", help="check that a run could be kept there")
    _add_data(parser, "chooses the default preset, as it does for retro train")
    add_json(parser)
    _add_init(parser)
    _add_run_settings(parser)
    parser.set_defaults(multirun=False)


def _doctor(commands: Any) -> None:
    summary = "Show which kernel each operation uses on this machine, and check it"
    parser = add_command(commands, "doctor", "doctor:run", summary)
    add_precision(parser)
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
    add_model(parser)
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
    add_model(parser)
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


def _add_data(parser: Parser, meaning: str) -> None:
    parser.add_argument("--data", action="append", metavar="CORPUS", help=f"{meaning}; repeatable")
    add_reading_options(parser)
