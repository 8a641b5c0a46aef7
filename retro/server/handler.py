"""From a call's body to the engine's requests or a search's result, within a call's limits."""

import dataclasses
from collections.abc import Iterable
from typing import NamedTuple

from retro.errors import RetroError, require
from retro.inference.input_processor import Prompt, Text
from retro.inference.request import final_length
from retro.inference.scheduler import size_class
from retro.server.async_engine import AsyncEngine, Call
from retro.server.choices import ChatChoice, Choice, Json, TextChoice, passage_json
from retro.server.protocol import ApiError, ChatCompletionBody, CompletionBody, SearchBody
from retro.server.quota import Reservation
from retro.server.tasks import Resumable
from retro.tokenizer.chat import ChatEncoder

TEXT_BYTES = 1 << 19  # unless the cache is larger; nothing else runs while a text is tokenized
_BYTES_PER_TOKEN = 8  # about twice that of real text
_ALTERNATIVES_PER_TOKEN = 8  # so many take the memory of a token with its share of passages
_CHOICE_COST, _PASSAGE_COST, _FILTER_COST = 256, 64, 512  # as for `Chore`


class ReplyOptions(NamedTuple):
    """What a reply needs to know of its call."""

    choices: list[Choice]
    n: int
    streams_usage: bool


class CallHandler:
    """Its methods return work for the engine's thread."""

    def __init__(self, engine: AsyncEngine) -> None:
        self._engine, self._core = engine, engine.core
        self._tokenizer = tokenizer = engine.core.input_processor.tokenizer
        self.chat_encoder = ChatEncoder(tokenizer) if tokenizer and tokenizer.chat else None
        self._text_bytes = max(TEXT_BYTES, _BYTES_PER_TOKEN * self._core.max_length)

    def search(self, call: Call, content: bytes) -> Resumable[Json]:
        body = SearchBody.parse(content)
        if self._core.input_processor.db is None:
            raise ApiError(400, "this server has no database; start it with one")
        cost = 2 * len(body.query.encode()) + _PASSAGE_COST * body.k  # it is tokenized twice
        cost += _FILTER_COST * len(body.document_prefixes or [])
        self._engine.reserve(call, Reservation(("search", cost.bit_length()), 1, 0))
        yield cost
        db = self._engine.database()
        assert db is not None
        # What the client can get wrong fails first, as any later error may name the server's files.
        prefixes = db.checked_prefixes(body.document_prefixes)
        db.tokenizer.encode(body.query)
        try:
            found = db.search(body.query, body.k, document_prefixes=prefixes)
        except RetroError as error:
            raise self._engine.outage(error) from None
        return {"object": "list", "data": [passage_json(passage) for passage in found]}

    def completions(self, call: Call, content: bytes) -> Resumable[ReplyOptions]:
        body = CompletionBody.parse(content)
        self._check_choices(len(body.prompts) * body.n)
        for prompt in body.prompts:
            self._check_length("a prompt", "prompt", [prompt])
        yield len(content) + _CHOICE_COST * len(body.prompts) * body.n
        return (yield from self._start(call, body, body.prompts, TextChoice))

    def chat(self, call: Call, content: bytes) -> Resumable[ReplyOptions]:
        body = ChatCompletionBody.parse(content)
        if self.chat_encoder is None:
            raise ApiError(400, "this model's tokenizer has no chat template; use /v1/completions")
        self._check_choices(body.n)
        messages = [message.for_template() for message in body.messages]
        self._check_length("the chat", "messages", (text for x in messages for text in x.values()))
        yield len(content) + _CHOICE_COST * body.n
        prompt = self.chat_encoder.encode(messages)
        return (yield from self._start(call, body, [prompt], ChatChoice))

    def _start(
        self,
        call: Call,
        body: CompletionBody | ChatCompletionBody,
        texts: list[Text],
        kind: type[Choice],
    ) -> Resumable[ReplyOptions]:
        """Tokenize a call, admit it, and submit a request for each choice."""
        prompts, tokens = yield from self._read(body, texts)
        given = body.n * sum(len(prompt.tokens) for prompt in prompts)
        new = body.n * sum(self._new_tokens(body, prompt) for prompt in prompts)
        reservation = Reservation(size_class(given, new), len(prompts) * body.n, tokens)
        self._engine.reserve(call, reservation)
        tokenizer, choices = self._tokenizer, []
        for text, prompt in zip(texts, prompts, strict=True):
            spelt = text if isinstance(text, str) else tokenizer.decode(text) if tokenizer else ""
            for choice in range(body.n):
                params = body.params(choice, self._new_tokens(body, prompt))
                request = self._core.make_request(prompt, params)
                choices.append(kind(request, tokenizer, spelt, body.echo))
                yield None
        self._engine.add_requests(call, [choice.request for choice in choices], body.stream)
        return ReplyOptions(choices, body.n, body.stream_options.include_usage)

    def _read(
        self, body: CompletionBody | ChatCompletionBody, texts: list[Text]
    ) -> Resumable[tuple[list[Prompt], int]]:
        """Return the prompts, and the tokens that the call counts as. Stop once it is too many."""
        tokens, prompts, encoded = 0, [], []
        for context in body.contexts or []:
            self._check_length("a context", "contexts", [context])
            encoded.append(self._core.input_processor.encode(context, "context"))
            self._check_tokens(tokens := tokens + len(texts) * len(encoded[-1]))
            yield None
        contexts = None if body.contexts is None else encoded
        # Its database cannot vanish, so that its errors are about the call alone.
        input_processor = dataclasses.replace(
            self._core.input_processor, db=self._engine.database()
        )
        for text in texts:
            if not body.add_special_tokens:
                text = input_processor.encode(text, "prompt")  # as ids get no first token
            prompt = input_processor.process(text, body.align, contexts, body.document_prefixes)
            given, new = len(prompt.tokens), self._new_tokens(body, prompt)
            self._core.check_fits(given, new)
            scored = new + (given if body.scores_prompt else 0)
            alternatives = scored * ((body.alternatives or 1) - 1) // _ALTERNATIVES_PER_TOKEN
            self._check_tokens(tokens := tokens + body.n * (given + new + alternatives))
            prompts.append(prompt)
            yield None
        return prompts, tokens

    def _new_tokens(self, body: CompletionBody | ChatCompletionBody, prompt: Prompt) -> int:
        given = len(prompt.tokens)
        room = min(self._core.max_length, self._engine.max_call_tokens // body.n) - given
        return final_length(self._core.model_config, given, body.new_tokens(room)) - given

    def _check_choices(self, choices: int) -> None:
        if choices > (most := self._engine.max_requests):
            raise ApiError(
                400, f"that is {choices:,} choices; ask for at most {most:,} in one call", "n"
            )

    def _check_length(self, name: str, field: str, texts: Iterable[Text]) -> None:
        if sum(len(text.encode()) for text in texts if isinstance(text, str)) > self._text_bytes:
            raise ApiError(400, f"{name} is over {self._text_bytes:,} bytes; shorten it", field)

    def _check_tokens(self, tokens: int) -> None:
        require(
            tokens <= self._engine.max_call_tokens,
            "the prompts, contexts, new tokens and top log-probabilities of all choices come to "
            f"over {self._engine.max_call_tokens:,} tokens; lower max_tokens or n, or split the call",
        )
