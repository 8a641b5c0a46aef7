"""Running one step of generation on the model, in this process.

The scheduler has chosen the requests, allocated their blocks and searched for their neighbours. The
runner packs their new tokens into one row, runs the model on it over the paged cache, and samples.
"""

import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from retro.attention.paged import InputBatch, PagedCache, PagedContext
from retro.attention.paged_neighbors import (
    NeighborSlots,
    PackedWindows,
    PagedChunkLayout,
    chunks_read,
)
from retro.config.serving import EngineConfig
from retro.errors import RetroError, require
from retro.inference.graphs import GraphRunner
from retro.inference.sampler import apply_penalties, compute_logprobs, sample
from retro.inference.step_batch import ScheduledRequest, StepOutput
from retro.model.inputs import build_neighbors, documents_of
from retro.model.mixture import Mixture
from retro.model.retro import NEEDS_WHOLE_MODEL, RetroModel
from retro.model.suffix_head import Continuations
from retro.ops.backends.cpu.backend import FEW_ROWS
from retro.ops.paged import Indexes, PagedMetadata, on
from retro.ops.tensors import wide_dtype
from retro.retrieval.prompts import neighbor_ids

_SCORED_AT_ONCE = 256  # prompt positions whose logits exist together
_WIDTH_STEP = 256  # sequences are padded to a multiple, so that one recording serves many steps

# Given the indexes of n of a step's t packed tokens, returns their logits [n, vocabulary].
_LogitsAt = Callable[[Sequence[int]], Tensor]


class _NeighborInput(NamedTuple):
    """What a step's cross-attention reads."""

    ids: Tensor  # [w, r, 2m]
    windows: PackedWindows
    slots: NeighborSlots


class _ModelInput(NamedTuple):
    """All that the model needs to know of a step, on its device."""

    ids: Tensor  # [1, t]
    positions: Tensor  # [1, t]
    previous_slots: Tensor | None  # [t], under `key_offset`
    metadata: PagedMetadata
    neighbors: _NeighborInput | None  # None if no request reads any
    suffix_matches: Tensor | None  # [1, t, k, 7], with zeros where nothing was looked up

    @property
    def is_replayable(self) -> bool:
        """Whether the step has few requests, each with one token, and encodes no neighbours."""
        if self.neighbors is not None and len(self.neighbors.slots.new_windows):
            return False
        return self.metadata.is_decoding and self.ids.shape[1] <= FEW_ROWS

    def graph_inputs(self) -> list[Hashable]:
        """Return all that can differ between two replayable steps."""
        metadata, neighbors = self.metadata, self.neighbors
        inputs: list[Hashable] = [
            self.ids,
            self.positions,
            metadata.slot_mapping,
            *metadata.indexes,
        ]
        if neighbors is not None:
            inputs += (*neighbors.windows, neighbors.ids, neighbors.slots.batch_slots)
        inputs += (x for x in (self.previous_slots, self.suffix_matches) if x is not None)
        return inputs


