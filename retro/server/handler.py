"""From a call's body to the engine's requests or a search's result, within a call's limits."""

import dataclasses
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from retro.answering.query import Query
from retro.answering.support import rarity_in
from retro.errors import RetroError, require
from retro.inference.answers import Reading
from retro.inference.input_processor import InputProcessor, Prompt, Text
from retro.inference.request import Request, final_length
from retro.inference.scheduler import size_class_of
from retro.retrieval.database import Database
from retro.retrieval.passages.passage import Passage
from retro.retrieval.passages.reranker import RERANKED, RerankerError
from retro.server.async_engine import AsyncEngine, Call
from retro.server.choices import ChatChoice, Choice, TextChoice, passage_json
from retro.server.protocol import (
    ApiError,
    ChatCompletionBody,
    CompletionBody,
    DocumentBody,
    GenerationBody,
    Json,
    PassageBody,
    SearchBody,
    ThinkingChatBody,
)
from retro.server.quota import Reservation
from retro.server.replies import Reply
from retro.server.tasks import Resumable
from retro.tokenizer.base import IdTokenizer
from retro.tokenizer.template import Message

log = logging.getLogger(__name__)

_NO_RERANKER = "this server cannot load a reranker, and its log says why; leave rerank out"
_MAX_TEXT_BYTES = 1 << 19  # unless the cache is larger; nothing else runs while a text is tokenized
_BYTES_PER_TOKEN = 8  # about twice that of real text
_TOP_LOGPROBS_PER_TOKEN = 8  # this many take as much memory as a token with its share of passages
_CHOICE_COST, _PASSAGE_COST, _PREFIX_COST = 256, 64, 512  # in the unit of `Task.cost`
_RERANKING_COST = 1 << 14  # of each passage
_MAX_DOCUMENT_CHARACTERS = 1 << 16  # in one response


def _rerank_cost(reranks: bool, k: int) -> int:
    return _RERANKING_COST * max(k, RERANKED) if reranks else 0


