"""Running the model on sequences that have room in the cache."""

import numpy as np
import torch
from torch import Tensor

from retro.attention.context import Context
from retro.attention.paged import CachedBatch, DecodeContext, PagedCache, PrefillContext
from retro.inference.sequence import Sequence
from retro.model.copy_head import Candidates
from retro.model.retro import RetroModel
from retro.retrieval.database import Passage
from retro.retrieval.prompts import neighbor_ids


class Runner:
    def __init__(self, model: RetroModel, blocks: int, block_size: int, lanes: int) -> None:
        self.model, self.config = model, model.config
        self.retrieves = False  # may change only while no sequence is running
        self.cache = PagedCache(
            self.config, model.groups.tensor, blocks, block_size, lanes, like=model.embedding.weight
        )

    @torch.no_grad()
    def prefill(self, sequence: Sequence) -> Tensor:
        """Cache a new sequence's prompt, and return the logits [vocabulary] after it."""
        # A prompt shorter than a chunk is padded to one, as its states are needed all the same.
        batch = self._batch([sequence], self.config.chunk_size if self.retrieves else 1)
        ids = self._neighbor_ids(sequence.sources or [[]])[None] if self.retrieves else None
        context = PrefillContext(self.config, self.cache, batch, ids)
        return self._logits(batch.tokens, context, len(sequence.tokens) - 1)[0]

    @torch.no_grad()
    def decode(self, sequences: list[Sequence]) -> Tensor:
        """Cache each sequence's last token, and return the logits [b, vocabulary] after them."""
        batch = self._batch(sequences)
        latest = [sequence.sources[-1] if sequence.sources else [] for sequence in sequences]
        ids = self._neighbor_ids(latest) if self.retrieves else None
        context = DecodeContext(self.config, self.cache, batch, ids)
        return self._logits(batch.tokens.gather(1, batch.lengths[:, None] - 1), context, 0)

    def _logits(self, tokens: Tensor, context: Context, position: int) -> Tensor:
        wanted = slice(position, position + 1)
        hidden = self.model.decode(tokens, context)[:, wanted]
        candidates = self.model.candidates(context.neighbors)
        if candidates is not None:
            candidates = Candidates(*(x[:, wanted] for x in candidates))
        return self.model.logits(hidden, candidates)[:, 0]

    def _batch(self, sequences: list[Sequence], min_length: int = 1) -> CachedBatch:
        tokens = self._padded([s.tokens for s in sequences], self.config.pad_id, min_length)
        return CachedBatch(
            tokens=tokens,
            documents=self.model.documents_of(tokens),
            lengths=tokens.new_tensor([len(s.tokens) for s in sequences]),
            block_tables=self._padded([s.blocks for s in sequences], 0),
            lanes=tokens.new_tensor([s.lane for s in sequences]),
        )

    def _neighbor_ids(self, chunks: list[list[Passage]]) -> Tensor:
        return torch.from_numpy(neighbor_ids(self.config, chunks)).to(self.model.device)

    def _padded(self, rows: list[list[int]], fill: int, min_length: int = 1) -> Tensor:
        padded = np.full((len(rows), max(min_length, *map(len, rows))), fill, dtype=np.int64)
        for target, row in zip(padded, rows, strict=True):
            target[: len(row)] = row
        return torch.from_numpy(padded).to(self.model.device)
