"""Text from tokens that arrive a few at a time."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import islice

from retro.tokenizer.base import Tokenizer

_BROKEN = "\ufffd"  # what a part of a character decodes to
_MAX_OLD_TOKENS = 8
_MAX_HELD_TOKENS = 64  # of bytes that never make a character


class Detokenizer:
    """Continues the text of the tokens `before`, in whole characters.

    Some tokenizers drop the space before a text's first word, so new tokens are decoded after the
    latest old ones.
    """

    def __init__(self, tokenizer: Tokenizer, before: Sequence[int] = ()) -> None:
        self._tokenizer = tokenizer
        self._old: list[int] = []
        self._old_text = ""
        self._new: list[int] = []
        for token in islice(filter(tokenizer.has_text, reversed(before)), _MAX_OLD_TOKENS):
            self._old.insert(0, token)
            self._old_text = tokenizer.decode_plain(self._old)
            if self._old_text[:1] not in ("", _BROKEN):
                break

    def add(self, tokens: Iterable[int], is_last: bool = False) -> str:
        """The text that `tokens` complete. The last ones bring out any unfinished character."""
        added = list(filter(self._tokenizer.has_text, tokens))
        if not (added or is_last):
            return ""
        decode, old_text = self._tokenizer.decode_plain, self._old_text
        joined = self._old + self._new + added
        whole = decode(joined)
        if whole.endswith(_BROKEN) and not is_last:
            if len(added) > 1:  # some decoders spoil all the bytes before an unfinished character
                return "".join(self.add([token]) for token in added)
            complete = whole.rstrip(_BROKEN)
            if complete.startswith(old_text) and complete != old_text:
                self._old, self._new = joined[-_MAX_OLD_TOKENS:], []
                self._old_text = decode(self._old).rstrip(_BROKEN)
                return complete[len(old_text) :]
            if len(self._new) < _MAX_HELD_TOKENS:
                self._new += added
                return ""
        self._new += added
        alone = decode(self._new)
        # Tokens that decode to nothing alone would leave the next word at the start of a text.
        self._old = self._new if alone else joined[-_MAX_OLD_TOKENS:]
        self._old_text, self._new = alone or decode(self._old), []
        return whole[len(old_text) :] if whole.startswith(old_text) else alone


@lru_cache(1 << 16)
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