class CallHandler:
    """The work behind each POST route, as generators that the engine's thread runs as tasks."""

    def __init__(self, engine: AsyncEngine, model_name: str) -> None:
        self._engine = engine
        self._core = engine.core
        self._model_name = model_name
        self._lacks_reranker = False
        self._tokenizer = tokenizer = engine.core.input_processor.tokenizer
        self.can_chat = bool(tokenizer and tokenizer.chat)
        # Made now, so that no request waits for transformers to load.
        form = self._core.asker().form if self.can_chat else None
        self.can_think = bool(form and form.can_think)
        self.thinks_by_default = bool(form and form.thinks_by_default)
        self._chat_body = ThinkingChatBody if form and form.knows_thinking else ChatCompletionBody
        self._max_text_bytes = max(_MAX_TEXT_BYTES, _BYTES_PER_TOKEN * self._core.max_length)

    def search(self, call: Call, content: bytes) -> Resumable[Json]:
        """Search the database, and return the response."""
        body = SearchBody.parse(content)
        cost = 2 * len(body.query.encode()) + _PASSAGE_COST * body.k
        cost += _PREFIX_COST * len(body.document_prefixes or [])
        size_class = "search", (cost + _rerank_cost(body.rerank, body.k)).bit_length()
        self._engine.reserve(call, Reservation(size_class, requests=1, amount=0))
        yield cost
        db = self._database()
        # What the client can get wrong fails first, as any later error may name the server's files.
        prefixes = db.checked_prefixes(body.document_prefixes)
        if isinstance(db.tokenizer, IdTokenizer):  # which refuses words
            db.tokenizer.encode(body.query)
        search = partial(db.search, body.query, body.k, document_prefixes=prefixes)
        with self._hiding_errors(body.rerank):
            passages = yield from self._engine.tasks.searching(
                partial(search, rerank=body.rerank), cost, body.rerank
            )
        return {"object": "list", "data": [passage_json(passage) for passage in passages]}

    def document(self, call: Call, content: bytes) -> Resumable[Json]:
        """Return a part of a document's text, so that a passage can be shown in its place."""
        body = DocumentBody.parse(content)
        self._engine.reserve(call, Reservation(("search", 0), requests=1, amount=0))
        yield len(content)
        db, prefixes = self._database(), body.document_prefixes
        with self._hiding_errors():
            index = db.passage_index()
        is_allowed = prefixes is None or body.document.startswith(tuple(prefixes))
        if not (is_allowed and body.document in index.store.numbers):
            raise ApiError(404, "there is no such document; it may have been removed", "document")
        length = index.length(body.document)
        start = min(body.start, length)
        end = min(length if body.end is None else body.end, start + _MAX_DOCUMENT_CHARACTERS)
        with self._hiding_errors():
            text = db.text(body.document, start, end)
        place = {"start": start, "end": start + len(text), "length": length}
        return {"document": body.document, "text": text, **place}

    def _database(self) -> Database:
        if (db := self._engine.database()) is None:
            raise ApiError(400, "this server has no database; start it with one")
        return db

    @contextmanager
    def _hiding_errors(self, reranks: bool = False) -> Iterator[None]:
        """Keep from the client what a search's errors say of the server's files."""
        if reranks and self._lacks_reranker:  # as each attempt to load it is slow
            raise ApiError(400, _NO_RERANKER, "rerank")
        try:
            yield
        except RerankerError as error:
            log.warning("Refusing to rerank until the server is restarted: %s", error)
            self._lacks_reranker = True
            raise ApiError(400, _NO_RERANKER, "rerank") from None
        except RetroError as error:
            raise self._engine.report_outage(error) from None

    def completions(self, call: Call, content: bytes) -> Resumable[Reply]:
        """Start generating for a call's prompts, and return the reply that will follow them."""
        body = CompletionBody.parse(content)
        num_choices = len(body.prompts) * body.n
        self._check_choices(num_choices)
        for prompt in body.prompts:
            self._check_bytes("a prompt", "prompt", [prompt])
        yield len(content) + _CHOICE_COST * num_choices
        processor = self._processor()
        contexts, call_tokens = yield from self._contexts(body, processor, len(body.prompts))
        prompts = []
        for text in body.prompts:
            if not body.add_special_tokens:
                text = processor.encode(text, "prompt")  # as ids get no beginning-of-text token
            prompts.append(processor.process(text, body.align, contexts, body.document_prefixes))
            call_tokens = self._count(body, prompts[-1], call_tokens)
            yield None

        def choice(number: int, request: Request) -> Choice:
            prompt = self._as_string(body.prompts[number])
            return TextChoice(request, self._tokenizer, prompt, body.echo)

        return (yield from self._add_requests(call, body, prompts, call_tokens, choice))

    def chat(self, call: Call, content: bytes) -> Resumable[Reply]:
        """Start answering a call's messages, and return the reply that will follow them."""
        body = self._chat_body.parse(content)
        if not self.can_chat:
            raise ApiError(400, "this model's tokenizer has no chat template; use /v1/completions")
        self._check_choices(body.n)
        messages = [message.for_template() for message in body.messages]
        self._check_bytes("the chat", "messages", (text for x in messages for text in x.values()))
        yield len(content) + _CHOICE_COST * body.n
        processor = self._processor()
        contexts, call_tokens = yield from self._contexts(body, processor, 1)
        reading = yield from self._read(body, messages, processor, contexts)
        call_tokens = self._count(body, reading.prompt, call_tokens)

        def choice(_: int, request: Request) -> Choice:
            prompt = self._as_string(reading.prompt.tokens) if body.echo else ""
            return ChatChoice(request, self._tokenizer, prompt, reading)

        return (yield from self._add_requests(call, body, [reading.prompt], call_tokens, choice))

    def _read(
        self,
        body: ChatCompletionBody,
        messages: Sequence[Message],
        processor: InputProcessor,
        contexts: list[Passage] | None,
    ) -> Resumable[Reading]:
        """Return a chat's prompt, with the passages that it gives or else those that are found."""
        asker, db, prefixes = self._core.asker(processor), processor.db, body.document_prefixes
        require(
            not body.rerank or (db and contexts is None and body.k != 0),
            "rerank orders a search, which needs a database, k above 0, and no contexts",
        )
        think = body.think(self.can_think)
        # A tool's result is given to the model as the user's, but is not what the user asked.
        roles = (message.role for message in body.messages)
        query = Query.of([{**x, "role": role} for x, role in zip(messages, roles, strict=True)])
        if contexts is None:
            checked = db.checked_prefixes(prefixes) if db else prefixes
            search = partial(asker.search, query, body.k, body.rerank, checked)
            cost = len(query.text) + len(query.conversation) + _PASSAGE_COST * (body.k or 0)
            with self._hiding_errors(body.rerank):
                passages = yield from self._engine.tasks.searching(search, cost, body.rerank)
            return asker.read(messages, query, passages, True, checked, body.align, think)
        require(prefixes is None, "document prefixes filter a search, which contexts replace")
        if body.k != 0:
            return asker.read(messages, query, contexts[: body.k], False, None, body.align, think)
        tokens = asker.form.prompt(messages, [], think)  # the contexts are read only as neighbours
        prompt = processor.process(tokens, body.align is not False, contexts, None)
        return Reading(
            asker.for_reply(prompt), [], query, rarity_in(None, None), asker.form.opening
        )

    def _processor(self) -> InputProcessor:
        """Return one with a pinned database. As that cannot vanish, errors are the call's own."""
        return dataclasses.replace(self._core.input_processor, db=self._engine.database())

    def _contexts(
        self, body: GenerationBody, processor: InputProcessor, num_prompts: int
    ) -> Resumable[tuple[list[Passage] | None, int]]:
        """Return any contexts, and the tokens that they count as. Stop once they have too many."""
        call_tokens, contexts = 0, []
        for number, given in enumerate(body.contexts or [], start=1):
            context = given.context() if isinstance(given, PassageBody) else given
            self._check_bytes("a context", "contexts", [getattr(given, "text", given)])
            contexts.append(processor.context(number, context))
            call_tokens += num_prompts * len(contexts[-1].token_ids)
            self._check_tokens(call_tokens)
            yield None
        return None if body.contexts is None else contexts, call_tokens

    def _count(self, body: GenerationBody, prompt: Prompt, call_tokens: int) -> int:
        """Return `call_tokens` with those of `prompt`'s choices, or refuse too many."""
        self._core.check_fits(len(prompt.tokens), self._new_tokens(body, prompt))
        call_tokens += body.n * self._choice_tokens(body, prompt)
        self._check_tokens(call_tokens)
        return call_tokens

    def _add_requests(
        self,
        call: Call,
        body: GenerationBody,
        prompts: list[Prompt],
        call_tokens: int,
        make_choice: Callable[[int, Request], Choice],
    ) -> Resumable[Reply]:
        """Reserve a call's quota, and add a request for each choice of each numbered prompt."""
        prompt_tokens = body.n * sum(len(prompt.tokens) for prompt in prompts)
        new_tokens = body.n * sum(self._new_tokens(body, prompt) for prompt in prompts)
        size_class = size_class_of(prompt_tokens, new_tokens)
        self._engine.reserve(call, Reservation(size_class, len(prompts) * body.n, call_tokens))
        choices = []
        for number, prompt in enumerate(prompts):
            for index in range(body.n):
                params = body.params(index, self._new_tokens(body, prompt))
                choices.append(make_choice(number, self._core.make_request(prompt, params)))
                yield None
        self._engine.add_requests(call, [choice.request for choice in choices], body.stream)
        return Reply(self._engine, call, self._model_name, body, choices)

    def _as_string(self, text: Text) -> str:
        if isinstance(text, str):
            return text
        return self._tokenizer.decode(text) if self._tokenizer else ""

    def _new_tokens(self, body: GenerationBody, prompt: Prompt) -> int:
        """Return the most tokens that one choice will generate for `prompt`."""
        prompt_length = len(prompt.tokens)
        max_length = min(self._core.max_length, self._engine.max_call_tokens // body.n)
        wanted = body.max_new_tokens(max_length - prompt_length, prompt.thinking.needs_room)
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
