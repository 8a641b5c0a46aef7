"""NeMo's stepwise decoding: its three kinds of call, and the contexts in which they run.

A module keeps its own cache, with one block for each row.
"""

import enum

import numpy as np
from torch import Tensor

from retro.attention.context import AttentionContext, ChunkLayout
from retro.attention.local import LocalContext
from retro.attention.paged import InputBatch, PagedCache, PagedContext
from retro.attention.paged_neighbors import PackedWindows, window_text
from retro.config import RetroConfig
from retro.errors import require
from retro.model.inputs import build_neighbors
from retro.ops.attention import AttentionMetadata, AttentionParams
from retro.ops.paged import on


class Call(enum.Enum):
    """What a call to `forward` does: a whole pass, a pass that fills the cache, or one token."""

    ORDINARY = enum.auto()
    PREFILL = enum.auto()
    STEP = enum.auto()

    @classmethod
    def of(cls, set_memory: bool, max_length: int | None) -> "Call":
        """Tell the kind from `set_inference_key_value_memory` and `inference_max_sequence_len`."""
        require(
            max_length is not None or not set_memory,
            "set_inference_key_value_memory needs inference_max_sequence_len; give both",
        )
        if set_memory:
            return cls.PREFILL
        if max_length is None:
            return cls.ORDINARY
        return cls.STEP


class Progress:
    """How far a module is through the sequences that it is decoding."""

    def __init__(self) -> None:
        self.rows = self.length = self.max_length = 0

    def length_after(self, call: Call, rows: int, tokens: int, max_length: int | None) -> int:
        """Check a call, and return the sequences' length once it has added its `tokens`."""
        require(rows and tokens, f"the input has {rows} rows of {tokens} tokens; give at least one")
        if call is Call.STEP:
            require(self.length, "a step needs a prompt; start with set_inference_key_value_memory")
            require(
                (rows, tokens) == (self.rows, 1),
                f"a step has {rows} rows of {tokens} tokens; give {self.rows} rows of one",
            )
            tokens, max_length = self.length + 1, self.max_length
        require(
            max_length is None or tokens <= max_length,
            f"{tokens} tokens are over inference_max_sequence_len ({max_length}); start with more",
        )
        return tokens

    def record(self, call: Call, rows: int, length: int, max_length: int | None) -> None:
        """Note that a call has succeeded."""
        if call is Call.PREFILL:
            self.rows, self.max_length = rows, max_length or length
        if call is not Call.ORDINARY:
            self.length = length


class PrefillContext(LocalContext):
    """An ordinary pass, gradients included, that also stores row i in block i of the cache."""

    def __init__(self, config: RetroConfig, metadata: AttentionMetadata, cache: PagedCache) -> None:
        super().__init__(config, metadata)
        self._cache = cache

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams
    ) -> Tensor:
        for cache, new in zip(self._cache.keys_and_values[layer], (key, value), strict=True):
            cache[:, : new.shape[1]] = new.detach()
        return super().attend(layer, query, key, value, params)


def step_context(
    config: RetroConfig,
    cache: PagedCache,
    tokens: Tensor,
    documents: Tensor,
    neighbor_ids: Tensor | None,
) -> AttentionContext:
    """Build the context that computes the last position of each row of `tokens` [b, n]."""
    rows, length = tokens.shape
    batch = InputBatch(
        tokens=tokens.cpu().numpy(),
        documents=documents.cpu().numpy(),
        num_computed_tokens=np.full(rows, length - 1),
        seq_lens=np.full(rows, length),
        block_tables=np.arange(rows)[:, None],
    )
    positions = on(tokens.device, batch.positions(config)[:, None])
    context = PagedContext(config, cache, batch.metadata(cache), positions)
    if neighbor_ids is not None:
        windows = PackedWindows.of(batch, config.chunk_size, tokens.device)
        layout = _StepChunkLayout(config.chunk_size, windows)
        context.neighbors = build_neighbors(config, layout, neighbor_ids)
    return context


class _StepChunkLayout(ChunkLayout):
    """Each row is a window of one position, which reads the last of its chunks' neighbours.

    The caller encodes those, and gives them again at every step.
    """

    def __init__(self, chunk_size: int, windows: PackedWindows) -> None:
        super().__init__(chunk_size)
        self.text = window_text(windows, chunk_size)

    def select_ids(self, neighbor_ids: Tensor) -> tuple[Tensor, Tensor]:
        return neighbor_ids[:, -1], neighbor_ids[:, -1]

    def to_windows(self, x: Tensor) -> Tensor:
        return x

    def from_windows(self, x: Tensor) -> Tensor:
        return x
