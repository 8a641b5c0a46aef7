"""Cross-attention: from the neighbours to their chunk, and from the decoder to the neighbours.

The decoder's comes in several kinds, of which `model.cross_attention` chooses one. To add a kind,
subclass `CrossAttention` at the end of this file and give it a name with `register`.

`attention/context.py` explains the letters in shapes.
"""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar, TypeVar

import torch
import torch.nn.functional as F
from einops import rearrange, repeat
from torch import Tensor, nn

from retro.attention.context import AttentionContext, CrossStates, Neighbors, Projections
from retro.config import LayerSpec, RetroConfig
from retro.errors import RetroError, require
from retro.model.weights import cross_state_weight, input_weight, output_weight
from retro.ops.attention import AttentionParams, MatchBias
from retro.ops.backends import backend_for
from retro.ops.backends.base import look_up
from retro.ops.chunks import MAX_MATCH
from retro.ops.deferred import deferred, zeros
from retro.ops.rotary import Rotation
from retro.ops.tensors import wide_dtype
from retro.parallel.collectives import local_shard
from retro.parallel.groups import Group, Groups
from retro.parallel.layers import AttentionWithDropout, ColumnLinear, RowLinear
from retro.parallel.sharding import Sharding


class EncoderCrossAttention(nn.Module):
    """Each neighbour token reads the decoder's states for the chunk that retrieved it."""

    # These and `flops_per_key` mean what they do in `CrossAttention`.
    cross_state_linears = ("key_value",)
    readout_linears = ()

    def __init__(self, config: RetroConfig, spec: LayerSpec, groups: Groups) -> None:
        super().__init__()
        self.head_size = size = spec.head_size
        self.flops_per_key = 4 * spec.num_heads * size
        query, key_value, output = _random_weights(config, spec)
        # Even under sequence parallelism, every rank has all of a chunk's states.
        whole_chunks = dataclasses.replace(groups, sequence=Group())
        self.query = ColumnLinear(query, config.bias, groups, spec.queries_per_key * size)
        self.key_value = ColumnLinear(key_value, config.bias, whole_chunks, 2 * size)
        self.output = RowLinear(output, config.bias, groups, spec.queries_per_key * size)
        params = AttentionParams(spec.attention_scale, dropout=config.attention_dropout)
        self.run_attention = AttentionWithDropout(params, groups.tensor)

    def forward(self, x: Tensor, context: AttentionContext, chunks: CrossStates) -> Tensor:
        """Return what each token of `x` [c * r, l, hidden] reads from its chunk, in that shape."""
        query = _rotated(self.query(x).unflatten(-1, (-1, self.head_size)), context.rotation)
        key, value = _split_key_value(self.key_value(chunks.states), self.head_size)
        attended = self.run_attention(
            backend_for(query).masked_attention,
            rearrange(query, "(c r) l h e -> c (r l) h e", c=len(key)),
            _rotated(key, chunks.rotation),
            value,
            chunks.is_token,
            None,
        )
        return self.output(rearrange(attended, "c (r l) h e -> (c r) l (h e)", l=query.shape[1]))


