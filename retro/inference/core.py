"""Continuous batching: requests join and leave between any two steps."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from torch import nn

from retro.checkpoint.stored_model import StoredModel
from retro.config.serving import EngineConfig
from retro.errors import RetroError, require
from retro.inference.executors import Executor, make_executor
from retro.inference.input_processor import InputProcessor, Prompt
from retro.inference.request import Request, final_length
from retro.inference.sampler import SamplingParams
from retro.inference.scheduler import Scheduler, default_prefill_tokens
from retro.model.retro import RetroModel
from retro.model.sources import ModelSource, open_model
from retro.retrieval.database import Database, Prefixes
from retro.retrieval.prompts import searched_passages
from retro.storage import StrPath

_SEARCHED_PREFILLS = 4  # a step searches for as many prompt tokens as so many steps compute

Chunk = tuple[int, ...]


class SearchError(RetroError):
    """The database could not be searched for a request."""


class EngineCore:
    """Any thread may call `reader` and `request`. The rest is for one at a time."""

    def __init__(self, executor: Executor, db: Database | None, config: EngineConfig) -> None:
        self.executor, self.config, self.model_config = executor, config, executor.model.config
        prefill_tokens = config.prefill_tokens or default_prefill_tokens(executor.model)
        self.scheduler = Scheduler(self.model_config, config, prefill_tokens)
        self.max_length = config.blocks * config.block_size
        self.num_generated_tokens = 0
        self._is_stepping = self._has_aborted = False
        self.set_database(db)

    def set_database(self, db: Database | None) -> None:
        """Search `db` from now on. Cached prefixes stay valid, as their keys cover neighbours."""
        tokenizer = self.executor.model.tokenizer
        if db:
            db.check_model(self.model_config, tokenizer)
            tokenizer = db.tokenizer.chatting_like(tokenizer)
        self.input_processor = InputProcessor(self.model_config, tokenizer, db)

    def make_request(self, prompt: Prompt, params: SamplingParams) -> Request:
        """One that could never be answered is refused here."""
        tokenizer = self.input_processor.tokenizer
        require(tokenizer or not params.stop, "stop strings need a tokenizer; give a database")
        self.check_fits(len(prompt.tokens), params.max_new_tokens)
        return Request(prompt, params, self.model_config, tokenizer)

    def check_fits(self, prompt_tokens: int, new_tokens: int) -> None:
        require(
            final_length(self.model_config, prompt_tokens, new_tokens) <= self.max_length,
            f"a prompt of {prompt_tokens:,} tokens with {new_tokens:,} new ones "
            f"does not fit the cache of {self.max_length:,}; shorten it, or ask for fewer",
        )

    def add_requests(self, *requests: Request) -> None:
        """Queue the requests of one call."""
        self.scheduler.add_requests([request for request in requests if not request.is_finished])

    def abort_requests(self, requests: Iterable[Request]) -> None:
        for request in requests:
            if not request.is_finished:
                request.is_aborted = self._has_aborted = True
        # The garbage collector may close an abandoned stream in the middle of a step.
        if not self._is_stepping:
            self._drop_aborted()

    def _drop_aborted(self) -> None:
        if self._has_aborted:
            self._has_aborted = False
            self.scheduler.drop_aborted()

    def step(self) -> list[Request]:
        """Run the model once, and return the requests that took part."""
        scheduler, self._is_stepping = self.scheduler, True
        try:
            finished = self._retrieve_for_waiting()
            planned = dict(scheduler.schedule())
            outputs = self.executor.execute_model(list(planned.values()))
            for request, output in zip(planned, outputs, strict=True):
                request.record(output)
                self.num_generated_tokens += output.token is not None
            self._retrieve(planned)
        except BaseException:
            scheduler.free_finished()
            scheduler.reset()
            raise
        finally:
            self._is_stepping = False
        scheduler.free_finished()
        self._drop_aborted()
        return [*finished, *planned]

    def _retrieve_for_waiting(self) -> list[Request]:
        """Search for those next in line, and return the ones that need nothing more."""
        lines, finished = self.scheduler.next_to_admit(), []
        tokens = _SEARCHED_PREFILLS * self.scheduler.prefill_tokens
        for line in lines:
            self._retrieve(line, max(1, tokens // self.model_config.chunk_size // len(lines)))
            finished += [request for request in line if request.is_finished]
        for request in finished:
            self.scheduler.dequeue(request)
        return finished

    def _retrieve(self, requests: Iterable[Request], most_chunks: float = math.inf) -> None:
        """Give passages to complete chunks that have none, with one search for each filter."""
        size, db = self.model_config.chunk_size, self.input_processor.db
        wanted: dict[Any, list[tuple[Request, Chunk]]] = defaultdict(list)
        distinct: set[tuple[Any, Chunk]] = set()
        for request in requests:
            prompt = request.prompt
            for number in range(len(request.sources), len(request.tokens) // size):
                if not (db and prompt.retrieves and prompt.contexts is None):
                    request.sources.append(list(prompt.contexts or []))
                    continue
                chunk = tuple(request.tokens[number * size : (number + 1) * size])
                query = prompt.document_prefixes, chunk
                if query not in distinct and len(distinct) >= most_chunks:
                    break
                distinct.add(query)
                wanted[prompt.document_prefixes].append((request, chunk))
        for prefixes, entries in wanted.items():
            assert db is not None
            self._search(db, prefixes, entries)

    def _search(
        self, db: Database, prefixes: Prefixes, entries: list[tuple[Request, Chunk]]
    ) -> None:
        """Give each chunk's passages to its request. A failure ends just these requests."""
        chunks = list(dict.fromkeys(chunk for _, chunk in entries))
        try:
            passages = searched_passages(self.model_config, db, chunks, prefixes)
        except RetroError as error:
            for request, _ in entries:
                request.error = SearchError(*error.args)
            return
        found = dict(zip(chunks, passages, strict=True))
        for request, chunk in entries:
            request.sources.append(list(found[chunk]))


def open_core(
    model: ModelSource,
    db: Database | StrPath | None,
    config: EngineConfig,
    precision: str | None = None,
    tensor_parallel: int = 1,
) -> EngineCore:
    db = db if db is None or isinstance(db, Database) else Database.open(db)
    source = _opened(model, precision)
    if db and isinstance(source, StoredModel):  # before the weights are read
        db.check_model(source.config, source.tokenizer, source.name)
    heads = source.config.num_heads
    require(
        isinstance(tensor_parallel, int) and 1 <= tensor_parallel <= heads,
        f"the tensor-parallel size is {tensor_parallel!r}; it must be from 1 to the model's "
        f"{heads} heads",
    )
    return EngineCore(make_executor(source, config, precision, tensor_parallel), db, config)


def _opened(model: ModelSource, precision: str | None) -> RetroModel | StoredModel:
    if not isinstance(model, nn.Module):
        return open_model(model)
    require(precision is None, "a model object keeps its precision; cast it yourself")
    if isinstance(model, RetroModel):
        return model
    return RetroModel.from_pretrained(model).to(next(model.parameters()).device)