class ModelRunner:
    """A model and its paged cache. Under tensor parallelism each rank has one, for its shard."""

    def __init__(self, model: RetroModel, engine_config: EngineConfig) -> None:
        require(model.groups.pipeline.size == model.groups.sequence.size == 1, NEEDS_WHOLE_MODEL)
        self.model, self.config = model, model.config
        self.cache = _allocate_cache(model, engine_config)
        self._graphs = GraphRunner(model)

    @torch.inference_mode()
    def execute_model(self, requests: list[ScheduledRequest]) -> list[StepOutput]:
        """Run one step, and return each request's output, in order."""
        if not requests:
            return []
        if any(request.num_computed_tokens < request.prompt_length for request in requests):
            self._graphs.check_model()  # only when a prompt is computed, as it visits every module
        ends = _packed_ends(requests)  # a request's last token predicts its next one
        logits_at = self._forward(self._prepare_input(requests, ends))

        outputs = [StepOutput() for _ in requests]
        sampling = [n for n, request in enumerate(requests) if request.random_state is not None]
        if sampling:
            logits = logits_at([ends[n] - 1 for n in sampling])
            for n, row, is_finite in zip(sampling, logits, _are_finite(logits), strict=True):
                if is_finite:
                    outputs[n] = _sample_token(row, requests[n])
                else:
                    outputs[n].is_finite = False
        for request, end, output in zip(requests, ends, outputs, strict=True):
            _score_prompt(logits_at, request, end, output)
        return outputs

    def _prepare_input(self, requests: list[ScheduledRequest], ends: list[int]) -> _ModelInput:
        """Pack the tokens that the step computes, and work out where they lie in the cache."""
        config, cache = self.config, self.cache
        seq_lens = [len(request.tokens) for request in requests]
        width = math.ceil(max(seq_lens) / _WIDTH_STEP) * _WIDTH_STEP
        tokens = _padded([request.tokens for request in requests], width, config.pad_id)
        blocks = [request.block_table for request in requests]
        batch = InputBatch(
            tokens=tokens,
            documents=documents_of(config, torch.from_numpy(tokens)).numpy(),
            num_computed_tokens=np.array([request.num_computed_tokens for request in requests]),
            seq_lens=np.array(seq_lens),
            block_tables=_padded(blocks, math.ceil(width / cache.block_size), 0),
        )
        previous_slots = None
        if config.key_offset:
            previous_slots = on(cache.device, batch.previous_slots(cache))
        return _ModelInput(
            ids=on(cache.device, batch.pack(tokens)[None]),
            positions=on(cache.device, batch.positions(config)[None]),
            previous_slots=previous_slots,
            metadata=batch.metadata(cache),
            neighbors=self._prepare_neighbors(requests, batch),
            suffix_matches=self._prepare_suffix_matches(requests, ends),
        )

    def _prepare_suffix_matches(
        self, requests: list[ScheduledRequest], ends: list[int]
    ) -> Tensor | None:
        """Put each request's matches at the last of its packed tokens."""
        packed = None
        for request, end in zip(requests, ends, strict=True):
            matches = request.suffix_matches
            if matches is None:
                continue
            if packed is None:
                packed = np.zeros((1, ends[-1], *matches.shape[1:]), matches.dtype)
            packed[0, end - len(matches) : end] = matches
        return None if packed is None else on(self.cache.device, packed)

    def _prepare_neighbors(
        self, requests: list[ScheduledRequest], batch: InputBatch
    ) -> _NeighborInput | None:
        """Join the requests' neighbours. One with retrieval off gets windows of padding."""
        if all(request.neighbor_ids is None for request in requests):
            return None
        chunk_size, cache = self.config.chunk_size, self.cache
        ids, is_new = [], []
        for request in requests:
            if request.neighbor_ids is None:
                windows = len(
                    chunks_read(request.num_computed_tokens, len(request.tokens), chunk_size)
                )
                ids.append(neighbor_ids(self.config, [[]] * windows))
                is_new += [False] * windows
            else:
                ids.append(request.neighbor_ids)
                is_new += request.needs_encoding
        batch_slots = np.array([request.batch_slot for request in requests])
        return _NeighborInput(
            ids=on(cache.device, np.concatenate(ids)),
            windows=PackedWindows.of(batch, chunk_size, cache.device),
            slots=NeighborSlots.of(batch, chunk_size, np.array(is_new), batch_slots, cache),
        )

    def _forward(self, model_input: _ModelInput) -> _LogitsAt:
        """Run the layers, which fills the cache. The head runs on only the tokens asked for."""
        if model_input.is_replayable and self._graphs.is_enabled:
            return self._execute_graph(model_input)
        hidden, mixture = self._run_layers(model_input)

        def logits_at(indexes: Sequence[int]) -> Tensor:
            wanted = torch.tensor(indexes, device=hidden.device)
            chosen = mixture and mixture.at(torch.zeros_like(wanted), wanted)
            return self._logits(hidden[:, wanted], chosen)

        return logits_at

    def _execute_graph(self, model_input: _ModelInput) -> _LogitsAt:
        """Run the layers and the head on every token, from a recording if there is one."""
        logits = self._graphs.run(
            lambda: self._logits(*self._run_layers(model_input)), model_input.graph_inputs()
        )

        def logits_at(indexes: Sequence[int]) -> Tensor:
            if len(indexes) == len(logits):
                return logits
            return logits[list(indexes)]

        return logits_at

    def _run_layers(self, model_input: _ModelInput) -> tuple[Tensor, Mixture | None]:
        """Return the last layer's states [1, t, hidden], and what the heads propose."""
        config, model = self.config, self.model
        ids, positions, previous_slots, metadata, neighbors, matches = model_input
        context = PagedContext(config, self.cache, metadata, positions, previous_slots)
        if neighbors is not None:
            layout = PagedChunkLayout(
                config.chunk_size,
                neighbors.windows,
                neighbors.slots,
                self.cache,
                metadata.slot_mapping,
            )
            context.neighbors = build_neighbors(config, layout, neighbors.ids)
        with _evaluating(model):
            hidden, _ = model.run_layers(model.embed(ids, positions), context)
        continuations = None if matches is None else Continuations(*matches.unbind(-1))
        return hidden, model.mixture(context.neighbors, continuations)

    def _logits(self, hidden: Tensor, mixture: Mixture | None) -> Tensor:
        logits = self.model.logits(hidden, mixture)[0]
        return logits.to(wide_dtype(logits))


