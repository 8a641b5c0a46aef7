"""`Engine`, the public face of `EngineCore`: prompts or questions in, cited text out."""

import dataclasses
from collections.abc import Generator, Iterable, Mapping, Sequence
from typing import Any, Self, TypedDict, Unpack, overload

from torch import nn

from retro.answering.query import Query
from retro.config.serving import EngineConfig
from retro.errors import require, require_known
from retro.inference.answers import Answer, Reading, checked_messages, conversation_of
from retro.inference.core import open_core
from retro.inference.input_processor import Contexts, Text
from retro.inference.request import Completion, Request
from retro.inference.sampler import SamplingParams
from retro.model.opening import ModelSource
from retro.model.retro import RetroModel
from retro.retrieval.database import Database, Prefixes
from retro.storage import StrPath
from retro.tokenizer import Tokenizer
from retro.tokenizer.template import Message

_Params = SamplingParams | Iterable[SamplingParams] | None


class _Options(TypedDict, total=False):
    rerank: bool | str
    document_prefixes: Prefixes
    think: bool | None


class Engine:
    """Answers questions from `db`, and continues text with the neighbours that it finds there.

    A model given by its folder or name is loaded onto the best device, in `precision` ("32",
    "bf16" or "16"; by default the fastest there). A model object, ours or transformers', keeps its
    device and precision. As you may train such an object between calls, the prefix cache is then
    cleared whenever the engine is idle. An engine is for one thread at a time.

    Sizes that are left out suit the model and its device. While the batch is small it drafts
    tokens, which changes only rounding. `speculate` makes it do so always, or never.

    With `tensor_parallel`, it starts that many workers, which `close` or a `with` block stops.
    Under torchrun it uses the ranks that exist, and each must make the same calls.
    """

    def __init__(
        self,
        model: ModelSource,
        db: Database | StrPath | None = None,
        max_batch_size: int | None = None,
        block_size: int = EngineConfig.block_size,
        cache_tokens: int | None = None,
        *,
        precision: str | None = None,
        tensor_parallel: int = 1,
        prefill_tokens: int | None = None,
        speculate: bool | None = None,
    ) -> None:
        config = EngineConfig(
            max_batch_size=max_batch_size,
            block_size=block_size,
            cache_tokens=cache_tokens,
            prefill_tokens=prefill_tokens,
            speculate=speculate,
        )
        self._core = open_core(model, db, config, precision, tensor_parallel)
        self._caller_has_model = isinstance(model, nn.Module)

    @property
    def model(self) -> RetroModel:
        """The model. With tensor-parallel workers it has no weights, as they hold them."""
        self._caller_has_model = True
        return self._core.executor.model

    @property
    def tokenizer(self) -> Tokenizer | None:
        """The model's tokenizer, which is the database's where they agree."""
        return self._core.input_processor.tokenizer

    @tokenizer.setter
    def tokenizer(self, tokenizer: Tokenizer | None) -> None:
        self._core.input_processor = dataclasses.replace(
            self._core.input_processor, tokenizer=tokenizer
        )

    @property
    def db(self) -> Database | None:
        """The database that is searched. Assign to it to search another."""
        return self._core.input_processor.db

    @db.setter
    def db(self, db: Database | None) -> None:
        self._core.set_database(db)

    def generate(
        self,
        prompts: Iterable[Text],
        params: SamplingParams | Iterable[SamplingParams] | None = None,
        *,
        align: bool | None = None,
        contexts: Iterable[Contexts] | None = None,
        document_prefixes: Prefixes = None,
    ) -> list[Completion]:
        """Return a completion for each prompt, which is a string or a list of ids, in order.

        Args:
            params: One `SamplingParams` for all prompts, or one for each.
            align: Pad a prompt on the left to end with a chunk, so that the first new token already
                reads neighbours. The default with contexts, or for a text shorter than a chunk.
            contexts: For each prompt, a list of passages to read in place of a search, or None.
            document_prefixes: Search only the documents whose ids start with one of these.
        """
        prompts = [prompts] if isinstance(prompts, str) else list(prompts)
        all_params = _params_for_each(params, len(prompts))
        all_contexts = _contexts_for_each(contexts, len(prompts))
        if self.db:  # once for all prompts, as it may be an iterator
            document_prefixes = self.db.checked_prefixes(document_prefixes)
        requests = [
            self._make_request(prompt, all_params[n], align, all_contexts[n], document_prefixes)
            for n, prompt in enumerate(prompts)
        ]
        return self._complete(requests)

    def stream(
        self,
        prompt: Text,
        params: SamplingParams | None = None,
        *,
        align: bool | None = None,
        contexts: Contexts = None,
        document_prefixes: Prefixes = None,
    ) -> Generator[Completion, None, None]:
        """Yield the parts of one prompt's completion, as they come. Closing it aborts the request.

        Streams that have begun share a batch, so reading one advances them all.
        """
        # Not a generator itself, so that a bad prompt is refused before the first `next`.
        return self._stream(self._make_request(prompt, params, align, contexts, document_prefixes))

    @overload
    def ask(  # type: ignore[overload-overlap]
        self,
        question: str,
        k: int | None = None,
        params: _Params = None,
        **options: Unpack[_Options],
    ) -> Answer: ...

    @overload
    def ask(
        self,
        question: Iterable[str],
        k: int | None = None,
        params: _Params = None,
        **options: Unpack[_Options],
    ) -> list[Answer]: ...

    def ask(
        self,
        question: str | Iterable[str],
        k: int | None = None,
        params: _Params = None,
        **options: Unpack[_Options],
    ) -> Answer | list[Answer]:
        """Answer a question from the database's best `k` passages, or each of a list of questions.

        By default `k` suits the model's size, and the answer is greedy and up to 256 tokens long.
        It also takes `rerank` and `document_prefixes`, as `Database.search` does.

        `think` switches a model's thinking on or off. By default it is off, if the chat template
        has a switch. Thinking goes into `Answer.thinking`, and adds 4,096 to the default limit.
        """
        is_one = isinstance(question, str) or not isinstance(question, Iterable)
        questions: list[Any] = [question] if is_one else list(question)
        answers = self.chat_batch(list(map(conversation_of, questions)), k, params, **options)
        return answers[0] if is_one else answers

    def chat(
        self,
        messages: Iterable[Message],
        k: int | None = None,
        params: SamplingParams | None = None,
        **options: Unpack[_Options],
    ) -> Answer:
        """Answer the last of `messages` as `ask` would. The earlier ones guide the search too."""
        return self.chat_batch([messages], k, params, **options)[0]

    def chat_batch(
        self,
        conversations: Iterable[Iterable[Message]],
        k: int | None = None,
        params: _Params = None,
        **options: Unpack[_Options],
    ) -> list[Answer]:
        """Answer several conversations at once, each as `chat` would."""
        readings = self._read(conversations, k, options)
        asker, all_params = self._core.asker(), _params_for_each(params, len(readings))
        requests = [
            self._core.make_request(reading.prompt, asker.params(own, reading.prompt))
            for reading, own in zip(readings, all_params, strict=True)
        ]
        completed = zip(readings, self._complete(requests), strict=True)
        return [reading.answer(reply) for reading, reply in completed]

    def stream_answer(
        self,
        question: str | Iterable[Message],
        k: int | None = None,
        params: SamplingParams | None = None,
        **options: Unpack[_Options],
    ) -> Generator[Answer, None, None]:
        """Yield the parts of the answer to a question or messages. The last has the citations."""
        messages = conversation_of(question) if isinstance(question, str) else question
        (reading,) = self._read([messages], k, options)
        params = self._core.asker().params(params, reading.prompt)
        request = self._core.make_request(reading.prompt, params)
        return reading.answer_in_parts(self._stream(request))

    def answer_params(self, think: bool | None = None) -> SamplingParams:
        """Return how `ask` samples by default, so that you can change some of it."""
        asker = self._core.asker()
        return asker.default_params(asker.form.prompt(conversation_of("a"), [], think))

    def close(self) -> None:
        """Stop any workers. They also stop when the engine is collected, or this process ends."""
        self._core.executor.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _read(
        self, conversations: Iterable[Iterable[Message]], k: int | None, options: _Options
    ) -> list[Reading]:
        require_known(options, _Options.__optional_keys__)
        asker, prefixes = self._core.asker(), options.get("document_prefixes")
        if self.db:  # once for all conversations, as it may be an iterator
            prefixes = self.db.checked_prefixes(prefixes)
        readings, think = [], options.get("think")
        for messages in map(checked_messages, conversations):
            query = Query.of(messages)
            passages = asker.search(query, k, options.get("rerank", False), prefixes)
            readings.append(
                asker.read(messages, query, passages, searches=True, prefixes=prefixes, think=think)
            )
        return readings

    def _complete(self, requests: list[Request]) -> list[Completion]:
        try:
            self._add_requests(requests)
            for request in requests:
                while not request.is_finished:
                    self._core.step()
        finally:
            self._core.abort_requests(requests)
        return [request.take_output() for request in requests]

    def _make_request(
        self,
        text: Text,
        params: SamplingParams | None,
        align: bool | None,
        contexts: Contexts,
        prefixes: Prefixes,
    ) -> Request:
        prompt = self._core.input_processor.process(text, align, contexts, prefixes)
        return self._core.make_request(prompt, params or SamplingParams())

    def _add_requests(self, requests: list[Request]) -> None:
        scheduler = self._core.scheduler
        # A caller who can reach the model may have trained it since the last request.
        if self._caller_has_model and not scheduler.has_unfinished_requests():
            scheduler.block_manager.reset_prefix_cache()
        self._core.add_requests(*requests)

    def _stream(self, request: Request) -> Generator[Completion, None, None]:
        try:
            self._add_requests([request])
            while True:
                while not request.has_new_output:
                    self._core.step()
                delta = request.take_output()
                yield delta
                if delta.finish_reason:
                    return
        finally:
            self._core.abort_requests([request])


def _params_for_each(
    params: SamplingParams | Iterable[SamplingParams] | None, num_prompts: int
) -> Sequence[SamplingParams | None]:
    if not isinstance(params, Iterable):
        return [params] * num_prompts
    params = list(params)
    require(
        len(params) == num_prompts, f"`params` must be one SamplingParams, or {num_prompts} of them"
    )
    return params


def _contexts_for_each(contexts: Iterable[Contexts] | None, num_prompts: int) -> list[Contexts]:
    if contexts is None:
        return [None] * num_prompts
    entries = list(contexts)
    require(
        len(entries) == num_prompts
        and not isinstance(contexts, str)
        and all(isinstance(x, Iterable | None) and not isinstance(x, Mapping) for x in entries),
        f"`contexts` must have a list of passages, or None, for each of {num_prompts} prompts",
    )
    return entries
