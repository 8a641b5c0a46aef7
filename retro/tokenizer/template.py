"""Conversations as text, by a chat template whose ways are found by trying it."""

import datetime
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress

from retro.errors import RetroError, import_extra, one_line, require
from retro.tokenizer.base import Tokenizer
from retro.tokenizer.thinking import (
    CLOSING_TAG,
    OPENING_TAG,
    Thinking,
    knows_thinking,
    without_thinking,
)

Message = Mapping[str, str]  # with "role" and "content"

_THINKING_FIELDS = ("reasoning", "reasoning_content", "thinking")  # of a message
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_MARK = "Zq7mark"  # which no template writes by itself
_QUESTION = {"role": "user", "content": "a"}


class ChatTemplate:
    """Renders a tokenizer's template. With `today`, the template is told that date."""

    def __init__(self, tokenizer: Tokenizer, today: datetime.date | None = None) -> None:
        assert tokenizer.chat is not None, "only a tokenizer with a template can chat"
        templates = import_extra("transformers.utils.chat_template_utils", "hf")
        self._render_in_sandbox = templates.render_jinja_template
        self._settings = dict(tokenizer.chat)
        if today:  # in the source, as transformers passes a template no function
            self._settings["chat_template"] = _TODAY.sub(
                lambda call: json.dumps(today.strftime(call[2])), tokenizer.chat["chat_template"]
            )
        self.knows_thinking = knows_thinking(tokenizer)
        self._takes_system = _MARK in self._probe([{"role": "system", "content": _MARK}, _QUESTION])
        on, off = (self._probe([_QUESTION], think=x) for x in (True, False))
        self._has_switch = self.knows_thinking and on != off
        self.thinks_by_default = self.knows_thinking and Thinking.after(off) is Thinking.OPEN
        self.can_think = self._has_switch or self.thinks_by_default  # if it is told to

    def render(self, messages: Sequence[Message], think: bool | None = None) -> str:
        """Return the text of `messages`, followed by that which opens the reply.

        If `think` is None, thinking is off wherever the template has a switch for it.
        """
        require(
            think is None or isinstance(think, bool),
            f"`think` is {think!r}; it must be True, False or None",
        )
        require(
            not think or self.can_think,
            "this model's chat template has no way to switch thinking on; leave `think` out",
        )
        text = self._render_adapted(messages, bool(think))
        if think is False and self.knows_thinking and not self._has_switch:
            empty_blocks = {
                Thinking.OPEN: f"\n{CLOSING_TAG}\n\n",
                Thinking.POSSIBLE: f"{OPENING_TAG}\n\n{CLOSING_TAG}\n\n",
            }
            text += empty_blocks.get(Thinking.after(text), "")
        return text

    def after_reply(self) -> str:
        """Return the text with which the template ends an assistant's turn."""
        messages = [_QUESTION, {"role": "assistant", "content": _MARK}]
        return self._probe(messages, opens_reply=False).partition(_MARK)[2]

    def answer_only(self, message: Message) -> Message:
        """Leave out an earlier turn's thinking, which models are trained not to see again."""
        kept = {name: text for name, text in message.items() if name not in _THINKING_FIELDS}
        if self.knows_thinking and kept["role"] == "assistant":
            kept["content"] = without_thinking(kept["content"])
        return kept

    def _render_adapted(self, messages: Sequence[Message], think: bool) -> str:
        """Render `messages`, with their turns joined if the template refuses or drops a role."""
        if self._takes_system or all(x["role"] != "system" for x in messages):
            try:
                return self._render(messages, think)
            except RetroError:
                with suppress(RetroError):
                    return self._render(_alternating(messages, self._takes_system), think)
                raise
        return self._render(_alternating(messages, keeps_system=False), think)

    def _probe(
        self, messages: Sequence[Message], think: bool = False, opens_reply: bool = True
    ) -> str:
        """Return the text of `messages`, or none if the template refuses them."""
        try:
            return self._render(messages, think, opens_reply)
        except RetroError:
            return ""

    def _render(self, messages: Sequence[Message], think: bool, opens_reply: bool = True) -> str:
        options = {"add_generation_prompt": opens_reply, **self._settings}
        if self.knows_thinking:
            options["enable_thinking"] = think
        try:
            (text,), _ = self._render_in_sandbox([list(messages)], **options)
        except Exception as error:  # a template may raise anything
            raise RetroError(
                f"the model's chat template refused these messages ({one_line(error)})"
            ) from error
        return str(text)


def _alternating(messages: Sequence[Message], keeps_system: bool) -> list[Message]:
    """Return a conversation in which the user speaks first, and nobody speaks twice in a row.

    A system message becomes the user's, unless it starts the conversation and `keeps_system`.
    """
    turns: list[tuple[str, list[str]]] = []
    for message in messages:
        role, previous = message["role"], turns[-1][0] if turns else "system"
        if role == "system" and not (keeps_system and previous == "system"):
            role = "user"
        if role == "assistant" and previous == "system":  # a greeting
            turns.append(("user", []))
        if not turns or turns[-1][0] != role:
            turns.append((role, []))
        turns[-1][1].append(message["content"])
    return [{"role": role, "content": "\n\n".join(texts)} for role, texts in turns]
