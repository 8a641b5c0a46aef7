"""A prompt on its way to becoming a completion."""

import hashlib
from array import array
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

import torch

from retro.attention.paged_neighbors import chunks_read
from retro.config import RetroConfig
from retro.errors import RetroError
from retro.inference.input_processor import Prompt
from retro.inference.sampler import Logprob, SamplingParams
from retro.inference.step_batch import RandomState, ScheduledRequest, StepOutput
from retro.retrieval.database import Passage
from retro.retrieval.prompts import neighbor_ids
from retro.store.arrays import Array
from retro.terminal import escaped_line
from retro.tokenizer import Tokenizer
from retro.tokenizer.streaming import Detokenizer, StopStrings


@dataclass(frozen=True)
class Completion:
    """In a stream, each holds what is new since the one before."""

    text: str  # of the new tokens; empty if there is no tokenizer
    token_ids: list[int]  # the new ones, with any that stopped them
    finish_reason: str | None  # "stop" or "length"; None while a stream goes on
    sources: list[list[Passage]]  # for each complete chunk of prompt plus output
    logprobs: list[Logprob] = field(default_factory=list)  # if asked for
    prompt_logprobs: list[Logprob] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        """As JSON values, with log-probabilities only if there are any."""
        return {name: x for name, x in asdict(self).items() if x or not name.endswith("logprobs")}


def final_length(config: RetroConfig, prompt_tokens: int, new_tokens: int) -> int:
    """Return the length at which a sequence ends, unless something stops it before."""
    length = prompt_tokens + new_tokens
    # The last token is never an input, so it needs no position.
    return min(length, config.max_length + 1) if config.max_length else length


class Request:
    def __init__(
        self,
        prompt: Prompt,
        params: SamplingParams,
        config: RetroConfig,
        tokenizer: Tokenizer | None,
    ) -> None:
        self.prompt, self.params, self.config = prompt, params, config
        self.tokens = array("q", prompt.tokens)
        self.max_length = final_length(config, len(self.tokens), params.max_new_tokens)
        self.random_state: RandomState = params.seed or 0
        if params.seed is None and params.temperature:
            self.random_state = int(torch.randint(2**62, (), device="cpu"))
        self.sources: list[list[Passage]] = []
        # The first position whose next token is yet to be scored, if it is in the prompt.
        self.next_to_score = (
            self.max_length
            if params.prompt_logprobs is None
            else max(prompt.num_added_tokens - 1, 0)
        )
        self.finish_reason: str | None = None
        self.error: RetroError | None = None
        self.is_aborted = False
        # For the scheduler, which keeps these through a pre-emption.
        self.size_class, self.arrival = 0.0, 0
        self.block_hashes: list[bytes] = []

        self._detokenizer = tokenizer and Detokenizer(tokenizer, self.tokens)
        self._stops = StopStrings(params.stop)
        self._text: list[str] = []
        self._logprobs: list[Logprob] = []
        self._prompt_logprobs: list[Logprob] = []
        self._taken_tokens, self._taken_sources = len(self.tokens), 0
        if params.prompt_logprobs is not None and not prompt.num_added_tokens:
            self._prompt_logprobs.append(Logprob(self.tokens[0], None, {}))
        self._finish_if_full()

    @property
    def has_sources(self) -> bool:
        """Whether every complete chunk has been given its passages."""
        return len(self.sources) == len(self.tokens) // self.config.chunk_size

    @property
    def is_finished(self) -> bool:
        return bool((self.finish_reason and self.has_sources) or self.error or self.is_aborted)

    def record(self, output: StepOutput) -> None:
        if not output.is_finite:
            self.error = RetroError(
                "the model's output is not finite; try `precision='32'`, or check its weights"
            )
            return
        for entry in output.prompt_logprobs:
            is_padded = (
                self.config.pad_id in self.tokens[self.next_to_score : self.next_to_score + 2]
            )
            self._prompt_logprobs.append(Logprob(entry.token_id, None, {}) if is_padded else entry)
            self.next_to_score += 1
        if output.token is None:
            self._finish_if_full()
            return
        self.tokens.append(output.token)
        self.random_state = output.random_state
        self._logprobs += filter(None, [output.logprob])
        own_ends = () if self.params.ignore_eos else (self.config.eos_id, *self.config.stop_ids)
        ends = output.token in own_ends or output.token in self.params.stop_ids
        self._finish_if_full()
        if self._detokenizer:
            is_last = ends or bool(self.finish_reason)
            text = self._detokenizer.add([] if ends else [output.token], is_last)
            self._text.append(self._stops.add(text, is_last))
        if ends or self._stops.found:
            self.finish_reason = "stop"

    def _finish_if_full(self) -> None:
        if (
            len(self.tokens) >= self.max_length
            and self.next_to_score >= len(self.prompt.tokens) - 1
        ):
            self.finish_reason = "length"

    @property
    def has_new_output(self) -> bool:
        return self.is_finished or len(self.tokens) > self._taken_tokens

    def take_output(self) -> Completion:
        """What is new since the last call."""
        if self.error:
            raise self.error
        news = Completion(
            "".join(self._text),
            self.tokens[self._taken_tokens :].tolist(),
            self.finish_reason,
            self.sources[self._taken_sources :],
            self._logprobs,
            self._prompt_logprobs,
        )
        self._text, self._logprobs, self._prompt_logprobs = [], [], []
        self._taken_tokens, self._taken_sources = len(self.tokens), len(self.sources)
        return news


