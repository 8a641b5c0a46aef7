"""Making text safe for a terminal, which would obey the control codes in a name or a document."""

import re

# Control characters but the tab and the line end, and the two that reverse the text after them.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202d\u202e]")


def escaped(text: str) -> str:
    """Replace the control characters in `text`."""
    return _CONTROLS.sub("\ufffd", text)


def escaped_line(text: str) -> str:
    """Escape a message, and keep it on one line, so that a name in it cannot pose as another."""
    return escaped(" ".join(text.splitlines()))
