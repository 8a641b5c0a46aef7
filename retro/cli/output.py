"""Printing results and messages, none of which may steer the terminal."""

import ast
import json
import logging
import re
import shlex
import sys
import traceback
import warnings
from typing import Any

from retro.cli.arguments import flag_of
from retro.cli.parser import make_parser
from retro.terminal import escaped, escaped_line

_plain_warning = warnings.formatwarning
_COMMANDS = {
    "retro.prepare": "retro prepare",
    "retro.train": "retro train",
    "retro.retrofit": "retro retrofit",
    "retro.plan": "retro plan",
    "retro.evaluate": "retro eval",
    "Database.add": "retro db add",
    "Database.sync": "retro db sync",
    "Database.ids": "retro db list",
    "Database.remove": "retro db remove",
    "Database.search": "retro db search",
    "Database.compact": "retro db compact",
}
_BACKTICKED = re.compile(r"`([\w.]+(?:[=(][^`]{1,4096})?)`")


def show(as_json: bool, value: object, text: str) -> None:
    """Print `value` as JSON, or else `text`."""
    write(f"{json.dumps(value) if as_json else text}\n")


def write(text: str) -> None:
    """Print `text` at once, with no line end added."""
    encoding = sys.stdout.encoding or "utf-8"
    shown = escaped(text).encode(encoding, errors="backslashreplace").decode(encoding)
    print(shown, end="", flush=True)


def in_command_words(message: str) -> str:
    """Respell the Python in a library's message for the command line, as `out` becomes --out."""
    if "`" not in message:
        return message
    flags = make_parser().flags()

    def respelt(match: re.Match[str]) -> str:
        try:
            return _command_words(ast.parse(match[1]).body[0], flags)
        except (SyntaxError, ValueError, TypeError, KeyError, RecursionError, MemoryError):
            return match[0]  # it names nothing that a command has

    return _BACKTICKED.sub(respelt, message)


def _command_words(node: ast.AST, flags: set[str]) -> str:
    match node:
        case ast.Expr(ast.Name("metadata_fields")):
            return "--metadata-field"
        case ast.Expr(ast.Name(name)) if flag_of(name) in flags:
            return flag_of(name)
        case ast.Assign([ast.Name(name)], value) if flag_of(name) in flags:
            return _option_words(name, value)
        case ast.Expr(ast.Attribute() as function):
            return _COMMANDS[ast.unparse(function)]
        case ast.Expr(ast.Call(function, arguments, keywords)):
            options = [_option_words(str(x.arg), x.value) for x in keywords]
            words = [_COMMANDS[ast.unparse(function)], *map(_value_word, arguments), *options]
            return " ".join(words)
    raise KeyError(node)


def _option_words(name: str, value: ast.expr) -> str:
    if isinstance(value, ast.Constant) and value.value is True:
        return flag_of(name)
    return f"{flag_of(name)} {_value_word(value)}"


def _value_word(value: ast.expr) -> str:
    if isinstance(value, ast.Name):  # a placeholder, such as CORPUS
        return value.id
    return shlex.quote(str(ast.literal_eval(value)))


def log_to_stderr() -> None:
    """Show our progress, and escape whatever any library logs, warns of or raises."""
    logger = logging.getLogger("retro")
    logger.handlers = [logging.StreamHandler()]
    logger.setLevel(logging.INFO)
    logger.propagate = False
    logging.setLogRecordFactory(_EscapedRecord)
    warnings.formatwarning = _format_warning
    sys.excepthook = _print_traceback


class _EscapedRecord(logging.LogRecord):
    def getMessage(self) -> str:  # noqa: N802
        if (self.name or "").partition(".")[0] == "retro":
            return escaped_line(in_command_words(super().getMessage()))
        return escaped(super().getMessage())


def _format_warning(*arguments: Any, **options: Any) -> str:
    return escaped(_plain_warning(*arguments, **options))


def _print_traceback(_: object, error: BaseException, __: object) -> None:
    print(escaped("".join(traceback.format_exception(error))), end="", file=sys.stderr)
