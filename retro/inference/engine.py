"""`Engine`, the public face of `EngineCore`: prompts in, completions with their sources out."""

import dataclasses
from collections.abc import Generator, Iterable, Mapping, Sequence
from typing import Self

from torch import nn

from retro.config.serving import EngineConfig
from retro.errors import require
from retro.inference.core import open_core
from retro.inference.input_processor import Contexts, Text
from retro.inference.request import Completion, Request
from retro.inference.sampler import SamplingParams
from retro.model.opening import ModelSource
from retro.model.retro import RetroModel
from retro.retrieval.database import Database, Prefixes
from retro.storage import StrPath
from retro.tokenizer import Tokenizer


class Engine:
    """Generates text in batches, and searches `db` whenever a sequence completes a chunk.

    A model given by its folder or name is loaded onto the best device, in `precision` ("32",
    "bf16" or "16"; by default the fastest there). A model object, ours or transformers', keeps its
    device and precision. As you may train such an object between calls, the prefix cache is then
    cleared whenever the engine is idle. An engine is for one thread at a time.

    With `tensor_parallel`, it starts that many workers, which `close` or a `with` block stops.
    Under torchrun it uses the ranks that exist, and each must make the same calls.
    """

    def __init__(
        self,
        model: ModelSource,
        db: Database | StrPath | None = None,
        max_batch_size: int = EngineConfig.max_batch_size,
        block_size: int = EngineConfig.block_size,
        cache_tokens: int = EngineConfig.cache_tokens,
        *,
        precision: str | None = None,
        tensor_parallel: int = 1,
        prefill_tokens: int | None = EngineConfig.prefill_tokens,
    ) -> None:
        config = EngineConfig(
            max_batch_size=max_batch_size,
            block_size=block_size,
            cache_tokens=cache_tokens,
            prefill_tokens=prefill_tokens,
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
        """The database's tokenizer, or without a database the model's."""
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
                reads neighbours. By default, only the prompts that have contexts are aligned.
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
        try:
            self._add_requests(requests)
            for request in requests:
                while not request.is_finished:
                    self._core.step()
        finally:
            self._core.abort_requests(requests)
        return [request.take_output() for request in requests]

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

    def close(self) -> None:
        """Stop any workers. They also stop when the engine is collected, or this process ends."""
        self._core.executor.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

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
