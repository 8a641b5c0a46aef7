"""`Engine`: prompts in, completions with their sources out."""

import operator
from collections import deque
from collections.abc import Iterable

import numpy as np
from torch import Tensor

from retro.data.store import ABSENT
from retro.errors import RetroError, require
from retro.inference.allocator import Allocator
from retro.inference.runner import Runner
from retro.inference.sampling import SamplingParams, sample
from retro.inference.sequence import Completion, Sequence
from retro.model.inputs import check_length
from retro.model.loading import load_for_inference
from retro.model.retro import NEEDS_WHOLE_MODEL, RetroModel
from retro.retrieval.database import Database
from retro.storage import StrPath

Prompt = str | Iterable[int]


class Engine:
    """Decodes from a paged cache, and searches `db` whenever a sequence completes a chunk.

    A model given by its folder is loaded onto the best device, in `precision` ("32", "bf16" or
    "16"; by default the fastest there). A model object stays as and where it is. An engine
    serves one call at a time.
    """

    def __init__(
        self,
        model: RetroModel | StrPath,
        db: Database | StrPath | None = None,
        max_batch_size: int = 8,
        block_size: int = 16,
        cache_tokens: int = 65536,
        *,
        precision: str | None = None,
    ) -> None:
        require(
            max_batch_size >= 1 and 1 <= block_size <= cache_tokens,
            "max_batch_size must be at least 1, and block_size from 1 to cache_tokens",
        )
        self.db = db if db is None or isinstance(db, Database) else Database.open(db)
        if isinstance(model, RetroModel):
            require(precision is None, "a model object keeps its precision; cast it yourself")
        self.model = (
            model if isinstance(model, RetroModel) else load_for_inference(model, precision)
        )
        groups = self.model.groups
        require(groups.pipeline.size == groups.sequence.size == 1, NEEDS_WHOLE_MODEL)
        self.tokenizer = self.model.tokenizer
        if self.db:
            self.db.check_model(self.model.config, self.tokenizer)
            self.tokenizer = self.db.tokenizer
        blocks = cache_tokens // block_size
        self._capacity = blocks * block_size
        self._allocator = Allocator(blocks, block_size, max_batch_size)
        retrieves = self.db is not None and self.model.config.retrieves
        self._runner = Runner(self.model, retrieves, blocks, block_size, max_batch_size)

    def generate(
        self, prompts: Iterable[Prompt], params: SamplingParams | None = None
    ) -> list[Completion]:
        """Continue each prompt, which is a string or a list of ids. The order is kept."""
        params = params or SamplingParams()
        prompts = [prompts] if isinstance(prompts, str) else prompts
        sequences = [self._sequence(prompt, params) for prompt in prompts]
        waiting = deque(sequence for sequence in sequences if not sequence.is_finished)
        running: list[Sequence] = []
        was_training = self.model.training
        self.model.eval()
        try:
            while waiting or running:
                self._step(waiting, running, params)
        finally:
            self.model.train(was_training)
            for sequence in running:
                self._allocator.release(sequence)
        self._retrieve(sequences)
        return [self._completion(sequence) for sequence in sequences]

    def _step(
        self, waiting: deque[Sequence], running: list[Sequence], params: SamplingParams
    ) -> None:
        """Admit the sequences that now fit, and give every running one its next token."""
        decoding = list(running)
        while waiting and self._allocator.admit(waiting[0]):
            running.append(waiting.popleft())
        self._retrieve(running)
        logits: list[Tensor] = list(self._runner.decode(decoding).cpu()) if decoding else []
        logits += [self._runner.prefill(new).cpu() for new in running[len(decoding) :]]
        for sequence, row in list(zip(running, logits, strict=True)):
            token = sample(row, params.temperature, sequence.generator)
            sequence.tokens.append(token)
            sequence.stopped = token == self.model.config.eos_id and not params.ignore_eos
            if sequence.is_finished:
                running.remove(sequence)
                self._allocator.release(sequence)

    def _retrieve(self, sequences: list[Sequence]) -> None:
        """Find passages for all the complete chunks that have none yet, in one search."""
        config, size = self.model.config, self.model.config.chunk_size
        owners, chunks = [], []
        for sequence in sequences:
            for number in range(len(sequence.sources), len(sequence.tokens) // size):
                owners.append(sequence)
                chunks.append(sequence.tokens[number * size : (number + 1) * size])
        if chunks and self.db and config.retrieves:
            queries = np.array(chunks)
            queries[queries == config.pad_id] = ABSENT
            if config.eos_separates_documents:  # no one reads for a chunk that spans documents
                queries[(queries[:, :-1] == config.eos_id).any(axis=1)] = ABSENT
            found = self.db.search_chunks(queries, config.num_neighbors)
        else:
            found = [[] for _ in chunks]
        for sequence, passages in zip(owners, found, strict=True):
            sequence.sources.append(passages)

    def _sequence(self, prompt: Prompt, params: SamplingParams) -> Sequence:
        config = self.model.config
        tokens = self._encode(prompt) or [config.eos_id]
        require(
            all(0 <= token < config.vocab_size or token == config.pad_id for token in tokens),
            f"a prompt has ids outside the vocabulary; use 0 to {config.vocab_size - 1}",
        )
        check_length(config, "a prompt", len(tokens))
        length = len(tokens) + params.max_new_tokens
        if config.learned_positions:  # the last token is never an input, so it needs none
            length = min(length, config.learned_positions + 1)
        require(
            length <= self._capacity,
            f"a prompt of {len(tokens):,} tokens with {params.max_new_tokens:,} new ones does not "
            f"fit the cache of {self._capacity:,}; shorten it, or ask for fewer",
        )
        return Sequence(tokens, len(tokens), length, params.generator())

    def _encode(self, prompt: Prompt) -> list[int]:
        if not isinstance(prompt, str):
            try:
                return [operator.index(token) for token in prompt]
            except TypeError:
                raise RetroError("give a list of prompts, each a string or a list of ids") from None
        if self.tokenizer is None:
            raise RetroError("the model has no tokenizer; give a database, or prompts as ids")
        try:
            prompt.encode()
        except UnicodeError:
            raise RetroError("a prompt is not valid Unicode; convert it to UTF-8") from None
        return self.tokenizer.encode(prompt)

    def _completion(self, sequence: Sequence) -> Completion:
        new, text = sequence.tokens[sequence.prompt_length :], ""
        if self.tokenizer:
            # Some tokenizers drop the space before a text's first word, so decode it in place.
            whole = self.tokenizer.decode(sequence.tokens)
            prompt = self.tokenizer.decode(sequence.tokens[: sequence.prompt_length])
            text = whole[len(prompt) :] if whole.startswith(prompt) else self.tokenizer.decode(new)
        return Completion(text, new, "stop" if sequence.stopped else "length", sequence.sources)
