"""Text from tokens that arrive a few at a time."""

from collections.abc import Iterable, Sequence

from retro.tokenizer.base import Tokenizer

_BROKEN = "\ufffd"  # what a part of a character decodes to
_MAX_CHARACTER_BYTES = 4
_MAX_HELD_TOKENS = 64  # of bytes that never make a character


class Detokenizer:
    """Continues the text of the tokens `before`, in whole characters.

    Some tokenizers drop the space before a text's first word, so new tokens are decoded after the
    latest old ones.
    """

    def __init__(self, tokenizer: Tokenizer, before: Sequence[int] = ()) -> None:
        self._tokenizer = tokenizer
        self._old: list[int] = []
        self._new: list[int] = []
        for token in filter(tokenizer.has_text, reversed(before)):
            self._old.insert(0, token)
            is_whole = not tokenizer.decode(self._old).startswith(_BROKEN)
            if is_whole or len(self._old) == _MAX_CHARACTER_BYTES:
                break

    def add(self, tokens: Iterable[int], is_last: bool = False) -> str:
        """The text that `tokens` complete. The last ones bring out any unfinished character."""
        self._new += filter(self._tokenizer.has_text, tokens)
        if not self._new:
            return ""
        decode = self._tokenizer.decode_plain
        old, whole = decode(self._old), decode(self._old + self._new)
        if whole.endswith(_BROKEN) and not is_last and len(self._new) < _MAX_HELD_TOKENS:
            return ""
        self._old, self._new = self._new, []
        return whole[len(old) :] if whole.startswith(old) else decode(self._old)


def token_name(tokenizer: Tokenizer | None, token: int) -> str:
    """A token's text within a line, or `token_id:N` if it has none of its own."""
    text = Detokenizer(tokenizer, [token]).add([token]) if tokenizer else ""
    return text if text and _BROKEN not in text else f"token_id:{token}"


class StopStrings:
    """Passes text on up to the first of `stops`, and holds back what may be the start of one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self._held = stops, ""
        self.found = False

    def add(self, text: str, is_last: bool = False) -> str:
        text = self._held + text
        places = [place for stop in self._stops if (place := text.find(stop)) >= 0]
        if places:
            self.found = True
            return text[: min(places)]
        for start in range(0 if is_last else len(text)):
            if any(stop.startswith(text[start:]) for stop in self._stops):
                self._held = text[start:]
                return text[:start]
        self._held = ""
        return text
