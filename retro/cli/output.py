"""Printing results."""

import json
import re
import sys

_CONTROL_CHARACTERS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def show(as_json: bool, value: object, text: str) -> None:
    """Print `value` or `text`. Control characters from a corpus must not steer the terminal."""
    shown = json.dumps(value) if as_json else _CONTROL_CHARACTERS.sub("\ufffd", text)
    encoding = sys.stdout.encoding or "utf-8"
    print(shown.encode(encoding, errors="backslashreplace").decode(encoding))
