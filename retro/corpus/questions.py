"""Questions with their answers: as records, in SQuAD's layout, or as conversations."""

import ast
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from retro.corpus.examples import Kind
from retro.corpus.pairs import CONTEXT_FIELDS, contexts_of, text_in
from retro.corpus.readers.json_stream import try_parse
from retro.corpus.records import Fields, Record, get_field
from retro.errors import require

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
_MOST_MESSAGES = 4096
_MOST_LITERAL_CHARACTERS = 1 << 16


class Question(NamedTuple):
    """A conversation that ends in a question, and the replies that are right."""

    location: str  # its file and line
    messages: tuple[dict[str, str], ...]  # each with "role" and "content"
    answers: tuple[str, ...]  # none if it cannot be answered
    contexts: tuple[str, ...] | None  # the text that it was asked about


class Questions(list[Question]):
    """Questions with answers, as opposed to documents."""


def _questions(record: Record) -> Iterator[Question]:
    if get_field(record.fields, "question") is not None:
        yield _question(record, contexts_of(record))
    elif get_field(record.fields, "paragraphs") is not None:
        for paragraph in _records_in(record, "paragraphs"):
            contexts = contexts_of(paragraph)
            yield from (_question(asked, contexts) for asked in _records_in(paragraph, "qas"))
    else:
        yield from _turns(record)


def _question(record: Record, contexts: tuple[str, ...] | None) -> Question:
    location = record.location
    text = text_in(get_field(record.fields, "question"), "question", location).strip()
    require(text, f"{location} has an empty question; fill it in, or remove the record")
    return Question(location, ({"role": "user", "content": text},), _answers(record), contexts)


def _answers(record: Record) -> tuple[str, ...]:
    """Return the answers, which may be one text, a list of texts or records, or {"text": [...]}."""
    value = _nested(record, "answers")
    if value is None:
        value = _nested(record, "answer")
    if isinstance(value, dict):
        value = get_field(value, "text")
    items = value if isinstance(value, list | tuple) else [value]
    texts = (get_field(item, "text") if isinstance(item, dict) else item for item in items)
    texts = (str(text) if isinstance(text, bool) else text for text in texts)
    answers = [text_in(text, "answers", record.location).strip() for text in texts]
    require(
        any(answers) or not answers,
        f"{record.location} has an empty answer; fill it in, or give [] if there is none",
    )
    return tuple(dict.fromkeys(filter(None, answers)))


def _turns(record: Record) -> Iterator[Question]:
    """Yield each of the assistant's replies to a user, with the conversation before it."""
    location, contexts = record.location, contexts_of(record)
    messages = tuple(_message(x.fields, location) for x in _records_in(record, "messages"))
    require(
        len(messages) <= _MOST_MESSAGES, f"{location} has over {_MOST_MESSAGES} messages; split it"
    )
    roles = [message["role"] for message in messages]
    replies = [n for n in range(1, len(roles)) if roles[n - 1 : n + 1] == ["user", "assistant"]]
    require(replies, f"{location} has no reply of the assistant to a user; add one")
    for number in replies:
        reply = messages[number]["content"].strip()
        require(reply, f"{location} has an empty reply; fill it in, or remove it")
        yield Question(location, messages[:number], (reply,), contexts)


def _message(fields: Fields, location: str) -> dict[str, str]:
    role = text_in(get_field(fields, "role"), "role", location).strip().lower()
    require(role in _ROLES, f"{location} has the role {role!r}; use system, user or assistant")
    content = get_field(fields, "content")
    parts = content if isinstance(content, list) else [content]
    texts = (get_field(part, "text") if isinstance(part, dict) else part for part in parts)
    text = "\n".join(text_in(text, "content", location) for text in texts)
    return {"role": _ROLES[role], "content": text}


def _records_in(record: Record, name: str) -> Iterator[Record]:
    """Yield the records that the field `name` lists."""
    items = _nested(record, name)
    require(
        isinstance(items, list) and all(isinstance(item, dict) for item in items),
        f"{record.location} has no list of records in a field {name!r}; give it one",
    )
    for number, fields in enumerate(items, start=1):
        yield Record(f"{record.location}, {name} {number}", number, fields)


def _nested(record: Record, name: str) -> Any:
    """Return a field. A table's cell may spell a list as JSON, or as pandas writes one."""
    value = get_field(record.fields, name)
    if not (record.is_row and isinstance(value, str) and value.lstrip().startswith(("[", "{"))):
        return value
    if (parsed := try_parse(value)) is not None:
        return parsed
    if len(value) <= _MOST_LITERAL_CHARACTERS:
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return ast.literal_eval(value.strip())  # which runs nothing
    return value


QUESTIONS = Kind(
    "questions",
    "questions with answers",
    [("question", "answers"), ("question", "answer"), ("paragraphs",), ("messages",)],
    ("question", "messages", "paragraphs"),
    CONTEXT_FIELDS,
    _questions,
    Questions,
)
