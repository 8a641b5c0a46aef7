"""The engine's loop: continuous batching over a paged cache, with retrieval between steps.

A `Request` waits in the `Scheduler`, runs until it finishes, and may join or leave the batch
between any two steps. There is no separate prefill phase. A request has its tokens, and a count of
those that are computed, meaning that their keys and values are in the cache. A step computes some
of the rest: part of a prompt, or the one token that the last step sampled.

`EngineCore.step` does this:

1. Retrieve for the prompts that are next in the queue. A request is admitted only once each of its
   complete chunks has its passages, as the prefix cache's hashes cover those too.
2. `Scheduler.schedule` allocates blocks, and chooses how many tokens of which requests to compute.
   Each choice is a `ScheduledRequest`, with its block table and its neighbours' ids. For a suffix
   head, the positions whose logits are needed are then looked up.
3. `Executor.execute_model` hands them to the `ModelRunner`, which packs their tokens into one
   forward pass. It writes keys and values into the blocks. Neighbours that a request reads for the
   first time are encoded, and their keys and values stay in its batch slot. The runner samples a
   token for each request whose tokens are then all computed.
4. `Scheduler.update_from_output` appends those tokens, detokenizes them, and checks for the end.
5. Retrieve for each request whose new token completes a chunk.
6. Free the blocks and batch slots of the requests that have finished.

So with chunks of 4, the step that samples the token at position 7 also searches for tokens 4 to 7.
The next step feeds that token to the model, and encodes what was found. Positions 7 to 10 read
those neighbours, and so predict the next chunk, which is tokens 8 to 11.
"""

import math
from collections import defaultdict
from collections.abc import Iterable

from torch import nn

from retro.answering.form import QuestionForm
from retro.checkpoint.stored_model import StoredModel
from retro.config import RetroConfig
from retro.config.serving import EngineConfig
from retro.errors import RetroError, require
from retro.inference.answers import Asker
from retro.inference.executors import Executor, make_executor
from retro.inference.input_processor import InputProcessor, Prompt
from retro.inference.look_ups import add_suffix_matches
from retro.inference.request import Request, SearchError, final_length
from retro.inference.sampler import SamplingParams
from retro.inference.scheduler import Scheduler, default_prefill_tokens
from retro.model.opening import ModelSource, open_model
from retro.model.retro import RetroModel
from retro.retrieval.database import Database
from retro.retrieval.prompts import search_passages
from retro.storage import StrPath
from retro.tokenizer import Tokenizer

# One step searches for as many prompt tokens as this many steps can compute. A long prompt is
# searched over several steps, so that it does not stall the running requests.
_SEARCH_AHEAD_STEPS = 4

_Chunk = tuple[int, ...]
_Filter = tuple[str, ...] | None  # a request's document prefixes


