"""`Engine`: prompts in, completions with their sources out."""

import operator
from collections import deque
from collections.abc import Iterable, Mapping

from torch import Tensor, nn

from retro.errors import RetroError, require
from retro.inference.allocator import Allocator
from retro.inference.runner import Runner
from retro.inference.sampling import SamplingParams, sample
from retro.inference.sequence import Completion, Sequence
from retro.model.inputs import check_length
from retro.model.loading import load_for_inference
from retro.model.retro import NEEDS_WHOLE_MODEL, RetroModel
from retro.model.sources import ModelSource, open_model
from retro.retrieval.database import Database, Passage
from retro.retrieval.prompts import aligned, begun, given_passages, searched_passages
from retro.storage import StrPath

Text = str | Iterable[int]
Contexts = Iterable[Text | Passage] | None


class Engine:
    """Decodes from a paged cache, and searches `db` whenever a sequence completes a chunk.

    A model given by its folder or name is loaded onto the best device, in `precision` ("32",
    "bf16" or "16"; by default the fastest there). A model object, ours or transformers', keeps its
    device and precision. An engine serves one call at a time.
    """

    def __init__(
        self,
        model: ModelSource,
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
        self.model = self._load(model, precision)
        groups = self.model.groups
        require(groups.pipeline.size == groups.sequence.size == 1, NEEDS_WHOLE_MODEL)
        self.tokenizer = self.model.tokenizer
        self._stop_ids = {self.model.config.eos_id, *self.model.config.stop_ids}
        if self.db:
            self.db.check_model(self.model.config, self.tokenizer)
            self.tokenizer = self.db.tokenizer
        blocks = cache_tokens // block_size
        self._capacity = blocks * block_size
        self._allocator = Allocator(blocks, block_size, max_batch_size)
        self._runner = Runner(self.model, blocks, block_size, max_batch_size)

    def _load(self, model: ModelSource, precision: str | None) -> RetroModel:
        if not isinstance(model, nn.Module):
            stored = open_model(model)
            if self.db:  # before the weights are read
                self.db.check_model(stored.config, stored.tokenizer, stored.name)
            return load_for_inference(stored, precision)
        require(precision is None, "a model object keeps its precision; cast it yourself")
        if isinstance(model, RetroModel):
            return model
        return RetroModel.from_pretrained(model).to(next(model.parameters()).device)

    def generate(
        self,
        prompts: Iterable[Text],
        params: SamplingParams | None = None,
        *,
        align: bool | None = None,
        contexts: Iterable[Contexts] | None = None,
    ) -> list[Completion]:
        """Continue each prompt, which is a string or a list of ids. The order is kept.

        `align` pads a prompt on the left to end with a chunk, so that the first new token already
        reads neighbours. `contexts` has, for each prompt, a list of passages to read in place of a
        search, or None. By default, just the prompts that have contexts are aligned.
        """
        params = params or SamplingParams()
        prompts = [prompts] if isinstance(prompts, str) else list(prompts)
        given = [None] * len(prompts) if contexts is None else list(contexts)
        require(
            len(given) == len(prompts)
            and not isinstance(contexts, str)
            and all(isinstance(x, Iterable | None) and not isinstance(x, Mapping) for x in given),
            f"contexts must have a list of passages, or None, for each of {len(prompts)} prompts",
        )
        sequences = [self._sequence(*x, params, align) for x in zip(prompts, given, strict=True)]
        has_passages = self.db is not None or any(s.contexts is not None for s in sequences)
        self._runner.retrieves = has_passages and self.model.config.retrieves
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
            sequence.stopped = token in self._stop_ids and not params.ignore_eos
            if sequence.is_finished:
                running.remove(sequence)
                self._allocator.release(sequence)

    def _retrieve(self, sequences: list[Sequence]) -> None:
        """Give passages to all the complete chunks that have none yet, with one search."""
        config, size = self.model.config, self.model.config.chunk_size
        owners, chunks = [], []
        for sequence in sequences:
            for number in range(len(sequence.sources), len(sequence.tokens) // size):
                if sequence.contexts is not None or not (self.db and config.retrieves):
                    sequence.sources.append(list(sequence.contexts or []))
                else:
                    owners.append(sequence)
                    chunks.append(sequence.tokens[number * size : (number + 1) * size])
        if self.db:
            found = searched_passages(config, self.db, chunks)
            for sequence, passages in zip(owners, found, strict=True):
                sequence.sources.append(passages)

    def _sequence(
        self, prompt: Text, contexts: Contexts, params: SamplingParams, align: bool | None
    ) -> Sequence:
        config, tokens, passages = self.model.config, self._encode(prompt, "prompt"), None
        tokens = (begun(config, tokens) if isinstance(prompt, str) else tokens) or [config.eos_id]
        self._check_ids(tokens, "prompt")
        if contexts is not None:
            require(config.retrieves, "this model cannot read contexts; retro retrofit adds that")
            listed = [contexts] if isinstance(contexts, str) else contexts
            texts = (x.token_ids if isinstance(x, Passage) else x for x in listed)
            encoded = [self._check_ids(self._encode(x, "context"), "context") for x in texts]
            passages = given_passages(config, self.tokenizer, encoded, tokens)
        if align or (align is None and passages):
            tokens = aligned(config, tokens)
        check_length(config, "a prompt", len(tokens))
        length = len(tokens) + params.max_new_tokens
        if config.max_length:  # the last token is never an input, so it needs no position
            length = min(length, config.max_length + 1)
        require(
            length <= self._capacity,
            f"a prompt of {len(tokens):,} tokens with {params.max_new_tokens:,} new ones does not "
            f"fit the cache of {self._capacity:,}; shorten it, or ask for fewer",
        )
        return Sequence(tokens, len(tokens), length, params.generator(), passages)

    def _check_ids(self, tokens: list[int], kind: str) -> list[int]:
        config = self.model.config
        require(
            all(0 <= token < config.vocab_size or token == config.pad_id for token in tokens),
            f"a {kind} has ids outside the vocabulary; use 0 to {config.vocab_size - 1}",
        )
        return tokens

    def _encode(self, text: Text, kind: str) -> list[int]:
        if not isinstance(text, str):
            try:
                return [operator.index(token) for token in text]
            except TypeError:
                raise RetroError(
                    f"give a list of {kind}s, each a string or a list of ids"
                ) from None
        if self.tokenizer is None:
            raise RetroError(f"the model has no tokenizer; give a database, or {kind}s as ids")
        try:
            text.encode()
        except UnicodeError:
            raise RetroError(f"a {kind} is not valid Unicode; convert it to UTF-8") from None
        return self.tokenizer.encode(text)

    def _completion(self, sequence: Sequence) -> Completion:
        new, text = sequence.tokens[sequence.prompt_length :], ""
        if self.tokenizer:
            # Some tokenizers drop the space before a text's first word, so decode it in place.
            said = sequence.tokens[: len(sequence.tokens) - sequence.stopped]
            whole = self.tokenizer.decode(said)
            prompt = self.tokenizer.decode(sequence.tokens[: sequence.prompt_length])
            if whole.startswith(prompt):
                text = whole[len(prompt) :]
            else:
                text = self.tokenizer.decode(said[sequence.prompt_length :])
        return Completion(text, new, "stop" if sequence.stopped else "length", sequence.sources)