@dataclass(eq=False)
class SequenceState:
    """Pre-emption drops a seat. The request keeps its tokens, sources and random state."""

    request: Request
    config: RetroConfig
    block_size: int
    batch_slot: int = -1
    block_table: list[int] = field(default_factory=list)
    num_computed_tokens: int = 0  # positions, including those of the step that is being planned
    _chunk_in_slot: int | None = None
    _latest_ids: tuple[range, Array] | None = None

    @property
    def num_uncomputed_tokens(self) -> int:
        return len(self.request.tokens) - self.num_computed_tokens

    @property
    def num_missing_blocks(self) -> int:
        return -(-len(self.request.tokens) // self.block_size) - len(self.block_table)

    def reusable_hashes(self) -> Iterator[bytes]:
        """Of the blocks before the first position whose logits are wanted."""
        request = self.request
        is_scoring = request.next_to_score < len(request.prompt.tokens) - 1
        end = request.next_to_score if is_scoring else len(request.tokens) - 1
        return map(self.block_hash, range(end // self.block_size))

    def block_hash(self, block: int) -> bytes:
        """A digest of the tokens up to the block's end, and of the neighbours that they read."""
        request, size = self.request, self.config.chunk_size
        hashes = request.block_hashes
        while len(hashes) <= block:
            start = len(hashes) * self.block_size
            end = start + self.block_size
            digest = hashlib.sha256(hashes[-1] if hashes else bytes([request.prompt.retrieves]))
            digest.update(request.tokens[start:end])
            if request.prompt.retrieves:
                digest.update(self._neighbor_ids(range(start // size, end // size)).tobytes())
            hashes.append(digest.digest())
        return hashes[block]

    def to_scheduled(self, start: int) -> ScheduledRequest:
        """Return the piece that computes the positions from `start` up to `computed`."""
        request, end = self.request, self.num_computed_tokens
        prompt_length = len(request.prompt.tokens)
        chunks = chunks_read(start, end, self.config.chunk_size)
        new = [n >= 0 and n != self._chunk_in_slot and bool(request.sources[n]) for n in chunks]
        self._chunk_in_slot = chunks[-1]
        return ScheduledRequest(
            tokens=request.tokens[:end],
            start=start,
            blocks=self.block_table,
            lane=self.batch_slot,
            neighbor_ids=self._neighbor_ids(chunks) if request.prompt.retrieves else None,
            new_neighbors=new,
            targets=request.tokens[request.next_to_score + 1 : min(end + 1, prompt_length)],
            first_scored=request.next_to_score,
            params=request.params,
            prompt_length=prompt_length,
            random_state=request.random_state
            if not self.num_uncomputed_tokens and end < request.max_length
            else None,
        )

    def _neighbor_ids(self, chunks: range) -> Array:
        if self._latest_ids is None or self._latest_ids[0] != chunks:
            passages = [self.request.sources[n] if n >= 0 else [] for n in chunks]
            self._latest_ids = chunks, neighbor_ids(self.config, passages)
        return self._latest_ids[1]


def with_sources(prompt: str, completion: Completion) -> str:
    """Return the whole text, and then the documents found for each of its chunks."""
    sources = [
        f"  chunk {number}: {', '.join(dict.fromkeys(passage.document for passage in passages))}"
        for number, passages in enumerate(completion.sources, start=1)
        if passages
    ]
    listed = ["", "Sources:", *map(escaped_line, sources)] if sources else []
    return "\n".join([prompt + completion.text, *listed])