def _packed_ends(requests: list[ScheduledRequest]) -> list[int]:
    """Return where each request's tokens end among those that the step computes."""
    return list(itertools.accumulate(len(x.tokens) - x.num_computed_tokens for x in requests))


def _allocate_cache(model: RetroModel, engine_config: EngineConfig) -> PagedCache:
    shapes = {index: x.cache_shape for index, x in model.cross_attention_layers().items()}
    try:
        return PagedCache(
            model.config,
            model.groups.tensor,
            like=model.embedding.weight,
            blocks=engine_config.num_blocks,
            block_size=engine_config.block_size,
            batch_slots=engine_config.max_batch_size,
            neighbor_shapes=shapes,
        )
    except RuntimeError as error:
        raise RetroError(
            f"a cache of {engine_config.cache_tokens:,} tokens and "
            f"{engine_config.max_batch_size:,} requests does not fit in memory; ask for fewer"
        ) from error


def _sample_token(logits: Tensor, request: ScheduledRequest) -> StepOutput:
    """Choose a request's next token from its `logits` [vocabulary].

    Its random state travels with it, so the result does not depend on the rest of the batch.
    """
    params, generator = request.params, None
    if params.temperature:
        generator = torch.Generator(logits.device)
        if isinstance(request.random_state, int):
            generator.manual_seed(request.random_state)
        else:
            generator.set_state(torch.from_numpy(request.random_state))
    scores = apply_penalties(logits, params, request.tokens, request.prompt_length)
    token = sample(scores, params, generator)
    output = StepOutput(token)
    if generator is not None:
        output.random_state = generator.get_state().numpy()
    if params.logprobs is not None:
        (output.logprob,) = compute_logprobs(logits[None], [token], params.logprobs)
    return output


def _score_prompt(
    logits_at: _LogitsAt, request: ScheduledRequest, end: int, output: StepOutput
) -> None:
    """Add the log-probabilities of any prompt tokens that `request` wants scored to its `output`.

    Its tokens stop at `end` among the packed ones.
    """
    first = end - len(request.tokens) + request.first_scored
    for start in range(0, len(request.targets), _SCORED_AT_ONCE):
        targets = request.targets[start : start + _SCORED_AT_ONCE]
        logits = logits_at(range(first + start, first + start + len(targets)))
        output.is_finite &= all(_are_finite(logits))
        output.prompt_logprobs += compute_logprobs(
            logits, targets, request.params.prompt_logprobs or 0
        )


def _are_finite(logits: Tensor) -> list[bool]:
    return [math.isfinite(x) for x in logits.amax(-1).tolist()]


def _padded(rows: Sequence[Sequence[int]], width: int, fill: int) -> Indexes:
    """Pad or cut `rows` to `width`. A long prompt has its later blocks before it needs them."""
    padded = np.full((len(rows), width), fill, dtype=np.int64)
    for number, row in enumerate(rows):
        padded[number, : len(row)] = row[:width]
    return padded


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    """Switch dropout off for a while, in a model that its owner is also training."""
    if not model.training:
        yield
        return
    model.eval()
    try:
        yield
    finally:
        model.train()
