"""`Engine`: prompts in, completions with their sources out."""

import dataclasses
from collections.abc import Generator, Iterable, Mapping
from typing import Self

from torch import nn

from retro.config.serving import EngineConfig
from retro.errors import require
from retro.inference.core import open_core
from retro.inference.input_processor import Contexts, Text
from retro.inference.request import Completion, Request
from retro.inference.sampler import SamplingParams
from retro.model.retro import RetroModel
from retro.model.sources import ModelSource
from retro.retrieval.database import Database, Prefixes
from retro.storage import StrPath
from retro.tokenizer import Tokenizer


class Engine:
    """Decodes from a paged cache, and searches `db` whenever a sequence completes a chunk.

    A model given by its folder or name is loaded onto the best device, in `precision` ("32",
    "bf16" or "16"; by default the fastest there). A model object, ours or transformers', keeps its
    device and precision. An engine is for one thread at a time.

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
        self._shares_weights = isinstance(model, nn.Module)

    @property
    def model(self) -> RetroModel:
        """If workers hold the weights, this has none."""
        self._shares_weights = True
        return self._core.executor.model

    @property
    def tokenizer(self) -> Tokenizer | None:
        return self._core.input_processor.tokenizer

    @tokenizer.setter
    def tokenizer(self, tokenizer: Tokenizer | None) -> None:
        self._core.input_processor = dataclasses.replace(
            self._core.input_processor, tokenizer=tokenizer
        )

    @property
    def db(self) -> Database | None:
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
        """Continue each prompt, which is a string or a list of ids. The order is kept.

        `params` are for all prompts, or one for each. `align` pads a prompt on the left to end with
        a chunk, so that the first new token already reads neighbours. `contexts` has, for each
        prompt, a list of passages to read in place of a search, or None. By default, just the
        prompts that have contexts are aligned. `document_prefixes` limits the search to documents
        whose ids start with one of them.
        """
        prompts = [prompts] if isinstance(prompts, str) else list(prompts)
        each = list(params) if isinstance(params, Iterable) else [params] * len(prompts)
        require(len(each) == len(prompts), f"give one SamplingParams, or {len(prompts)} of them")
        given = [None] * len(prompts) if contexts is None else list(contexts)
        require(
            len(given) == len(prompts)
            and not isinstance(contexts, str)
            and all(isinstance(x, Iterable | None) and not isinstance(x, Mapping) for x in given),
            f"contexts must have a list of passages, or None, for each of {len(prompts)} prompts",
        )
        prefixes = self.db.checked_prefixes(document_prefixes) if self.db else document_prefixes
        requests = [
            self._request(prompt, own, align, passages, prefixes)
            for prompt, own, passages in zip(prompts, each, given, strict=True)
        ]
        try:
            self._submit(requests)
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
        """The parts of one prompt's completion, as they come. Closing it cancels the request.

        Streams that have begun share a batch, so reading one advances them all.
        """
        return self._parts(self._request(prompt, params, align, contexts, document_prefixes))

    def close(self) -> None:
        """Stop any workers. They also stop when the engine is collected, or this process ends."""
        self._core.executor.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _request(
        self,
        prompt: Text,
        params: SamplingParams | None,
        align: bool | None,
        contexts: Contexts,
        prefixes: Prefixes,
    ) -> Request:
        read = self._core.input_processor.process(prompt, align, contexts, prefixes)
        return self._core.make_request(read, params or SamplingParams())

    def _submit(self, requests: list[Request]) -> None:
        scheduler = self._core.scheduler
        if self._shares_weights and scheduler.is_idle:  # they may have been trained meanwhile
            scheduler.block_manager.reset_prefix_cache()
        self._core.add_requests(*requests)

    def _parts(self, request: Request) -> Generator[Completion, None, None]:
        try:
            self._submit([request])
            while True:
                while not request.has_new_output:
                    self._core.step()
                part = request.take_output()
                yield part
                if part.finish_reason:
                    return
        finally:
            self._core.abort_requests([request])
