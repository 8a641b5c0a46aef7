"""The command line. Nothing heavy is imported here, so that help and mistakes answer at once."""

import argparse
import importlib.metadata
import itertools
import os
import re
from pathlib import Path
from typing import Any, NoReturn

from retro.config import DatabaseConfig
from retro.config.serving import ServerConfig
from retro.errors import RetroError, require, require_known

_OVERRIDE = re.compile(r"[+~]*[\w.]+(@[\w.]+)?=|hydra/\w+=|~[\w.]+$")
_MODEL_HELP = "a model folder, a run, or a Hugging Face name or folder"


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise RetroError(f"{message}; see {self.prog} --help")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """Name a misspelt option first, and let a list of words stand on both sides of options."""
        if not self.get_default("handler"):
            return super().parse_known_args(args, namespace)
        words = args[: args.index("--")] if "--" in args else args
        flags = (word.split("=")[0] for word in words if re.fullmatch(r"--[\w-]+(=.*)?", word))
        require_known(flags, self._option_string_actions)
        for flag, value in itertools.pairwise(words):  # as from a shell variable that is not set
            require(
                value or flag == "--prompt" or not self._takes_value(flag),
                f"{flag} is empty; give it a value, or leave it out",
            )
        namespace, rest = super().parse_known_args(args, namespace)
        if hasattr(namespace, "words"):
            namespace.words += [word for word in rest if not word.startswith("-")]
            rest = [word for word in rest if word.startswith("-")]
        return namespace, rest

    def _takes_value(self, flag: str) -> bool:
        return flag in self._option_string_actions and self._option_string_actions[flag].nargs != 0


def is_override(word: str) -> bool:
    return bool(_OVERRIDE.match(word)) and not os.path.exists(word)


