"""What the parsers of all commands share."""

import argparse
import itertools
import re
from typing import Any, NoReturn

from retro.errors import RetroError, require, require_known

MODEL_HELP = "a model folder, a run, a checkpoint, or a Hugging Face name or folder"
_MAY_BE_EMPTY = (
    "--prompt",
    "--id-field",
    "--id-prefix",
    "--metadata-field",
    "--query-prefix",
    "--passage-prefix",
)


class _StoreOnce(argparse.Action):
    """Stores a value, and refuses a second one, with which argparse would replace the first."""

    def __call__(self, parser: Any, namespace: Any, value: Any, flag: str | None = None) -> None:
        seen = vars(namespace).setdefault("seen_options", {})
        if value not in [seen.setdefault(self.dest, value)]:  # as nan differs from itself
            parser.error(f"{flag} is given twice, as {seen[self.dest]} and {value}; give it once")
        setattr(namespace, self.dest, value)


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options, allow_abbrev=False)
        self.register("action", None, _StoreOnce)

    def error(self, message: str) -> NoReturn:
        raise RetroError(f"{message}; see {self.prog} --help")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """Name a misspelt option first, and let a list of words stand on both sides of options."""
        if not self.get_default("handler"):
            return super().parse_known_args(args, namespace)
        words = args[: args.index("--")] if "--" in args else args
        flags = [word.split("=")[0] for word in words if re.fullmatch(r"--[\w-]+(=.*)?", word)]
        require_known(flags, self._option_string_actions)
        for flag in flags:
            opposite = f"--no-{flag[2:]}"
            require(opposite not in flags, f"{flag} and {opposite} are both given; give just one")
        for flag, value in itertools.pairwise(words):  # as from a shell variable that is not set
            require(
                value or flag in _MAY_BE_EMPTY or not self._takes_value(flag),
                f"{flag} is empty; give it a value, or leave it out",
            )
        namespace, rest = super().parse_known_args(args, namespace)
        if hasattr(namespace, "words"):
            namespace.words += [word for word in rest if not _is_flag(word)]
            rest = [word for word in rest if _is_flag(word)]
        return namespace, rest

    def flags(self) -> set[str]:
        """Return the options of this parser, and of all the commands below it."""
        found = set(self._option_string_actions)
        for action in self._actions:
            if isinstance(action, argparse._SubParsersAction):
                found.update(*(command.flags() for command in action.choices.values()))
        return found

    def _takes_value(self, flag: str) -> bool:
        return flag in self._option_string_actions and self._option_string_actions[flag].nargs != 0


def _is_flag(word: str) -> bool:
    return word.startswith("-") and word != "-"


def add_command(commands: Any, name: str, handler: str, summary: str) -> Parser:
    parser: Parser = commands.add_parser(name, help=summary, description=summary)
    parser.set_defaults(handler=handler)
    return parser


def add_json(parser: Parser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON value")


def add_model(parser: Parser) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    add_precision(parser)
    parser.add_argument(
        "--tensor-parallel",
        type=int,
        default=1,
        metavar="N",
        help="devices that share one copy (default: 1)",
    )


def add_speculate(parser: Parser) -> None:
    parser.add_argument(
        "--speculate",
        action=argparse.BooleanOptionalAction,
        help="always or never check guessed tokens ahead, for speed (default: where it pays)",
    )


def add_precision(parser: Parser, default: str = "the fastest on this machine") -> None:
    parser.add_argument("--precision", choices=["32", "bf16", "16"], help=f"default: {default}")


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def given(arguments: argparse.Namespace, *names: str) -> dict[str, Any]:
    """Return those of the options `names` that the user has set."""
    return {name: value for name in names if (value := getattr(arguments, name)) is not None}
