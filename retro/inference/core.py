"""The engine's loop: continuous batching over a paged cache, with retrieval between steps.

A `Request` waits in the `Scheduler`, runs until it finishes, and may join or leave the batch
between any two steps. There is no separate prefill phase. A request has its tokens, and a count of
those that are computed, meaning that their keys and values are in the cache. A step computes some
of the rest: part of a prompt, or the one token that the last step sampled.

`EngineCore.step` does this:

1. Search for the prompts that are next in the queue. A request is admitted only once each of its
   complete chunks has its passages, as the prefix cache's hashes cover those too.
2. `Scheduler.schedule` allocates blocks, and chooses how many tokens of which requests to compute.
3. The `Drafter` guesses the tokens after each decoding request's newest. For a suffix head, the
   positions whose logits are needed are then looked up.
4. `Executor.execute_model` hands the step to the `ModelRunner`. It writes keys and values into the
   blocks. Neighbours that a request reads for the first time are encoded, and their keys and values
   stay in its batch slot. It draws a token after each decoded one, and after each finished prompt.
5. `Scheduler.update_from_output` appends the draws for as long as the drafts held.
6. Search for each request whose new token completes a chunk.
7. Free the blocks and batch slots of the requests that have finished.

Searches run on other threads. A step waits a moment for them, and then goes on without the requests
that they are for.

So with chunks of 4, the step that samples the token at position 7 also searches for tokens 4 to 7.
The next step feeds that token to the model, and encodes what was found. Positions 7 to 10 read
those neighbours, and so predict the next chunk, which is tokens 8 to 11.
"""

import itertools
import math
import time
from collections.abc import Iterable

from torch import nn

from retro.answering.form import QuestionForm
from retro.checkpoint.stored_model import StoredModel
from retro.config import RetroConfig
from retro.config.serving import EngineConfig
from retro.errors import RetroError, require
from retro.inference.answers import Asker
from retro.inference.drafter import Drafter
from retro.inference.executors import Executor, make_executor
from retro.inference.input_processor import InputProcessor, Prompt
from retro.inference.look_ups import LookUps
from retro.inference.request import Request, final_length
from retro.inference.sampler import SamplingParams
from retro.inference.scheduled import ScheduledStep
from retro.inference.scheduler import Schedule, Scheduler
from retro.inference.searches import Searches
from retro.inference.sequence_state import SequenceState, scheduled_tokens
from retro.model.opening import ModelSource, open_model
from retro.model.retro import RetroModel
from retro.parallel.collectives import broadcast_object
from retro.retrieval.database import Database
from retro.storage import StrPath
from retro.tokenizer import Tokenizer

# A step starts searches for as many prompt tokens as this many steps can compute.
_SEARCH_AHEAD_STEPS = 4
_MIN_WAITING_SHARE = 0.1  # of a step's time, that any search is waited for
_MAX_SITTING_OUT = 0.25  # of a GPU's batch, that a step goes without in place of waiting
_IDLE_SECONDS = 0.01  # that a step with nothing to compute waits for a search