class CrossAttention(nn.Module, ABC):
    """The decoder's cross-attention: each position reads the latest complete chunk's neighbours.

    A subclass builds its weights, `output` among them, and implements `project` and `attend`. This
    class masks the result, and the pass's `ChunkLayout` does the caching and any communication. So
    the same two methods train, score and decode.

    Decoding steps are recorded and replayed, so what `attend` does may depend on the shapes of its
    tensors, but not on their values.
    """

    projections: ClassVar[tuple[str, ...]]  # a name for each tensor that `project` returns
    cross_state_linears: ClassVar[tuple[str, ...]]  # those that run on neighbour tokens
    readout_linears: ClassVar[tuple[str, ...]] = ()  # those that it scales by `readout_scale`
    key_options: ClassVar[tuple[str, ...]] = ()  # which of `_KEY_OPTIONS` it implements
    uses_matches: ClassVar[bool] = False  # whether it needs `Neighbors.match` and `.overlap`
    reads_table: ClassVar[bool] = False  # whether it accepts `CrossStates` that have `rows`

    output: RowLinear

    def __init__(self, config: RetroConfig, spec: LayerSpec, groups: Groups) -> None:
        super().__init__()
        self.spec, self.groups, self.head_size = spec, groups, spec.head_size
        self.bias_everywhere = config.cross_attention_bias_everywhere

    @property
    def cache_shape(self) -> tuple[int, ...]:
        """What a rank caches for one neighbour token: how many projections, and their shape."""
        kv_heads = Sharding(self.groups.tensor, self.spec.kv_heads).local_size
        return len(self.projections), kv_heads, self.head_size

    @property
    def flops_per_key(self) -> int:
        """The forward FLOPs of one position on one neighbour token, outside the linear layers."""
        return 2 * len(self.projections) * self.spec.num_heads * self.head_size

    @abstractmethod
    def project(self, encoded: CrossStates) -> Projections:
        """Return what `attend` needs of the new neighbours: tensors [c, k, *cache_shape[1:]]."""

    @abstractmethod
    def attend(self, x: Tensor, neighbors: Neighbors, encoded: CrossStates | None) -> Tensor:
        """Return the input of `output` for each window, [w, s, width], given `x` [b, n, hidden].

        Call `window_projections` for the results of `project`. Put `x` through a `ColumnLinear`
        before `to_windows`, as that gathers the positions under sequence parallelism.
        """

    def attention_weights(self, x: Tensor, neighbors: Neighbors, encoded: CrossStates) -> Tensor:
        """Return the weights [w, s, heads, k] that `attend` gives the neighbour tokens."""
        raise RetroError(
            f"{type(self).__name__} has no attention_weights method; add one, or leave out "
            "`output_attentions=True`"
        )

    def forward(self, x: Tensor, context: AttentionContext, encoded: CrossStates | None) -> Tensor:
        """Return what each position of `x` [b, n, hidden] reads, or zeros if it reads nothing.

        `encoded` is None if there are no neighbours, or if the cache holds them all.
        """
        neighbors = context.neighbors
        if neighbors is None:
            return self._unread(x).expand_as(x)
        layout = neighbors.layout
        output = self.output(layout.from_windows(self.attend(x, neighbors, encoded)))
        reads = local_shard(
            layout.from_windows(neighbors.reads[..., None]), self.groups.sequence, 1
        )
        return torch.where(reads, output, self._unread(output))

    def window_projections(self, neighbors: Neighbors, encoded: CrossStates | None) -> Projections:
        """Return every window's projections [w, k, ...], from `project` or from the cache."""

        def project() -> Projections:
            assert encoded is not None, "new neighbours have been encoded"
            return self.project(encoded)

        return neighbors.layout.update_projections(self.spec.index, project)

    def _unread(self, like: Tensor) -> Tensor:
        """Return the output at a position that reads nothing."""
        if self.bias_everywhere and self.output.bias is not None:
            return self.output.bias.to(like.dtype)
        return like.new_zeros(())


_KINDS: dict[str, type[CrossAttention]] = {}
_KEY_OPTIONS = ("match_bias", "shifted_keys")

_Kind = TypeVar("_Kind", bound=type[CrossAttention])


def register(name: str) -> Callable[[_Kind], _Kind]:
    """Return a class decorator that lets `model.cross_attention` choose the class by `name`."""

    def add(kind: _Kind) -> _Kind:
        require(
            name not in (*_KINDS, "encoder"),
            f"a cross-attention is already called {name!r}; register it under another name",
        )
        _KINDS[name] = kind
        return kind

    return add


def cross_attention_class(config: RetroConfig) -> type[CrossAttention]:
    """Return the class that `config` chooses for the decoder."""
    name = config.cross_attention_kind
    if name not in _KINDS:
        raise RetroError(
            f"model.cross_attention is {name!r}; it must be one of {', '.join(_KINDS)}"
        )
    return _KINDS[name]