def parse(words: list[str]) -> argparse.Namespace:
    parser = _Parser(prog="retro", description="Language models that read a text database.")
    parser.add_argument(
        "--version", action="version", version=importlib.metadata.version("retro-lm")
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    adders = (
        _quickstart,
        _prepare,
        _train,
        _retrofit,
        _plan,
        _eval,
        _generate,
        _serve,
        _convert,
        _db,
        _doctor,
    )
    for add in adders:
        add(commands)
    return parser.parse_args(words)


def _command(commands: Any, name: str, handler: str, summary: str) -> _Parser:
    parser: _Parser = commands.add_parser(name, help=summary, description=summary)
    parser.set_defaults(handler=handler)
    return parser


def _quickstart(commands: Any) -> None:
    summary = "prepare, train with and without retrieval, and compare"
    parser = _command(commands, "quickstart", "quickstart:run", summary)
    parser.add_argument(
        "words",
        nargs="*",
        metavar="CORPUS|OVERRIDE",
        help="files or folders (default: Python's standard library), and KEY=VALUE as for train",
    )
    parser.add_argument(
        "--out", type=Path, default="runs/quickstart", metavar="DIR", help="default: %(default)s"
    )
    _add_database_options(parser)
    _add_json(parser)


def _prepare(commands: Any) -> None:
    parser = _command(commands, "prepare", "database:prepare", "build a database from text")
    parser.add_argument(
        "words", nargs="+", metavar="CORPUS", help="text files, JSON Lines, or folders of them"
    )
    parser.add_argument("--out", type=Path, required=True, metavar="DB", help="a new folder")
    _add_database_options(parser)
    _add_json(parser)


def _train(commands: Any) -> None:
    parser = _command(commands, "train", "train:run", "train a model, or resume its training")
    _add_init(parser)
    _add_training(parser)


def _retrofit(commands: Any) -> None:
    summary = "add retrieval to a pretrained model, and train the new weights"
    parser = _command(commands, "retrofit", "train:retrofit", summary)
    parser.add_argument("init", metavar="BASE", help=_MODEL_HELP)
    parser.add_argument(
        "--unfreeze", action="store_true", help="train the model's own weights too, gently"
    )
    _add_training(parser)


def _add_init(parser: _Parser) -> None:
    parser.add_argument("--init", metavar="MODEL", help=f"start from {_MODEL_HELP}")


def _add_training(parser: _Parser) -> None:
    parser.add_argument("--db", help="the database to retrieve from")
    parser.add_argument("--out", metavar="RUN", help="the folder for checkpoints and the model")
    _add_data(parser, "text, or prompts with completions, in place of the training split")
    _add_run_settings(parser).add_argument(
        "--multirun", "-m", action="store_true", help="sweep KEY=A,B into RUN/0, RUN/1, ..."
    )


def _plan(commands: Any) -> None:
    summary = "check a run's layout, and calculate its size and memory"
    parser = _command(commands, "plan", "plan:run", summary)
    parser.add_argument("--db", help="gives model.vocab_size and model.chunk_size")
    parser.add_argument("--out", metavar="RUN", help="check that a run could be kept there")
    _add_json(parser)
    _add_init(parser)
    _add_run_settings(parser)
    parser.set_defaults(multirun=False)


def _doctor(commands: Any) -> None:
    summary = "Show which kernel each operation uses on this machine, and check it"
    parser = _command(commands, "doctor", "doctor:run", summary)
    _add_precision(parser)
    _add_json(parser)


def _add_run_settings(parser: _Parser) -> Any:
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
    parser = _command(commands, "eval", "evaluate:run", summary)
    _add_model(parser)
    parser.add_argument("--db", type=Path, help="the database to retrieve from")
    _add_data(parser, "text, or prompts with completions, in place of the validation split")
    parser.add_argument(
        "--sequence-length", type=int, metavar="N", help="of the windows (default: the model's)"
    )
    parser.add_argument("--report", type=Path, metavar="FILE.html", help="write a page too")
    parser.add_argument(
        "--devices",
        type=int,
        metavar="N",
        help="in this node (default: torchrun's, or one model's)",
    )
    _add_json(parser)


def _generate(commands: Any) -> None:
    parser = _command(commands, "generate", "generate:run", "continue a prompt, with sources")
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
    _add_document_prefix(parser)
    parser.add_argument("--max-new-tokens", type=int, metavar="N", help="default: 64")
    parser.add_argument("--temperature", type=float, metavar="T", help="default: 1; 0 is greedy")
    parser.add_argument("--top-k", type=int, metavar="K", help="draw from the K likeliest tokens")
    parser.add_argument("--top-p", type=float, metavar="P", help="or from those that make up P")
    parser.add_argument("--repetition-penalty", type=float, metavar="F", help="default: 1, or none")
    parser.add_argument("--stop", action="append", metavar="TEXT", help="end before it; repeatable")
    parser.add_argument("--seed", type=int, metavar="N", help="makes sampling repeatable")
    _add_json(parser)


def _serve(commands: Any) -> None:
    summary = "answer OpenAI's HTTP API, with sources; set RETRO_API_KEY to require a key"
    parser = _command(commands, "serve", "serve:run", summary)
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


def _add_document_prefix(parser: _Parser) -> None:
    parser.add_argument(
        "--document-prefix",
        action="append",
        metavar="TEXT",
        help="search only documents whose ids start so; repeatable",
    )


def _convert(commands: Any) -> None:
    summary = "import a Hugging Face or NeMo model, or NeMo's or Megatron's token files"
    parser = _command(commands, "convert", "convert:run", summary)
    parser.add_argument(
        "source",
        metavar="SOURCE",
        help="a Hugging Face name or folder, a .nemo archive, or a .bin and .idx's prefix",
    )
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new folder")
    _add_json(parser)
    tokens = parser.add_argument_group("What the files do not say")
    _add_tokenizer(tokens)
    tokens.add_argument(
        "--pad-id", type=int, metavar="N", help="default: the data's or tokenizer's"
    )
    tokens.add_argument("--eos-id", type=int, metavar="N", help="default: the tokenizer's")
    tokens.add_argument(
        "--vocab-size", type=int, metavar="N", help="without a tokenizer (default: the ids in use)"
    )
    data = parser.add_argument_group("For data sets")
    data.add_argument(
        "--train-data", type=Path, metavar="PREFIX", help="train on this, and retrieve from SOURCE"
    )
    data.add_argument(
        "--neighbors",
        type=Path,
        nargs="+",
        action="extend",
        metavar="MAP",
        help="NeMo's map between the two, or its shards (default: search anew)",
    )
    data.add_argument(
        "--chunk-size",
        type=int,
        metavar="M",
        help=f"for Megatron's files, which have none (default: {DatabaseConfig.chunk_size})",
    )
    data.add_argument(
        "--validation-fraction",
        type=float,
        metavar="F",
        help=f"the last documents, to hold out (default: {DatabaseConfig.validation_fraction})",
    )


def _db(commands: Any) -> None:
    parser = commands.add_parser("db", help="inspect or search a database")
    actions = parser.add_subparsers(required=True, metavar="ACTION")
    info = _command(actions, "info", "database:info", "count what a database holds")
    search = _command(actions, "search", "database:search", "find passages like a text")
    for action in (info, search):
        action.add_argument("db", type=Path, metavar="DB")
        _add_json(action)
    search.add_argument("text", metavar="TEXT")
    search.add_argument("-k", type=int, default=5, metavar="N", help="passages (default: 5)")
    _add_document_prefix(search)


def _add_database_options(parser: _Parser) -> None:
    defaults = DatabaseConfig()
    tokenizer = parser.add_mutually_exclusive_group()
    _add_tokenizer(tokenizer)
    for group, name, metavar, meaning in (
        (tokenizer, "vocab_size", "N", "of the tokenizer trained otherwise"),
        (parser, "chunk_size", "M", "tokens between two searches"),
        (parser, "validation_fraction", "F", "share of the documents to hold out"),
    ):
        default = getattr(defaults, name)
        text = f"{meaning} (default: {default})"
        group.add_argument(flag_of(name), type=type(default), metavar=metavar, help=text)
    parser.add_argument("--retriever", choices=["lexical"], help="default: lexical")
    _add_reading_options(parser)


def _add_tokenizer(group: Any) -> None:
    group.add_argument(
        "--tokenizer",
        metavar="NAME_OR_PATH",
        help="a model or database folder, a SentencePiece file, or a Hugging Face name",
    )


def _add_data(parser: _Parser, meaning: str) -> None:
    parser.add_argument("--data", action="append", metavar="CORPUS", help=f"{meaning}; repeatable")
    _add_reading_options(parser)


def _add_reading_options(parser: _Parser) -> None:
    parser.add_argument("--text-field", metavar="NAME", help="of JSON Lines (default: text)")
    parser.add_argument("--encoding", metavar="NAME", help="of the files (default: utf-8)")


def _add_model(parser: _Parser) -> None:
    parser.add_argument("model", metavar="MODEL", help=_MODEL_HELP)
    _add_precision(parser)
    parser.add_argument(
        "--tensor-parallel",
        type=int,
        default=1,
        metavar="N",
        help="devices that share one copy (default: 1)",
    )


def _add_precision(parser: _Parser) -> None:
    parser.add_argument(
        "--precision", choices=["32", "bf16", "16"], help="default: the fastest on this machine"
    )


def _add_json(parser: _Parser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON value")


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def given(arguments: argparse.Namespace, *names: str) -> dict[str, Any]:
    """Those of the options `names` that the user set."""
    return {name: value for name in names if (value := getattr(arguments, name)) is not None}
