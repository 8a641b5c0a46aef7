"""What a request holds while it runs, and how that is described to the runner."""

import hashlib
import sys
from collections.abc import Iterator

import numpy as np

from retro.attention.paged_neighbors import chunks_read
from retro.inference.request import Request
from retro.inference.scheduled import NewRequest, ScheduledRequest, ScheduledTokens, StepOutput
from retro.retrieval.prompts import neighbor_ids
from retro.retrieval.suffixes.index import SuffixIndex
from retro.store.arrays import Array


class SequenceState:
    """What a request holds while it runs. Preemption drops it, and admission makes a new one."""

    def __init__(self, request: Request, block_size: int) -> None:
        self.request, self.tokens, self.block_size = request, request.tokens, block_size
        self.batch_slot = -1  # its row in the runner's tables, and in the cache of neighbours
        self.block_table: list[int] = []
        # In a prefill, this advances as soon as a step is scheduled, as in vLLM.
        self.num_computed_tokens = 0
        self.is_decoding = False  # once a prefill has computed all its tokens
        self.draft: list[int] = []  # the guesses at its next tokens that this step checks
        self.suffix_index: SuffixIndex | None = None
        self.index_revision: object = None  # of the database, when `suffix_index` was set
        self._chunk_in_slot: int | None = None  # at the end of its last prefill
        # LongRoPE rotates all of a longer text otherwise, so a state serves on one side only.
        self._short_length, config = sys.maxsize, request.model_config
        if config.rotary_short_length:
            self._short_length = config.rotary_short_length + self.tokens.count(config.pad_id)
        self._is_long = len(self.tokens) > self._short_length

    @property
    def room(self) -> int:
        """How many more tokens its cached keys can serve. Below 0, they must be computed again."""
        return sys.maxsize if self._is_long else self._short_length - len(self.tokens)

    @property
    def num_uncomputed_tokens(self) -> int:
        """The rest of the prompt, or 1 while decoding."""
        return len(self.tokens) - self.num_computed_tokens

    @property
    def num_missing_blocks(self) -> int:
        """The blocks that `block_table` lacks to hold the request's tokens and its draft."""
        return -(-(len(self.tokens) + len(self.draft)) // self.block_size) - len(self.block_table)

    def to_scheduled(self, start: int) -> ScheduledRequest:
        """Describe the prefill of the tokens from `start` up to `num_computed_tokens`.

        From then on, the batch slot is taken to hold the neighbours that the last of them reads.
        """
        request, end = self.request, self.num_computed_tokens
        prompt_length, new = len(request.prompt.tokens), None
        if self._chunk_in_slot is None:
            arrays = np.array(self.tokens), np.array(self.block_table)
            new = NewRequest(*arrays, prompt_length, request.params, request.seed, self._is_long)
        # The positions before the first chunk is complete read "chunk -1", which has no passages.
        chunks = chunks_read(start, end, request.model_config.chunk_size)
        needs_encoding = [
            chunk >= 0 and chunk != self._chunk_in_slot and bool(request.sources[chunk])
            for chunk in chunks
        ]
        self._chunk_in_slot = chunks[-1]
        return ScheduledRequest(
            batch_slot=self.batch_slot,
            start=start,
            end=end,
            new=new,
            neighbor_ids=self._neighbor_ids(chunks) if request.reads_neighbors else None,
            needs_encoding=needs_encoding,
            scored=range(request.next_to_score, min(end, prompt_length - 1)),
            samples=end == len(self.tokens) and end < request.max_length,
        )

    def add_draws(self, output: StepOutput, first: int) -> int:
        """Take a decoding step's draws from `first` on, up to one that differs from the draft.

        Returns how many were taken, which is as many tokens as now count as computed.
        """
        request, count = self.request, 0
        for drafted in (*self.draft, None):
            token = output.tokens[first + count]
            request.add_token(token, output.logprobs.get(first + count))
            count += 1
            if token != drafted or request.finish_reason:
                break
        self.num_computed_tokens += count
        return count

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
        return hashes[index] + bytes([self._is_long])

    def _neighbor_ids(self, chunks: range) -> Array:
        """Return the ids [chunks, r, 2m] of the neighbours."""
        passages = [self.request.sources[chunk] if chunk >= 0 else [] for chunk in chunks]
        return neighbor_ids(self.request.model_config, passages)


def scheduled_tokens(states: list[SequenceState]) -> ScheduledTokens:
    """Describe the decoding of the newest token and the draft of each of `states`."""
    config, block_size = states[0].request.model_config, states[0].block_size
    fields: list[int] = []
    chunk_ends, passages, reads_neighbors = [], [], False
    for state in states:
        position, request = state.num_computed_tokens, state.request
        if request.reads_neighbors:
            reads_neighbors = True
            if (position + 1) % config.chunk_size == 0:
                chunk_ends.append(len(fields) // 4)
                passages.append(request.sources[-1])
        for token in (state.tokens[position], *state.draft):
            fields += state.batch_slot, position, token, state.block_table[position // block_size]
            position += 1
    batch_slots, positions, tokens, blocks = np.array(fields).reshape(-1, 4).T
    ids = neighbor_ids(config, passages)
    return ScheduledTokens(batch_slots, positions, tokens, blocks, reads_neighbors, chunk_ends, ids)