def check_cross_attention(config: RetroConfig) -> None:
    """Refuse an unknown kind of cross-attention, or an option that it would ignore."""
    kind = cross_attention_class(config)
    for option in _KEY_OPTIONS:
        require(
            option in kind.key_options or not getattr(config, option),
            f"model.cross_attention={config.cross_attention_kind} has no {option}; set "
            f"model.{option}=false",
        )


@register("chunked")
class ChunkedCrossAttention(CrossAttention):
    """The paper's attention over keys and values, with optional aids to copying."""

    projections = ("key", "value")
    cross_state_linears = ("key_value",)
    key_options = _KEY_OPTIONS
    reads_table = True

    def __init__(self, config: RetroConfig, spec: LayerSpec, groups: Groups) -> None:
        super().__init__(config, spec, groups)
        size = spec.head_size
        query, key_value, output = _decoder_weights(config, spec)
        self.query = ColumnLinear(query, config.bias, groups, spec.queries_per_key * size)
        self.key_value = ColumnLinear(key_value, config.bias, groups, 2 * size)
        self.output = RowLinear(output, config.bias, groups, spec.queries_per_key * size)
        params = AttentionParams(spec.attention_scale, dropout=config.attention_dropout)
        self.run_attention = AttentionWithDropout(params, groups.tensor)

        self.shardings: dict[str, Sharding] = {}
        self.match_bias = self.key_gate = None
        if config.match_bias:
            heads = Sharding(groups.tensor, spec.num_heads, spec.queries_per_key)
            by_length = 3 * torch.arange(MAX_MATCH + 1).sqrt()
            self.match_bias = nn.Parameter(heads.shard(by_length.repeat(heads.size, 1)))
            self.shardings["match_bias"] = heads
        if config.shifted_keys:
            heads = Sharding(groups.tensor, spec.kv_heads)
            self.key_gate = nn.Parameter(heads.shard(torch.full((heads.size, 1), 2.0)))
            self.shardings["key_gate"] = heads

    def project(self, encoded: CrossStates) -> Projections:
        key, value = _split_key_value(self.key_value(encoded.states), self.head_size)
        if encoded.rows is not None:
            key = self._look_up_keys(key, encoded.rows, encoded.is_token)
            value = look_up(value, encoded.rows).to(value.dtype)
        elif self.key_gate is not None:
            # A key that describes the token before lets a query find "what follows my token".
            masked = key * encoded.is_token[..., None, None]
            previous = F.pad(masked[:, :, :-1], (0, 0, 0, 0, 1, 0))
            key = torch.lerp(key, previous, self.key_gate.sigmoid().to(key.dtype))
        return _rotated(key, encoded.rotation).flatten(1, 2), value.flatten(1, 2)

    def attend(self, x: Tensor, neighbors: Neighbors, encoded: CrossStates | None) -> Tensor:
        query = self._queries(x, neighbors)
        key, value = self.window_projections(neighbors, encoded)
        attention, bias = backend_for(query).masked_attention, self._match_bias(neighbors)
        return self.run_attention(attention, query, key, value, neighbors.is_token, bias).flatten(2)

    def attention_weights(self, x: Tensor, neighbors: Neighbors, encoded: CrossStates) -> Tensor:
        query = self._queries(x, neighbors)
        key, _ = self.window_projections(neighbors, encoded)
        key, wide = key.repeat_interleave(self.spec.queries_per_key, dim=2), wide_dtype(query)
        with torch.autocast(x.device.type, enabled=False):
            scores = torch.einsum("wshe,wkhe->wshk", query.to(wide), key.to(wide))
        scores = scores * self.spec.attention_scale
        bias = self._match_bias(neighbors)
        if bias is not None:
            scores = scores + bias.expanded().transpose(1, 2)
        # Not -inf, which would give NaN in a window of nothing but padding.
        return scores.where(neighbors.is_token[:, None, None], torch.finfo(wide).min).softmax(-1)

    def _queries(self, x: Tensor, neighbors: Neighbors) -> Tensor:
        query = neighbors.layout.to_windows(self.query(x)).unflatten(-1, (-1, self.head_size))
        return _rotated(query, neighbors.query_rotation)

    def _match_bias(self, neighbors: Neighbors) -> MatchBias | None:
        if self.match_bias is None or neighbors.match is None:
            return None
        return MatchBias(self.match_bias, neighbors.match)

    def _look_up_keys(self, table: Tensor, rows: Tensor, is_token: Tensor) -> Tensor:
        """Return the keys of the tokens `rows` [c, r, l], shifted as `project` shifts them."""
        if self.key_gate is None:
            return look_up(table, rows).to(table.dtype)
        # An added row of zeros stands for padding, and for what precedes a neighbour.
        gate, zero_row = self.key_gate.sigmoid(), len(table)
        previous_rows = F.pad(rows.where(is_token, zero_row), (1, -1), value=zero_row)
        key = look_up(table * (1 - gate), rows)
        key = key + look_up(F.pad(table * gate, (0, 0, 0, 0, 0, 1)), previous_rows)
        return key.to(table.dtype)


