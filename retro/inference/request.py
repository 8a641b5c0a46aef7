"""A request, what it holds while it runs, and the completion that it yields."""

import hashlib
from array import array
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import torch

from retro.attention.paged_neighbors import chunks_read
from retro.config import RetroConfig
from retro.errors import RetroError
from retro.inference.input_processor import Prompt
from retro.inference.sampler import Logprob, SamplingParams
from retro.inference.step_batch import RandomState, ScheduledRequest, StepOutput
from retro.retrieval.passages.passage import Passage
from retro.retrieval.prompts import neighbor_ids
from retro.retrieval.suffixes.index import SuffixIndex
from retro.store.arrays import Array
from retro.terminal import escaped_line
from retro.tokenizer import Tokenizer
from retro.tokenizer.streaming import Detokenizer, StopStrings


class SearchError(RetroError):
    """The database could not be searched for a request."""


@dataclass(frozen=True)
class Completion:
    """The output for one prompt. In a stream, each holds only what is new since the last."""

    text: str  # of the new tokens; empty if there is no tokenizer
    token_ids: list[int]  # the new tokens, including any that stopped the output
    finish_reason: str | None  # "stop" or "length"; None while a stream goes on
    sources: list[list[Passage]]  # the passages for each complete chunk of prompt plus output
    logprobs: list[Logprob] = field(default_factory=list)  # if `SamplingParams` asked for them
    prompt_logprobs: list[Logprob] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as JSON values, with log-probabilities only if there are any."""
        sources = [[passage.to_dict() for passage in passages] for passages in self.sources]
        fields = asdict(replace(self, sources=[])) | {"sources": sources}
        for name in ("logprobs", "prompt_logprobs"):
            if not fields[name]:
                del fields[name]
        return fields


def format_with_sources(prompt: str, completion: Completion) -> str:
    """Return the whole text, and then a list of the documents found for each of its chunks."""
    lines = []
    for number, passages in enumerate(completion.sources, start=1):
        if passages:
            documents = dict.fromkeys(passage.document for passage in passages)
            lines.append(escaped_line(f"  chunk {number}: {', '.join(documents)}"))
    if lines:
        lines = ["", "Sources:", *lines]
    return "\n".join([prompt + completion.text, *lines])


def final_length(config: RetroConfig, prompt_tokens: int, new_tokens: int) -> int:
    """Return the length at which a sequence ends, unless something stops it before."""
    length = prompt_tokens + new_tokens
    # The last token is never an input, so it needs no position.
    return min(length, config.max_length + 1) if config.max_length else length


class Request:
    """One prompt and all that has been generated for it. Preemption loses none of this."""

    def __init__(
        self,
        prompt: Prompt,
        params: SamplingParams,
        model_config: RetroConfig,
        tokenizer: Tokenizer | None,
    ) -> None:
        self.prompt = prompt
        self.params = params
        self.model_config = model_config
        self.tokens = array("q", prompt.tokens)  # the prompt, and then the output
        self.sources: list[list[Passage]] = []  # the passages for each complete chunk of `tokens`
        self.max_length = final_length(model_config, len(self.tokens), params.max_new_tokens)
        self.random_state: RandomState = params.seed or 0
        if params.seed is None and params.temperature:
            self.random_state = int(torch.randint(2**62, (), device="cpu"))
        self.finish_reason: str | None = None
        self.error: RetroError | None = None
        self.is_aborted = False

        # The scheduler sets these.
        self.size_class = 0.0
        self.arrival = 0  # counts up from one request to the next
        self.block_hashes: list[bytes] = []

        # The output that `take_output` has yet to return.
        self._text: list[str] = []
        self._logprobs: list[Logprob] = []
        self._prompt_logprobs: list[Logprob] = []
        self._num_taken_tokens = len(self.tokens)
        self._num_taken_sources = 0
        self._tokenizer = tokenizer
        # By the chunk among whose sources it goes: the longest match's index, position and length.
        self._longest_matches: dict[int, tuple[SuffixIndex, int, int]] = {}
        self._detokenizer = Detokenizer(tokenizer, self.tokens) if tokenizer else None
        self._stop_strings = StopStrings(params.stop)

        # The next position whose logits are needed to score the prompt token after it.
        if params.prompt_logprobs is None:
            self.next_to_score = self.max_length
        elif prompt.num_added_tokens:
            self.next_to_score = prompt.num_added_tokens - 1
        else:
            self.next_to_score = 0
            self._prompt_logprobs.append(Logprob(self.tokens[0], None, {}))
        self._check_length()

    @property
    def reads_neighbors(self) -> bool:
        return self.prompt.retrieves and self.model_config.reads_neighbors

    @property
    def has_sources(self) -> bool:
        """Whether every complete chunk has been given its passages."""
        return len(self.sources) == len(self.tokens) // self.model_config.chunk_size

    @property
    def is_scoring_prompt(self) -> bool:
        """Whether some of the prompt's log-probabilities are wanted, and yet to be computed."""
        return self.next_to_score < len(self.prompt.tokens) - 1

    @property
    def is_finished(self) -> bool:
        """Whether it needs nothing more. Even after the last token, it may need a search."""
        if self.error or self.is_aborted:
            return True
        return self.finish_reason is not None and self.has_sources

    @property
    def has_new_output(self) -> bool:
        return self.is_finished or len(self.tokens) > self._num_taken_tokens

    def record(self, output: StepOutput) -> None:
        """Take in what a step computed, and set `finish_reason` if that ends the request."""
        if not output.is_finite:
            self.error = RetroError(
                "the model's output is not finite; try `precision='32'`, or check its weights"
            )
            return
        for logprob in output.prompt_logprobs:
            position = self.next_to_score
            if self.model_config.pad_id in self.tokens[position : position + 2]:
                logprob = Logprob(logprob.token_id, None, {})  # padding, or the token after it
            self._prompt_logprobs.append(logprob)
            self.next_to_score += 1
        if output.token is None:
            self._check_length()
            return
        self.tokens.append(output.token)
        self.random_state = output.random_state
        if output.logprob is not None:
            self._logprobs.append(output.logprob)
        self._check_length()
        self._detokenize_and_check_stop(output.token)

    def note_match(self, index: SuffixIndex, position: int, length: int) -> None:
        """Note a long match that the next token reads, beside the latest chunk's neighbours."""
        chunk = max(0, len(self.tokens) // self.model_config.chunk_size - 1)
        if chunk < len(self.sources) and self._names(chunk, index.document_at(position)):
            return
        if chunk not in self._longest_matches or length >= self._longest_matches[chunk][2]:
            self._longest_matches[chunk] = index, position, length

    def take_output(self) -> Completion:
        """Return what is new since the last call, or raise the request's error."""
        if self.error:
            raise self.error
        completion = Completion(
            "".join(self._text),
            self.tokens[self._num_taken_tokens :].tolist(),
            self.finish_reason,
            self._take_sources(),
            self._logprobs,
            self._prompt_logprobs,
        )
        self._text, self._logprobs, self._prompt_logprobs = [], [], []
        self._num_taken_tokens = len(self.tokens)
        return completion

    def _take_sources(self) -> list[list[Passage]]:
        """Return the new sources. The latest chunk's wait while a suffix head may add to them."""
        may_grow = self.model_config.suffix_head and self.prompt.retrieves and not self.is_finished
        chunks = range(self._num_taken_sources, len(self.sources) - may_grow)
        self._num_taken_sources += len(chunks)
        return [self._with_longest_match(chunk) for chunk in chunks]

    def _with_longest_match(self, chunk: int) -> list[Passage]:
        """Return a chunk's passages, and any long match in a document that they do not name."""
        passages = self.sources[chunk]
        if chunk not in self._longest_matches:
            return passages
        index, position, length = self._longest_matches.pop(chunk)
        if self._names(chunk, index.document_at(position)):  # as its search ended after the match
            return passages
        return [*passages, index.passage_at(position, length, self._tokenizer)]

    def _names(self, chunk: int, document: str) -> bool:
        return any(passage.document == document for passage in self.sources[chunk])

    def _check_length(self) -> None:
        if len(self.tokens) >= self.max_length and not self.is_scoring_prompt:
            self.finish_reason = "length"

    def _detokenize_and_check_stop(self, token: int) -> None:
        config, params = self.model_config, self.params
        is_eos = token == config.eos_id or token in config.stop_ids
        is_stop_token = token in params.stop_ids or (is_eos and not params.ignore_eos)
        if self._detokenizer:
            is_last = is_stop_token or self.finish_reason is not None
            text = self._detokenizer.add([] if is_stop_token else [token], is_last)
            self._text.append(self._stop_strings.add(text, is_last))
        if is_stop_token or self._stop_strings.found:
            self.finish_reason = "stop"


@dataclass(eq=False)
class SequenceState:
    """What a request holds while it runs. Preemption drops it, and admission makes a new one."""

    request: Request
    block_size: int
    batch_slot: int = -1  # the cache's row for the keys and values of its latest neighbours
    block_table: list[int] = field(default_factory=list)
    num_computed_tokens: int = 0  # as in vLLM, it advances as soon as a step is scheduled
    _chunk_in_slot: int | None = None  # the chunk whose neighbours the batch slot holds
    _latest_neighbor_ids: tuple[range, Array] | None = None

    @property
    def num_uncomputed_tokens(self) -> int:
        """The rest of the prompt, or 1 while decoding."""
        return len(self.request.tokens) - self.num_computed_tokens

    @property
    def num_missing_blocks(self) -> int:
        """The blocks that `block_table` lacks to hold all the request's tokens."""
        return -(-len(self.request.tokens) // self.block_size) - len(self.block_table)

    def to_scheduled(self, start: int) -> ScheduledRequest:
        """Describe the computing of the tokens from `start` up to `num_computed_tokens`.

        From then on, the batch slot is taken to hold the neighbours that the last of them reads.
        """
        request, end = self.request, self.num_computed_tokens
        prompt_length = len(request.prompt.tokens)
        # The positions before the first chunk is complete read "chunk -1", which has no passages.
        chunks = chunks_read(start, end, request.model_config.chunk_size)
        needs_encoding = [
            chunk >= 0 and chunk != self._chunk_in_slot and bool(request.sources[chunk])
            for chunk in chunks
        ]
        self._chunk_in_slot = chunks[-1]
        samples = end == len(request.tokens) and end < request.max_length
        return ScheduledRequest(
            tokens=request.tokens[:end],
            num_computed_tokens=start,
            block_table=self.block_table,
            batch_slot=self.batch_slot,
            neighbor_ids=self._neighbor_ids(chunks) if request.reads_neighbors else None,
            needs_encoding=needs_encoding,
            targets=request.tokens[request.next_to_score + 1 : min(end + 1, prompt_length)],
            first_scored=request.next_to_score,
            params=request.params,
            prompt_length=prompt_length,
            random_state=request.random_state if samples else None,
        )

    def reusable_hashes(self) -> Iterator[bytes]:
        """Yield the hashes of the blocks that may come from the prefix cache.

        The cache holds no logits, so these end before the first position whose logits are needed.
        """
        request = self.request
        end = request.next_to_score if request.is_scoring_prompt else len(request.tokens) - 1
        return map(self.block_hash, range(end // self.block_size))

    def block_hash(self, index: int) -> bytes:
        """Return a hash of all tokens up to the end of a block, and of the neighbours they read."""
        request, chunk_size = self.request, self.request.model_config.chunk_size
        hashes = request.block_hashes
        while len(hashes) <= index:
            start = len(hashes) * self.block_size
            end = start + self.block_size
            parent_hash = hashes[-1] if hashes else bytes([request.reads_neighbors])
            digest = hashlib.sha256(parent_hash)
            digest.update(request.tokens[start:end])
            if request.reads_neighbors:
                completed_chunks = range(start // chunk_size, end // chunk_size)
                digest.update(self._neighbor_ids(completed_chunks).tobytes())
            hashes.append(digest.digest())
        return hashes[index]

    def _neighbor_ids(self, chunks: range) -> Array:
        """Return the ids [chunks, r, 2m] of the neighbours. Decoding asks for the same m times."""
        if self._latest_neighbor_ids is None or self._latest_neighbor_ids[0] != chunks:
            passages = [self.request.sources[chunk] if chunk >= 0 else [] for chunk in chunks]
            self._latest_neighbor_ids = chunks, neighbor_ids(self.request.model_config, passages)
        return self._latest_neighbor_ids[1]
