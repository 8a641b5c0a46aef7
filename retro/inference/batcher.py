"""Continuous batching: requests join and leave between any two steps."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from retro.config.serving import Capacity
from retro.errors import require
from retro.inference.prompts import PromptReader
from retro.inference.sampling import SamplingParams
from retro.inference.scheduler import Scheduler
from retro.inference.sequence import Prompt, Request
from retro.inference.step import Executor
from retro.retrieval.database import Database
from retro.retrieval.prompts import searched_passages


class Batcher:
    """Any thread may call `reader` and `request`. The rest is for one at a time."""

    def __init__(self, executor: Executor, db: Database | None, capacity: Capacity) -> None:
        self.executor, self.capacity, self.config = executor, capacity, executor.model.config
        self.scheduler = Scheduler(self.config, capacity)
        self.max_length = capacity.blocks * capacity.block_size
        self.generated_tokens = 0
        self._is_stepping = self._has_cancelled = False
        self.use(db)

    def use(self, db: Database | None) -> None:
        """Search `db` from now on. Cached prefixes stay valid, as their keys cover neighbours."""
        tokenizer = self.executor.model.tokenizer
        if db:
            db.check_model(self.config, tokenizer)
            tokenizer = db.tokenizer.chatting_like(tokenizer)
        self.reader = PromptReader(self.config, tokenizer, db)

    def request(self, prompt: Prompt, params: SamplingParams) -> Request:
        """One that could never be answered is refused here."""
        tokenizer = self.reader.tokenizer
        require(tokenizer or not params.stop, "stop strings need a tokenizer; give a database")
        request = Request(prompt, params, self.config, tokenizer)
        require(
            request.max_length <= self.max_length,
            f"a prompt of {len(prompt.tokens):,} tokens with {params.max_new_tokens:,} new ones "
            f"does not fit the cache of {self.max_length:,}; shorten it, or ask for fewer",
        )
        return request

    def submit(self, *requests: Request) -> None:
        self._retrieve(x for x in requests if x.is_finished)  # which ask for no token
        self.scheduler.waiting += (x for x in requests if not x.is_finished)

    def cancel(self, requests: Iterable[Request]) -> None:
        for request in requests:
            if not request.is_finished:
                request.is_cancelled = self._has_cancelled = True
        # The garbage collector may close an abandoned stream in the middle of a step.
        if not self._is_stepping:
            self._drop_cancelled()

    def _drop_cancelled(self) -> None:
        if self._has_cancelled:
            self._has_cancelled = False
            self.scheduler.drop_cancelled()

    def step(self) -> list[Request]:
        """Run the model once, and return the requests that took part."""
        scheduler, self._is_stepping = self.scheduler, True
        try:
            self._retrieve(scheduler.next_in_line())
            planned = dict(scheduler.plan())
            outcomes = self.executor.run(list(planned.values()))
            for request, outcome in zip(planned, outcomes, strict=True):
                request.record(outcome)
                self.generated_tokens += outcome.token is not None
            self._retrieve(planned)
        except BaseException:
            scheduler.drop_finished()
            scheduler.start_over()
            raise
        finally:
            self._is_stepping = False
        scheduler.drop_finished()
        self._drop_cancelled()
        return list(planned)

    def _retrieve(self, requests: Iterable[Request]) -> None:
        """Give passages to the complete chunks that have none, with one search for each filter."""
        size, db = self.config.chunk_size, self.reader.db
        wanted: dict[Any, list[tuple[Request, tuple[int, ...]]]] = defaultdict(list)
        for request in requests:
            prompt = request.prompt
            for number in range(len(request.sources), len(request.tokens) // size):
                if db and prompt.reads and prompt.contexts is None:
                    chunk = tuple(request.tokens[number * size : (number + 1) * size])
                    wanted[prompt.document_prefixes].append((request, chunk))
                else:
                    request.sources.append(list(prompt.contexts or []))
        for prefixes, entries in wanted.items():
            assert db is not None
            chunks = list(dict.fromkeys(chunk for _, chunk in entries))
            found = dict(
                zip(chunks, searched_passages(self.config, db, chunks, prefixes), strict=True)
            )
            for request, chunk in entries:
                request.sources.append(list(found[chunk]))
