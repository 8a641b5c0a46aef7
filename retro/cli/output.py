"""Printing results and messages, none of which may steer the terminal."""

import json
import logging
import sys
import traceback
import warnings
from typing import Any

from retro.terminal import escaped, escaped_line

_plain_warning = warnings.formatwarning


def show(as_json: bool, value: object, text: str) -> None:
    """Print `value` or `text`."""
    shown = json.dumps(value) if as_json else escaped(text)
    encoding = sys.stdout.encoding or "utf-8"
    print(shown.encode(encoding, errors="backslashreplace").decode(encoding))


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
        is_ours = (self.name or "").partition(".")[0] == "retro"
        return (escaped_line if is_ours else escaped)(super().getMessage())


def _format_warning(*arguments: Any, **options: Any) -> str:
    return escaped(_plain_warning(*arguments, **options))


def _print_traceback(_: object, error: BaseException, __: object) -> None:
    print(escaped("".join(traceback.format_exception(error))), end="", file=sys.stderr)