class EngineCore:
    """A scheduler, an executor and a database. `Engine` and the server each drive one.

    Any thread may use `input_processor` and `make_request`. The rest is for one thread at a time.
    """

    def __init__(self, executor: Executor, db: Database | None, config: EngineConfig) -> None:
        self.executor = executor
        self.sizes = sizes = executor.sizes
        self.model_config = executor.model.config
        self.scheduler = Scheduler(self.model_config, sizes)
        self.max_length = sizes.cache_tokens  # of one request: the whole cache
        self.drafter = None
        if config.speculate is not False:
            is_forced = bool(config.speculate)
            self.drafter = Drafter(self.model_config, sizes.num_weights, sizes.is_on_gpu, is_forced)
        self._searches = Searches(self.model_config)
        self._min_patience = config.search_patience
        self._step_seconds = 0.0  # of the last step that computed anything
        self._is_stepping = False
        self._has_aborted = False
        self._form: QuestionForm | None = None
        self.set_database(db)

    def step(self) -> list[Request]:
        """Run the model once, and return the requests that may have new output."""
        scheduler = self.scheduler
        self._is_stepping = True
        try:
            changed = self._search_for_waiting()
            schedule = scheduler.schedule()
            self._execute(schedule)
            scheduled = [x.request for x in itertools.chain(schedule.decoding, schedule.prefills)]
            if not (scheduled or changed):
                self._searches.wait_for_any(_IDLE_SECONDS)
            changed += self._collect_searches() + self._search_for_running(scheduled)
        except BaseException:
            scheduler.reset()  # it counts tokens as computed that may not be in the cache
            raise
        finally:
            self._is_stepping = False
        scheduler.free_finished()
        self._drop_aborted()
        return list(dict.fromkeys(scheduled + changed)) if changed else scheduled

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
            self.scheduler.drop_finished()

    def _execute(self, schedule: Schedule) -> None:
        """Draft and look up for the scheduled requests, run the model, and give them its draws."""
        started, look_ups = time.monotonic(), LookUps(self.input_processor)
        has_head, decoding = self.model_config.suffix_head, None
        if schedule.decoding:
            if self.drafter:
                self._draft(self.drafter, schedule.decoding, look_ups)
            decoding = scheduled_tokens(schedule.decoding)
            if has_head:
                look_ups.add_to_decoding(schedule.decoding, decoding)
        if has_head:
            look_ups.add_to_prefills(schedule.prefills)
        step = ScheduledStep(decoding, list(schedule.prefills.values()))
        # Searches need the GIL too, so they start once the step only has to wait for the device.
        output = self.executor.execute_model(step, meanwhile=self._searches.start)
        num_accepted = self.scheduler.update_from_output(schedule, output)
        if self.drafter and schedule.decoding:
            self.drafter.record_step(len(schedule.decoding), num_accepted)
        if any(step):
            self._step_seconds = time.monotonic() - started

    def _draft(self, drafter: Drafter, states: list[SequenceState], look_ups: LookUps) -> None:
        drafter.propose(states, look_ups)
        if self.executor.is_in_lockstep:  # the ranks may see an edit of the database a step apart
            group = self.executor.model.groups.tensor
            drafts = broadcast_object([state.draft for state in states], group)
            for state, draft in zip(states, drafts, strict=True):
                state.draft = draft
        self.scheduler.allocate_for_drafts(states)

    def _search_for_waiting(self) -> list[Request]:
        """Search for the requests that could be admitted next, and collect what has been found."""
        queues = self.scheduler.next_to_admit()
        max_chunks = _SEARCH_AHEAD_STEPS * self.sizes.prefill_tokens // self.model_config.chunk_size
        db, patience, unanswered = self.input_processor.db, self._patience(0), []
        for requests in filter(None, queues):
            room, size_class = max(1, max_chunks // len(queues)), requests[0].size_class
            lacking = [request for request in requests if not request.has_sources]
            for _, call in itertools.groupby(lacking, lambda request: request.call):
                room -= self._searches.add(db, call, patience, size_class, room)
            unanswered += lacking
        return self._collect_searches(unanswered) if unanswered else []

    def _search_for_running(self, scheduled: list[Request]) -> list[Request]:
        """Search for the chunks that have just ended, and collect what is worth waiting for."""
        ended = [x for x in scheduled if x.searches and not (x.has_sources or x.error)]
        if not ended:
            return []
        share = len(ended) / len(scheduled)
        self._searches.add(self.input_processor.db, ended, self._patience(share))
        if self.sizes.is_on_gpu and share <= _MAX_SITTING_OUT:
            return []  # the host searches while the GPU computes the next step
        return self._collect_searches(ended)

    def _patience(self, share_of_batch: float) -> float:
        """Return how long to wait for a search: as long as a step without it would waste."""
        if self.executor.is_in_lockstep:
            return math.inf
        return max(self._min_patience, self._step_seconds * max(_MIN_WAITING_SHARE, share_of_batch))

    def _collect_searches(self, others: Iterable[Request] = ()) -> list[Request]:
        """Return the requests whose searches have ended, and `others`. Drop any that are done."""
        answered = [x for x in (*others, *self._searches.collect()) if not x.is_aborted]
        if any(request.is_finished for request in answered):
            self.scheduler.drop_finished()
        return answered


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
