"""Formatting a request's output as a choice of OpenAI's responses."""

import dataclasses
from abc import ABC, abstractmethod

from retro.inference.answers import Reading
from retro.inference.request import Completion, Request
from retro.inference.sampler import Logprob
from retro.retrieval.passages.passage import Passage
from retro.server.protocol import Json
from retro.tokenizer import Tokenizer
from retro.tokenizer.streaming import Detokenizer, token_name
from retro.tokenizer.thinking import Thinking

_MIN_LOGPROB = -9999.0  # JSON has no infinity
_THINKING_FIELDS = ("reasoning", "reasoning_content")  # vLLM's name, and that of older clients


def passage_json(passage: Passage) -> Json:
    return {name: value for name, value in passage.to_dict().items() if name != "token_ids"}


class Choice(ABC):
    """Formats one request's outputs, which must be given in order."""

    def __init__(
        self, request: Request, tokenizer: Tokenizer | None, prompt: str, echo: bool
    ) -> None:
        self.request = request
        self.num_new_tokens = 0
        self._tokenizer = tokenizer
        self._echoed_prompt = prompt if echo else ""
        self._is_first = True
        self._chunks_end = 0  # the position up to which chunks have been formatted
        self._chunk_detokenizer = Detokenizer(tokenizer) if tokenizer else None

    def format(self, index: int, delta: Completion, streams: bool) -> Json:
        """Return choice number `index` of a response or an event, with what is in `delta`."""
        self.num_new_tokens += len(delta.token_ids)
        text = self._echoed_prompt + delta.text if self._is_first else delta.text
        route_fields = self._route_fields(text, delta, streams)
        self._is_first = False
        return {
            "index": index,
            **route_fields,
            "finish_reason": delta.finish_reason,
            "token_ids": delta.token_ids,
            "chunks": [self._next_chunk_text() for _ in delta.sources],
            "sources": [[passage_json(x) for x in passages] for passages in delta.sources],
        }

    @abstractmethod
    def _route_fields(self, text: str, delta: Completion, streams: bool) -> Json:
        """Return the text and the log-probabilities, in the shape that this route gives them."""

    def _next_chunk_text(self) -> str:
        start = max(self._chunks_end, self.request.prompt.num_added_tokens)
        self._chunks_end += self.request.model_config.chunk_size
        if self._chunk_detokenizer is None:
            return ""
        return self._chunk_detokenizer.add(self.request.tokens[start : self._chunks_end])


class TextChoice(Choice):
    """A choice of /v1/completions."""

    def __init__(
        self, request: Request, tokenizer: Tokenizer | None, prompt: str, echo: bool
    ) -> None:
        super().__init__(request, tokenizer, prompt, echo)
        # With `echo` the scored tokens start with the prompt, and otherwise after it.
        self._text_offset = 0
        tokens_before: list[int] = []
        if not echo:
            self._text_offset, tokens_before = len(prompt), request.prompt.tokens
        self._offset_detokenizer = Detokenizer(tokenizer, tokens_before) if tokenizer else None

    def _route_fields(self, text: str, delta: Completion, streams: bool) -> Json:
        logprobs = None
        if self.request.params.logprobs is not None:
            logprobs = self._format_logprobs(delta.prompt_logprobs + delta.logprobs)
        return {"text": text, "logprobs": logprobs}

    def _format_logprobs(self, entries: list[Logprob]) -> Json:
        columns: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for entry in entries:
            name = token_name(self._tokenizer, entry.token_id)
            logprob, top = None, None
            if entry.logprob is not None:
                logprob, top = max(entry.logprob, _MIN_LOGPROB), self._by_name(entry.top)
                top.setdefault(name, logprob)
            columns["tokens"].append(name)
            columns["token_logprobs"].append(logprob)
            columns["top_logprobs"].append(top)
            columns["text_offset"].append(self._text_offset)
            if self._offset_detokenizer:
                self._text_offset += len(self._offset_detokenizer.add([entry.token_id]))
        return columns

    def _by_name(self, top: dict[int, float]) -> dict[str, float]:
        """Return `top` by the tokens' names. Where two have the same name, keep the likelier."""
        named: dict[str, float] = {}
        for token, logprob in top.items():
            named.setdefault(token_name(self._tokenizer, token), max(logprob, _MIN_LOGPROB))
        return named


class ChatChoice(Choice):
    """A choice of /v1/chat/completions. Its first part has the passages, and its last citations."""

    def __init__(
        self, request: Request, tokenizer: Tokenizer | None, echoed: str, reading: Reading
    ) -> None:
        super().__init__(request, tokenizer, echoed, echo=True)
        self._reading = reading
        self._reply = ""

    def format(self, index: int, delta: Completion, streams: bool) -> Json:
        answer = self._reading.answer(delta, self._reply)
        self._reply += delta.text
        passages = answer.passages if self._is_first else []
        return {
            **super().format(index, dataclasses.replace(delta, text=answer.text), streams),
            "passages": [passage_json(passage) for passage in passages],
            "citations": [passage_json(citation) for citation in answer.citations],
        }

    def _route_fields(self, text: str, delta: Completion, streams: bool) -> Json:
        message: Json = {"content": text}
        knows_thinking = self.request.prompt.thinking is not Thinking.NEVER
        if delta.thinking or (knows_thinking and not streams):
            message |= dict.fromkeys(_THINKING_FIELDS, delta.thinking or None)
        if self._is_first:
            message = {"role": "assistant", **message}
        logprobs = None
        if self.request.params.logprobs is not None:
            logprobs = {"content": [self._format_logprob(entry) for entry in delta.logprobs]}
        return {"delta" if streams else "message": message, "logprobs": logprobs}

    def _format_logprob(self, entry: Logprob) -> Json:
        top = [self._format_token(token, logprob) for token, logprob in entry.top.items()]
        return self._format_token(entry.token_id, entry.logprob or 0.0) | {"top_logprobs": top}

    def _format_token(self, token: int, logprob: float) -> Json:
        name = token_name(self._tokenizer, token)
        has_text = name != token_name(None, token)
        utf8 = list(name.encode()) if has_text else None
        return {"token": name, "logprob": max(logprob, _MIN_LOGPROB), "bytes": utf8}