@register("match")
class MatchAttention(CrossAttention):
    """Attention without keys: a position reads the tokens that follow a copy of its own token.

    It learns how far to trust such a match from the position's state, the match's length, and how
    much of the retrieving chunk the neighbour shares.
    """

    projections = ("value",)
    cross_state_linears = ("value",)
    readout_linears = ("query",)
    uses_matches = True
    reads_table = True

    def __init__(self, config: RetroConfig, spec: LayerSpec, groups: Groups) -> None:
        super().__init__(config, spec, groups)
        size, queries_per_key = spec.head_size, spec.queries_per_key
        _, key_value, output = _decoder_weights(config, spec)
        value = deferred(lambda x: _by_head(x, spec)[1].flatten(0, 1), key_value)
        # A head's query is its score for each match length.
        query = zeros(spec.num_heads * MAX_MATCH, spec.hidden_size)
        self.query = ColumnLinear(query, False, groups, queries_per_key * MAX_MATCH)
        self.readout_scale = config.readout_scale
        self.value = ColumnLinear(value, config.bias, groups, size)
        self.output = RowLinear(output, config.bias, groups, queries_per_key * size)
        params = AttentionParams(scale=1.0, dropout=config.attention_dropout)
        self.run_attention = AttentionWithDropout(params, groups.tensor)

        # At first, one matching token in an unrelated neighbour scores less than reading nothing.
        heads = Sharding(groups.tensor, spec.num_heads, queries_per_key)
        by_length = 3 * torch.arange(1, MAX_MATCH + 1).sqrt()
        by_overlap = torch.arange(config.chunk_size).sqrt() / 2 - 4
        self.length_bias = nn.Parameter(heads.shard(by_length.repeat(heads.size, 1)))
        self.overlap_bias = nn.Parameter(heads.shard(by_overlap.repeat(heads.size, 1)))
        self.shardings = {"length_bias": heads, "overlap_bias": heads}

    def project(self, encoded: CrossStates) -> Projections:
        value = self._values(encoded.states)
        if encoded.rows is not None:
            value = look_up(value, encoded.rows).to(value.dtype)
        return (value.flatten(1, 2),)

    def attend(self, x: Tensor, neighbors: Neighbors, encoded: CrossStates | None) -> Tensor:
        scoring, backend = self._scoring(x, neighbors), backend_for(x)
        if encoded is not None and encoded.rows is not None and not neighbors.layout.is_cached:
            # Given the table itself, a back end can visit only the tokens that match.
            table = self._values(encoded.states)
            attended = self.run_attention(
                backend.table_match_attention, *scoring, neighbors.tokens, table
            )
        else:
            (value,) = self.window_projections(neighbors, encoded)
            attended = self.run_attention(backend.match_attention, *scoring, value)
        return attended.flatten(2)

    def attention_weights(self, x: Tensor, neighbors: Neighbors, encoded: CrossStates) -> Tensor:
        by_length, by_neighbor, match = self._scoring(x, neighbors)
        lengths = repeat(match.long(), "w s k -> w s h k", h=by_length.shape[2])
        scores = F.pad(by_length, (1, 0), value=-torch.inf).gather(-1, lengths)
        scores = scores + rearrange(by_neighbor[:, neighbors.ranks], "w k h -> w 1 h k")
        return F.pad(scores, (0, 1)).softmax(-1)[..., :-1]  # the added entry is to read nothing

    def _scoring(self, x: Tensor, neighbors: Neighbors) -> tuple[Tensor, Tensor, Tensor]:
        """Return the three tensors from which each neighbour token's score is looked up.

        They are the scores of each match length [w, s, heads, MAX_MATCH], the scores of each
        neighbour [w, r, heads], and the tokens' match lengths [w, s, k].
        """
        assert neighbors.match is not None, "the class `uses_matches`"
        assert neighbors.overlap is not None, "the class `uses_matches`"
        query, wide = neighbors.layout.to_windows(self.query(x)), wide_dtype(x)
        query = query.unflatten(-1, (-1, MAX_MATCH)).to(wide)
        by_length = torch.add(self.length_bias, query, alpha=self.readout_scale)
        by_neighbor = F.embedding(neighbors.overlap, self.overlap_bias.T.to(wide))
        return by_length, by_neighbor, neighbors.match

    def _values(self, states: Tensor) -> Tensor:
        return self.value(states).unflatten(-1, (-1, self.head_size))