class EngineCore:
    """A scheduler, an executor and a database. `Engine` and the server each drive one.

    Any thread may use `input_processor` and `make_request`. The rest is for one thread at a time.
    """

    def __init__(self, executor: Executor, db: Database | None, config: EngineConfig) -> None:
        self.executor = executor
        self.config = config
        self.model_config = executor.model.config
        prefill_tokens = config.prefill_tokens or default_prefill_tokens(executor.model)
        self.scheduler = Scheduler(self.model_config, config, prefill_tokens)
        self.max_length = config.num_blocks * config.block_size  # of one request: the whole cache
        self._is_stepping = False
        self._has_aborted = False
        self._form: QuestionForm | None = None
        self.set_database(db)

    def step(self) -> list[Request]:
        """Run the model once, and return the requests that may have new output."""
        scheduler = self.scheduler
        self._is_stepping = True
        try:
            finished_early = self._retrieve_for_waiting()
            scheduled = scheduler.schedule()
            if self.model_config.suffix_head:
                add_suffix_matches(scheduled, self.model_config, self.input_processor.db)
            outputs = self.executor.execute_model(list(scheduled.values()))
            scheduler.update_from_output(scheduled, outputs)
            self._retrieve(scheduled)
        except BaseException:
            scheduler.reset()  # it counts tokens as computed that may not be in the cache
            raise
        finally:
            self._is_stepping = False
        scheduler.free_finished()
        self._drop_aborted()
        return [*finished_early, *scheduled]

    def make_request(self, prompt: Prompt, params: SamplingParams) -> Request:
        """Build a request, or refuse one that could never be answered."""
        tokenizer = self.input_processor.tokenizer
        require(tokenizer or not params.stop, "stop strings need a tokenizer; give a database")
        self.check_fits(len(prompt.tokens), params.max_new_tokens)
        return Request(prompt, params, self.model_config, tokenizer)

    def check_fits(self, prompt_tokens: int, new_tokens: int) -> None:
        """Refuse a request that would outgrow the cache even if it ran alone."""
        require(
            final_length(self.model_config, prompt_tokens, new_tokens) <= self.max_length,
            f"a prompt of {prompt_tokens:,} tokens with {new_tokens:,} new ones "
            f"does not fit the cache of {self.max_length:,}; shorten it, or ask for fewer",
        )

    def add_requests(self, *requests: Request) -> None:
        """Queue the requests of one call. The scheduler ranks them by their joint size."""
        self.scheduler.add_requests([request for request in requests if not request.is_finished])

    def abort_requests(self, requests: Iterable[Request]) -> None:
        """End those of `requests` that are unfinished, and free what they hold."""
        for request in requests:
            if not request.is_finished:
                request.is_aborted = True
                self._has_aborted = True
        # The garbage collector may close an abandoned stream in the middle of a step.
        if not self._is_stepping:
            self._drop_aborted()

    def set_database(self, db: Database | None) -> None:
        """Search `db` from now on. The prefix cache stays valid, as its hashes cover neighbours."""
        config, tokenizer = self.model_config, self.executor.model.tokenizer
        reads_tokens = db is not None and _reads_tokens_of(db, config, tokenizer)
        if db and reads_tokens:
            tokenizer = db.tokenizer.with_chat_from(tokenizer)
        self.input_processor = InputProcessor(config, tokenizer, db, reads_tokens)

    def asker(self, processor: InputProcessor | None = None) -> Asker:
        """Return what makes prompts of questions, with `processor` in place of this core's own."""
        processor = processor or self.input_processor
        tokenizer = processor.tokenizer
        if tokenizer is None:
            raise RetroError("the model has no tokenizer; give a database, which has one")
        if self._form is None or self._form.tokenizer is not tokenizer:
            self._form = QuestionForm(self.model_config, tokenizer)
        return Asker(processor, self._form, self.max_length)

    def _drop_aborted(self) -> None:
        if self._has_aborted:
            self._has_aborted = False
            self.scheduler.drop_aborted()

    def _retrieve_for_waiting(self) -> list[Request]:
        """Retrieve for the requests that could be admitted next, equally for each size class.

        Return those that finish without the model: they want no token, or their search failed.
        """
        queues = self.scheduler.next_to_admit()
        max_tokens = _SEARCH_AHEAD_STEPS * self.scheduler.prefill_tokens
        max_chunks = max_tokens // self.model_config.chunk_size
        finished = []
        for requests in queues:
            self._retrieve(requests, max(1, max_chunks // len(queues)))
            finished += [request for request in requests if request.is_finished]
        for request in finished:
            self.scheduler.dequeue(request)
        return finished

    def _retrieve(self, requests: Iterable[Request], max_chunks: float = math.inf) -> None:
        """Give passages to the complete chunks that have none, with one search for each filter.

        At most `max_chunks` distinct chunks are searched for. The rest wait for a later step.
        """
        chunk_size, db = self.model_config.chunk_size, self.input_processor.db
        queries: dict[_Filter, list[tuple[Request, _Chunk]]] = defaultdict(list)
        distinct: set[tuple[_Filter, _Chunk]] = set()
        for request in requests:
            prompt = request.prompt
            for index in range(len(request.sources), len(request.tokens) // chunk_size):
                if db is None or not prompt.searches:
                    request.sources.append(list(prompt.contexts or []))
                    continue
                chunk = tuple(request.tokens[index * chunk_size : (index + 1) * chunk_size])
                query = prompt.document_prefixes, chunk
                if query not in distinct and len(distinct) >= max_chunks:
                    break
                distinct.add(query)
                queries[prompt.document_prefixes].append((request, chunk))
        for prefixes, request_chunks in queries.items():
            assert db is not None
            self._search(db, prefixes, request_chunks)

    def _search(
        self, db: Database, prefixes: _Filter, request_chunks: list[tuple[Request, _Chunk]]
    ) -> None:
        """Append each chunk's passages to its request. A failure ends only these requests."""
        chunks = list(dict.fromkeys(chunk for _, chunk in request_chunks))
        try:
            passages = search_passages(self.model_config, db, chunks, prefixes)
        except RetroError as error:
            for request, _ in request_chunks:
                request.error = SearchError(*error.args)
            return
        found = dict(zip(chunks, passages, strict=True))
        for request, chunk in request_chunks:
            request.sources.append(list(found[chunk]))


def open_core(
    model: ModelSource,
    db: Database | StrPath | None,
    config: EngineConfig,
    precision: str | None = None,
    tensor_parallel: int = 1,
) -> EngineCore:
    """Build an `EngineCore` from a model and a database as users give them."""
    if db is not None and not isinstance(db, Database):
        db = Database.open(db)
    opened = _open_model(model, precision)
    if db and isinstance(opened, StoredModel):  # refuse a mismatch before the weights are read
        _reads_tokens_of(db, opened.config, opened.tokenizer, opened.name)
    return EngineCore(make_executor(opened, config, precision, tensor_parallel), db, config)


def _reads_tokens_of(
    db: Database, config: RetroConfig, tokenizer: Tokenizer | None, name: str = "MODEL"
) -> bool:
    """Return whether a model can read `db`'s tokens. Refuse one that has no use for its text."""
    if tokenizer is None or (config.retrieves and not tokenizer.chat):
        db.check_model(config, tokenizer, name)
    return db.suits(config, tokenizer)


def _open_model(model: ModelSource, precision: str | None) -> RetroModel | StoredModel:
    """Return a model object as a `RetroModel`, or find a stored model without loading it."""
    if not isinstance(model, nn.Module):
        return open_model(model)
    require(
        precision is None,
        "a model object keeps its precision; leave `precision` out, and cast the model yourself",
    )
    if isinstance(model, RetroModel):
        return model
    return RetroModel.from_pretrained(model).to(next(model.parameters()).device)
