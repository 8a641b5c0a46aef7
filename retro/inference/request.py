"""A request, and the completion that it yields."""

from array import array
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple

import torch

from retro.config import RetroConfig
from retro.errors import RetroError
from retro.inference.input_processor import Prompt
from retro.inference.sampler import Logprob, SamplingParams
from retro.ops.sampling import NOT_FINITE
from retro.retrieval.passages.passage import Passage
from retro.retrieval.suffixes.index import SuffixIndex
from retro.terminal import escaped_line
from retro.tokenizer import Tokenizer
from retro.tokenizer.streaming import Detokenizer, StopFinder, StopStrings
from retro.tokenizer.thinking import ReplySplitter

_OVERFLOW = "the model's output is not finite; try `precision='32'`, or check its weights"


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
    thinking: str = ""  # only of a chat's reply. A raw prompt's output is all in `text`

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as JSON values, with log-probabilities and thinking only if any."""
        sources = [[passage.to_dict() for passage in passages] for passages in self.sources]
        fields = asdict(replace(self, sources=[])) | {"sources": sources}
        for name in ("logprobs", "prompt_logprobs", "thinking"):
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


class LongMatch(NamedTuple):
    """A match that a suffix head has read, and whose document is named among the sources."""

    suffix_index: SuffixIndex
    position: int
    length: int

    @property
    def document(self) -> str:
        return self.suffix_index.document_at(self.position)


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
        self.reads_neighbors = prompt.retrieves and model_config.reads_neighbors
        self.searches = prompt.searches and model_config.reads_neighbors  # for each chunk
        self.seed = params.seed or 0
        if params.seed is None and params.temperature:
            self.seed = int(torch.randint(2**62, (), device="cpu"))
        self.finish_reason: str | None = None
        self.error: RetroError | None = None
        self.is_aborted = False

        # The engine sets these.
        self.size_class = 0.0
        self.arrival = 0  # counts up from one request to the next
        self.call = 0  # the arrival of the first request that was added together with it
        self.block_hashes: list[bytes] = []
        self.is_searching = False
        self.long_matches: dict[int, LongMatch] = {}  # by the position of the token that reads it

        self._chunk_size = model_config.chunk_size
        self._stop_ids = set(params.stop_ids)
        if not params.ignore_eos:
            self._stop_ids |= {model_config.eos_id, *model_config.stop_ids}
            if prompt.end_of_turn is not None:
                self._stop_ids.add(prompt.end_of_turn)
        self._stop_finder = None
        if tokenizer and params.stop:
            self._stop_finder = StopFinder(tokenizer, params.stop, prompt.tokens, prompt.thinking)

        # The output that `take_tokens` has yet to return.
        self._logprobs: list[Logprob] = []
        self._prompt_logprobs: list[Logprob] = []
        self._num_taken_tokens = len(self.tokens)
        self._num_taken_sources = 0
        self._longest_matches: dict[int, LongMatch] = {}  # by the chunk among whose sources it goes
        self._tokenizer = tokenizer
        self._detokenizer = Detokenizer(tokenizer, prompt.tokens) if tokenizer else None
        self._splitter = ReplySplitter(prompt.thinking)
        self._stop_strings = StopStrings(params.stop)

        # The next position whose logits are needed to score the prompt token after it.
        if params.prompt_logprobs is None:
            self.next_to_score = self.max_length
        elif prompt.num_added_tokens:
            self.next_to_score = prompt.num_added_tokens - 1
        else:
            self.next_to_score = 0
            self._prompt_logprobs.append(Logprob(self.tokens[0], None, {}))
        if not self.searches:
            self.add_given_sources()
        self._check_length()

    @property
    def has_sources(self) -> bool:
        """Whether every complete chunk has been given its passages."""
        return len(self.sources) == len(self.tokens) // self._chunk_size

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
        """Whether there is something to take. A token that ends a chunk waits for its sources."""
        return self.is_finished or (len(self.tokens) > self._num_taken_tokens and self.has_sources)

    def add_given_sources(self) -> None:
        """Give each complete chunk that has no passages the contexts, in place of a search."""
        while not self.has_sources:
            self.sources.append(list(self.prompt.contexts or []))

    def add_prompt_logprobs(self, logprobs: list[Logprob] | None) -> None:
        """Take in the scores of the prompt's next tokens, or None if their logits overflowed."""
        if logprobs is None:
            self.error = RetroError(_OVERFLOW)
            return
        for logprob in logprobs:
            position = self.next_to_score
            if self.model_config.pad_id in self.tokens[position : position + 2]:
                logprob = Logprob(logprob.token_id, None, {})  # padding, or the token after it
            self._prompt_logprobs.append(logprob)
            self.next_to_score += 1
        self._check_length()

    def add_token(self, token: int, logprob: Logprob | None) -> None:
        """Append a token that was drawn, and set `finish_reason` if that ends the request."""
        if token == NOT_FINITE:
            self.error = RetroError(_OVERFLOW)
            return
        length = len(self.tokens) + 1
        if self.long_matches and (match := self.long_matches.pop(length - 1, None)):
            self._note_match(match)
        self.tokens.append(token)
        if logprob is not None:
            self._logprobs.append(logprob)
        if length % self._chunk_size == 0 and not self.searches:
            self.add_given_sources()
        if token in self._stop_ids or (
            self._stop_finder and self._stop_finder.is_completed_by(token)
        ):
            self.finish_reason = "stop"
        elif length >= self.max_length:
            self.finish_reason = "length"

    def take_output(self) -> Completion:
        """Return what is new since the last call, or raise the request's error."""
        return self.with_text(self.take_tokens())

    def take_tokens(self) -> Completion:
        """Do as `take_output` does, but leave the text to `with_text`."""
        if self.error:
            raise self.error
        completion = Completion(
            "",
            self.tokens[self._num_taken_tokens :].tolist(),
            self.finish_reason,
            self._take_sources(),
            self._logprobs,
            self._prompt_logprobs,
        )
        self._logprobs, self._prompt_logprobs = [], []
        self._num_taken_tokens = len(self.tokens)
        return completion

    def with_text(self, delta: Completion) -> Completion:
        """Detokenize the next result of `take_tokens`. Any one thread may do that."""
        if self._detokenizer is None:
            return delta
        tokens = [token for token in delta.token_ids if token not in self._stop_ids]
        is_last = delta.finish_reason is not None
        thinking, text = self._splitter.add(self._detokenizer.add(tokens, is_last), is_last)
        return replace(delta, text=self._stop_strings.add(text, is_last), thinking=thinking)

    def _note_match(self, match: LongMatch) -> None:
        """Note a long match that the next token reads, beside the latest chunk's neighbours."""
        chunk = max(0, len(self.tokens) // self._chunk_size - 1)
        if chunk < len(self.sources) and self._names(chunk, match.document):
            return
        if (
            chunk not in self._longest_matches
            or match.length >= self._longest_matches[chunk].length
        ):
            self._longest_matches[chunk] = match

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
        index, position, length = match = self._longest_matches.pop(chunk)
        if self._names(chunk, match.document):  # as its search ended after the match
            return passages
        return [*passages, index.passage_at(position, length, self._tokenizer)]

    def _names(self, chunk: int, document: str) -> bool:
        return any(passage.document == document for passage in self.sources[chunk])

    def _check_length(self) -> None:
        if len(self.tokens) >= self.max_length and not self.is_scoring_prompt:
            self.finish_reason = "length"
