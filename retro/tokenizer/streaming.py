"""Text from tokens that arrive a few at a time."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import islice

from retro.tokenizer.base import Tokenizer
from retro.tokenizer.thinking import ReplySplitter, Thinking

_BROKEN = "\ufffd"  # what a part of a character decodes to
_NAMELESS = "token_id:"
_MAX_PREFIX_TOKENS = 8
_MAX_HELD_TOKENS = 64  # of bytes that never make a character


class Detokenizer:
    """Decodes incrementally, in whole characters, going on from the tokens `before`.

    Some tokenizers drop the space before a text's first word. So new tokens are decoded after a few
    old ones, the prefix, whose own text is then cut off.
    """

    def __init__(self, tokenizer: Tokenizer, before: Sequence[int] = ()) -> None:
        self._tokenizer = tokenizer
        self._prefix: list[int] = []
        self._prefix_text = ""
        self._held: list[int] = []  # the tokens of an unfinished character
        for token in islice(filter(tokenizer.has_text, reversed(before)), _MAX_PREFIX_TOKENS):
            self._prefix.insert(0, token)
            self._prefix_text = tokenizer.decode_plain(self._prefix)
            if self._prefix_text[:1] not in ("", _BROKEN):  # it starts with a whole character
                break

    def add(self, tokens: Iterable[int], is_last: bool = False) -> str:
        """Return the text that `tokens` complete. With `is_last`, hold nothing back."""
        added = list(filter(self._tokenizer.has_text, tokens))
        if not (added or is_last):
            return ""
        decode, prefix_text = self._tokenizer.decode_plain, self._prefix_text
        window = self._prefix + self._held + added
        text = decode(window)

        if _BROKEN in text and len(added) > 1:  # some decoders spoil all the bytes around a bad one
            *first, last = added
            return "".join(self.add([token]) for token in first) + self.add([last], is_last)
        if text.endswith(_BROKEN) and not is_last:
            complete = text.rstrip(_BROKEN)
            if complete.startswith(prefix_text) and complete != prefix_text:
                # The token finishes some characters, and starts another.
                self._prefix, self._held = window[-_MAX_PREFIX_TOKENS:], []
                self._prefix_text = decode(self._prefix).rstrip(_BROKEN)
                return complete[len(prefix_text) :]
            if len(self._held) < _MAX_HELD_TOKENS:
                self._held += added
                return ""

        new_tokens, self._held = self._held + added, []
        text_alone = decode(new_tokens)
        if text_alone:
            self._prefix, self._prefix_text = new_tokens, text_alone
        else:  # as a prefix, they would leave the next word at the start of a text
            self._prefix = window[-_MAX_PREFIX_TOKENS:]
            self._prefix_text = decode(self._prefix)
        if text.startswith(prefix_text):
            return text[len(prefix_text) :]
        return text_alone


@lru_cache(1 << 16)
def token_name(tokenizer: Tokenizer | None, token: int) -> str:
    """Return a token's text within a line, or `token_id:N` if it has none of its own."""
    text = Detokenizer(tokenizer, [token]).add([token]) if tokenizer else ""
    return text if text and _BROKEN not in text else f"{_NAMELESS}{token}"


class StopStrings:
    """Passes text on up to the first of `stops`, and holds back what may be the start of one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self._held = stops, ""
        self.found = False

    def add(self, text: str, is_last: bool = False) -> str:
        """Return the text that is now safe to show, and set `found` if a stop string ends it."""
        if self.found or not self._stops:
            return "" if self.found else text
        text, self._held = self._held + text, ""
        stop_starts = [text.find(stop) for stop in self._stops if stop in text]
        if stop_starts:
            self.found = True
            return text[: min(stop_starts)]
        if is_last:
            return text
        for start in range(max(0, len(text) - max(map(len, self._stops))), len(text)):
            if any(stop.startswith(text[start:]) for stop in self._stops):
                self._held = text[start:]
                return text[:start]
        return text


class StopFinder:
    """Tells which token completes one of `stops`, in the text that goes on from `before`.

    Thinking is passed over. In the answer it decodes only at a token that could complete one, so
    most tokens cost one look into a cache.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        stops: Sequence[str],
        before: Sequence[int],
        thinking: Thinking = Thinking.NEVER,
    ) -> None:
        self._splitter = ReplySplitter(thinking)
        self._tokenizer = tokenizer
        self._detokenizer, self._stop_strings = Detokenizer(tokenizer, before), StopStrings(stops)
        self._last_characters = {stop[-1] for stop in stops}
        self._undecoded: list[int] = []

    def is_completed_by(self, token: int) -> bool:
        """Take the next token, and return whether the text now has a stop string."""
        self._undecoded.append(token)
        name = token_name(self._tokenizer, token)
        may_complete = name.startswith(_NAMELESS) or not self._last_characters.isdisjoint(name)
        if self._splitter.is_answering and not may_complete:
            return False
        _, answer = self._splitter.add(self._detokenizer.add(self._undecoded))
        self._stop_strings.add(answer)
        self._undecoded = []
        return self._stop_strings.found