def _rotated(x: Tensor, rotation: Rotation) -> Tensor:
    return backend_for(x).rotate(x, rotation)


def _split_key_value(x: Tensor, head_size: int) -> tuple[Tensor, Tensor]:
    """Split the output of a `key_value` layer into two tensors [..., kv heads, size]."""
    key, value = x.unflatten(-1, (-1, 2, head_size)).unbind(-2)
    return key, value


def _random_weights(config: RetroConfig, spec: LayerSpec) -> tuple[Tensor, Tensor, Tensor]:
    """Draw the query, key-value and output weights. A head's key rows precede its value rows."""
    width = spec.num_heads * spec.head_size
    return (
        input_weight(config, spec, width),
        cross_state_weight(config, spec, 2 * spec.kv_heads * spec.head_size),
        output_weight(config, spec, width),
    )


def _by_head(key_value: Tensor, spec: LayerSpec) -> Tensor:
    """Return the keys' and the values' rows of a `key_value` weight, as [2, kv heads, size, in]."""
    return rearrange(key_value, "(kv part e) d -> part kv e d", part=2, e=spec.head_size)


def _decoder_weights(config: RetroConfig, spec: LayerSpec) -> tuple[Tensor, Tensor, Tensor]:
    """Draw those weights for the decoder.

    Under `copy_init`, each head starts by seeking its own token and copying the value found there.
    """
    query, key_value, output = _random_weights(config, spec)
    if not config.copy_init:
        return query, key_value, output

    def for_each_query(weight: Tensor, part: int) -> Tensor:
        """Return the key or the value rows of each query head, over the decoder's channels."""
        rows = _by_head(weight, spec)[part]
        rows = F.pad(rows, (0, spec.hidden_size - config.encoder_width))  # as `encoder_projection`
        return repeat(rows, "kv e d -> (kv g e) d", g=spec.queries_per_key)

    query = deferred(lambda x: for_each_query(x, 0), key_value)
    # Transposed, the values' rows have another fan-in than the one that they were drawn for.
    gain = 0.1 * (spec.growth.cross_states / spec.growth.attention) ** 0.5
    output = deferred(lambda x: gain * for_each_query(x, 1).T, key_value)
    return query, key_value, output
