"""From a call's body to the engine's requests or a search's result, within a call's limits."""

import dataclasses
from collections.abc import Iterable

from retro.errors import RetroError, require
from retro.inference.input_processor import Prompt, Text
from retro.inference.request import final_length
from retro.inference.scheduler import size_class_of
from retro.server.async_engine import AsyncEngine, Call
from retro.server.choices import ChatChoice, Choice, TextChoice, passage_json
from retro.server.protocol import (
    ApiError,
    ChatCompletionBody,
    CompletionBody,
    GenerationBody,
    Json,
    SearchBody,
)
from retro.server.quota import Reservation
from retro.server.replies import Reply
from retro.server.tasks import Resumable
from retro.tokenizer.chat import ChatEncoder

_MAX_TEXT_BYTES = 1 << 19  # unless the cache is larger; nothing else runs while a text is tokenized
_BYTES_PER_TOKEN = 8  # about twice that of real text
_TOP_LOGPROBS_PER_TOKEN = 8  # this many take as much memory as a token with its share of passages
_CHOICE_COST, _PASSAGE_COST, _PREFIX_COST = 256, 64, 512  # in the unit of `Task.cost`


class CallHandler:
    """The work behind each POST route, as generators that the engine's thread runs as tasks."""

    def __init__(self, engine: AsyncEngine, model_name: str) -> None:
        self._engine = engine
        self._core = engine.core
        self._model_name = model_name
        self._tokenizer = tokenizer = engine.core.input_processor.tokenizer
        self.chat_encoder = ChatEncoder(tokenizer) if tokenizer and tokenizer.chat else None
        self._max_text_bytes = max(_MAX_TEXT_BYTES, _BYTES_PER_TOKEN * self._core.max_length)

    def search(self, call: Call, content: bytes) -> Resumable[Json]:
        """Search the database, and return the response."""
        body = SearchBody.parse(content)
        if self._core.input_processor.db is None:
            raise ApiError(400, "this server has no database; start it with one")
        cost = 2 * len(body.query.encode()) + _PASSAGE_COST * body.k  # it is tokenized twice
        cost += _PREFIX_COST * len(body.document_prefixes or [])
        self._engine.reserve(call, Reservation(("search", cost.bit_length()), requests=1, amount=0))
        yield cost
        db = self._engine.database()
        assert db is not None
        # What the client can get wrong fails first, as any later error may name the server's files.
        prefixes = db.checked_prefixes(body.document_prefixes)
        db.tokenizer.encode(body.query)
        try:
            passages = db.search(body.query, body.k, document_prefixes=prefixes)
        except RetroError as error:
            raise self._engine.report_outage(error) from None
        return {"object": "list", "data": [passage_json(passage) for passage in passages]}

    def completions(self, call: Call, content: bytes) -> Resumable[Reply]:
        """Start generating for a call's prompts, and return the reply that will follow them."""
        body = CompletionBody.parse(content)
        num_choices = len(body.prompts) * body.n
        self._check_choices(num_choices)
        for prompt in body.prompts:
            self._check_bytes("a prompt", "prompt", [prompt])
        yield len(content) + _CHOICE_COST * num_choices
        return (yield from self._add_requests(call, body, body.prompts, TextChoice))

    def chat(self, call: Call, content: bytes) -> Resumable[Reply]:
        """Start generating for a call's messages, and return the reply that will follow them."""
        body = ChatCompletionBody.parse(content)
        if self.chat_encoder is None:
            raise ApiError(400, "this model's tokenizer has no chat template; use /v1/completions")
        self._check_choices(body.n)
        messages = [message.for_template() for message in body.messages]
        self._check_bytes("the chat", "messages", (text for x in messages for text in x.values()))
        yield len(content) + _CHOICE_COST * body.n
        prompt = self.chat_encoder.encode(messages)
        return (yield from self._add_requests(call, body, [prompt], ChatChoice))

    def _add_requests(
        self, call: Call, body: GenerationBody, texts: list[Text], choice_class: type[Choice]
    ) -> Resumable[Reply]:
        """Tokenize a call, reserve its quota, and add a request for each choice."""
        prompts, call_tokens = yield from self._tokenize(body, texts)
        prompt_tokens = body.n * sum(len(prompt.tokens) for prompt in prompts)
        new_tokens = body.n * sum(self._new_tokens(body, prompt) for prompt in prompts)
        size_class = size_class_of(prompt_tokens, new_tokens)
        self._engine.reserve(call, Reservation(size_class, len(prompts) * body.n, call_tokens))
        choices = []
        for text, prompt in zip(texts, prompts, strict=True):
            prompt_text = self._as_string(text)
            for index in range(body.n):
                params = body.params(index, self._new_tokens(body, prompt))
                request = self._core.make_request(prompt, params)
                choices.append(choice_class(request, self._tokenizer, prompt_text, body.echo))
                yield None
        self._engine.add_requests(call, [choice.request for choice in choices], body.stream)
        return Reply(self._engine, call, self._model_name, body, choices)

    def _tokenize(
        self, body: GenerationBody, texts: list[Text]
    ) -> Resumable[tuple[list[Prompt], int]]:
        """Return the prompts, and the tokens that the call counts as. Stop once it has too many."""
        call_tokens, encoded_contexts = 0, []
        for context in body.contexts or []:
            self._check_bytes("a context", "contexts", [context])
            encoded_contexts.append(self._core.input_processor.encode(context, "context"))
            call_tokens += len(texts) * len(encoded_contexts[-1])
            self._check_tokens(call_tokens)
            yield None
        contexts = None if body.contexts is None else encoded_contexts

        # A pinned database cannot vanish, so any error from here on is about the call alone.
        processor = dataclasses.replace(self._core.input_processor, db=self._engine.database())
        prompts = []
        for text in texts:
            if not body.add_special_tokens:
                text = processor.encode(text, "prompt")  # as ids get no beginning-of-text token
            prompt = processor.process(text, body.align, contexts, body.document_prefixes)
            self._core.check_fits(len(prompt.tokens), self._new_tokens(body, prompt))
            call_tokens += body.n * self._choice_tokens(body, prompt)
            self._check_tokens(call_tokens)
            prompts.append(prompt)
            yield None
        return prompts, call_tokens

    def _as_string(self, text: Text) -> str:
        if isinstance(text, str):
            return text
        return self._tokenizer.decode(text) if self._tokenizer else ""

    def _new_tokens(self, body: GenerationBody, prompt: Prompt) -> int:
        """Return the most tokens that one choice will generate for `prompt`."""
        prompt_length = len(prompt.tokens)
        max_length = min(self._core.max_length, self._engine.max_call_tokens // body.n)
        wanted = body.max_new_tokens(room=max_length - prompt_length)
        return final_length(self._core.model_config, prompt_length, wanted) - prompt_length

    def _choice_tokens(self, body: GenerationBody, prompt: Prompt) -> int:
        """Return the tokens that one choice counts as, with its top log-probabilities."""
        new_tokens = self._new_tokens(body, prompt)
        length = len(prompt.tokens) + new_tokens
        num_scored = length if body.scores_prompt else new_tokens
        num_extra_logprobs = num_scored * max(0, (body.num_top_logprobs or 0) - 1)
        return length + num_extra_logprobs // _TOP_LOGPROBS_PER_TOKEN

    def _check_choices(self, num_choices: int) -> None:
        limit = self._engine.max_requests
        if num_choices > limit:
            raise ApiError(
                400, f"that is {num_choices:,} choices; ask for at most {limit:,} in one call", "n"
            )

    def _check_bytes(self, name: str, field: str, texts: Iterable[Text]) -> None:
        num_bytes = sum(len(text.encode()) for text in texts if isinstance(text, str))
        if num_bytes > self._max_text_bytes:
            raise ApiError(400, f"{name} is over {self._max_text_bytes:,} bytes; shorten it", field)

    def _check_tokens(self, call_tokens: int) -> None:
        limit = self._engine.max_call_tokens
        require(
            call_tokens <= limit,
            "the prompts, contexts, new tokens and top log-probabilities of all choices come to "
            f"over {limit:,} tokens; lower max_tokens or n, or split the call",
        )
