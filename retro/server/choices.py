"""The parts of completions, as the choices of OpenAI's responses."""

from abc import ABC, abstractmethod
from typing import Any

from retro.inference.request import Completion, Request
from retro.inference.sampler import Logprob
from retro.retrieval.database import Passage
from retro.tokenizer import Tokenizer
from retro.tokenizer.streaming import Detokenizer, token_name

Json = dict[str, Any]

_LEAST_LOGPROB = -9999.0  # JSON has no infinity


def passage_json(passage: Passage) -> Json:
    return {"document": passage.document, "text": passage.text, "score": passage.score}


class Choice(ABC):
    """Formats one request's parts, in their order."""

    def __init__(
        self, request: Request, tokenizer: Tokenizer | None, prompt: str, echo: bool
    ) -> None:
        self.request, self._tokenizer = request, tokenizer
        self._echoed = prompt if echo else ""
        self.new_tokens = self._chunked = 0
        self._chunks = tokenizer and Detokenizer(tokenizer)
        self._is_first = True

    def format(self, index: int, part: Completion, streams: bool) -> Json:
        self.new_tokens += len(part.token_ids)
        own = self._own_fields(self._echoed * self._is_first + part.text, part, streams)
        self._is_first = False
        return {
            "index": index,
            **own,
            "finish_reason": part.finish_reason,
            "token_ids": part.token_ids,
            "chunks": [self._next_chunk() for _ in part.sources],
            "sources": [[passage_json(x) for x in passages] for passages in part.sources],
        }

    @abstractmethod
    def _own_fields(self, text: str, part: Completion, streams: bool) -> Json: ...

    def _next_chunk(self) -> str:
        start = max(self._chunked, self.request.prompt.num_added_tokens)
        self._chunked += self.request.config.chunk_size
        return self._chunks.add(self.request.tokens[start : self._chunked]) if self._chunks else ""

    def _named(self, token: int, logprob: float) -> tuple[str, float]:
        return token_name(self._tokenizer, token), max(logprob, _LEAST_LOGPROB)


class TextChoice(Choice):
    def __init__(
        self, request: Request, tokenizer: Tokenizer | None, prompt: str, echo: bool
    ) -> None:
        super().__init__(request, tokenizer, prompt, echo)
        self._offset = 0 if echo else len(prompt)
        self._text = tokenizer and Detokenizer(tokenizer, () if echo else request.prompt.tokens)

    def _own_fields(self, text: str, part: Completion, streams: bool) -> Json:
        is_scored = self.request.params.logprobs is not None
        return {
            "text": text,
            "logprobs": self._logprobs(part.prompt_logprobs + part.logprobs) if is_scored else None,
        }

    def _logprobs(self, entries: list[Logprob]) -> Json:
        columns: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for entry in entries:
            name, logprob = self._named(entry.token_id, entry.logprob or 0.0)
            # Of two tokens with one name, the likelier stands.
            top: dict[str, float] = {}
            for other in (*entry.top.items(), (entry.token_id, logprob)):
                top.setdefault(*self._named(*other))
            row = (name, None, None) if entry.logprob is None else (name, logprob, top)
            for column, value in zip(columns.values(), (*row, self._offset), strict=True):
                column.append(value)
            self._offset += len(self._text.add([entry.token_id])) if self._text else 0
        return columns


class ChatChoice(Choice):
    def _own_fields(self, text: str, part: Completion, streams: bool) -> Json:
        message = {"role": "assistant"} if self._is_first else {}
        scored = [
            self._scored(x.token_id, x.logprob or 0.0)
            | {"top_logprobs": [self._scored(*other) for other in x.top.items()]}
            for x in part.logprobs
        ]
        return {
            "delta" if streams else "message": message | {"content": text},
            "logprobs": None if self.request.params.logprobs is None else {"content": scored},
        }

    def _scored(self, token: int, logprob: float) -> Json:
        name, logprob = self._named(token, logprob)
        spelt = None if name == token_name(None, token) else list(name.encode())
        return {"token": name, "logprob": logprob, "bytes": spelt}
