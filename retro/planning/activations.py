"""The memory that a rank's forward passes keep for their backward ones, in bytes."""

import math
from dataclasses import dataclass

from retro.config import RetroConfig
from retro.model.placement import boundary_shapes
from retro.model.retro import RetroModel
from retro.parallel.layers import ColumnLinear, RowLinear
from retro.parallel.sharding import Sharding
from retro.planning.flops import first_learning_layer

_FP32, _INDEX = 4, 8


@dataclass(frozen=True)
class Arithmetic:
    stored: int  # bytes in a weight, and in a unit of the residual stream
    computed: int  # bytes in the result of a matrix product
    on_cpu: bool


@dataclass(frozen=True)
class Activations:
    """Of one rank's `model`, for a step of `count` micro-batches of `rows` sequences."""

    model: RetroModel
    arithmetic: Arithmetic
    rows: int
    count: int

    def peak(self) -> float:
        model, config = self.model, self.model.config
        placement, stream = model.placement, _Stack(config, self)
        first = first_learning_layer(model)
        blocks = [self._block(layer) for layer in placement.layers if layer >= first]
        kept, passing = sum(blocks), stream.feed_forward_gradients()
        if config.activation_checkpointing:
            kept = len(blocks) * stream.width * self.arithmetic.stored
            passing += max(blocks, default=0)
        passing = max(passing, stream.ring_scores(model.groups.context.size))
        if placement.is_last:
            head, head_gradients = self._head()
            kept, passing = kept + head, max(passing, head_gradients)
        alternates = self.count >= placement.stages
        in_flight = placement.stages - placement.stage if alternates else self.count
        tokens = self.rows * config.sequence_length // model.groups.context.size
        return (
            tokens * (in_flight * kept + passing) + self._weight_copies(in_flight) + self._buffers()
        )

    def _block(self, layer: int) -> float:
        """For each token. The first cross-attention layer's includes the encoder."""
        config = self.model.config
        decoder, neighbor_tokens = _Stack(config, self), 2 * config.num_neighbors
        ring = self.model.groups.context.size > 1
        total = decoder.self_attention(0 if ring else config.sequence_length, is_masked=False)
        total += decoder.feed_forward()
        if layer in config.cross_attention_layers:
            read = neighbor_tokens * config.chunk_size
            total += decoder.cross_attention(read, neighbor_tokens, config.encoder_width)
        if layer == min(config.cross_attention_layers, default=None):
            total += neighbor_tokens * self._encoder()
        return total

    def _encoder(self) -> float:
        """For each token of a neighbour."""
        config, sizes = self.model.config, self.arithmetic
        split = self.model.groups.sequence.size
        total = 2 * config.encoder_width * sizes.stored / split  # the last norm's input and output
        if config.encoder_width != config.hidden_size:
            total += config.hidden_size * sizes.computed / split
        if config.match_bias or config.copy_head:
            total += config.chunk_size * _INDEX
        if config.encoder_num_layers:
            own, size = _Stack(config.for_encoder(), self), config.chunk_size
            layer = own.self_attention(2 * size, is_masked=True) + own.feed_forward()
            cross = own.cross_attention(size, 1 / (2 * config.num_neighbors), config.hidden_size)
            total += own.config.num_layers * layer + len(own.config.cross_attention_layers) * cross
        return total

    def _head(self) -> tuple[float, float]:
        """For each token, what the loss keeps, and what its backward pass adds."""
        config, groups = self.model.config, self.model.groups
        logits = self.model.head.vocabulary.local_size * _FP32
        kept = _Stack(config, self).norm + config.hidden_size * self.arithmetic.computed + logits
        if self.model.copy_head:
            kept += 2 * config.num_neighbors * config.chunk_size * (3 * _INDEX + 4 * _FP32)
        return kept, logits * (2 if groups.tensor.size == 1 else 3)

    def _weight_copies(self, in_flight: int) -> int:
        """Mixed precision casts the matrices anew for each micro-batch."""
        if self.arithmetic.computed == self.arithmetic.stored:
            return 0
        model = self.model
        layers = (x for x in model.modules() if isinstance(x, ColumnLinear | RowLinear))
        cast = sum(layer.weight.numel() for layer in layers)
        if model.config.activation_checkpointing:
            cast, in_flight = cast // len(model.layers), 1
        rows = model.head.vocabulary.local_size if model.placement.is_last else 0
        return (in_flight * cast + rows * model.config.hidden_size) * self.arithmetic.computed

    def _buffers(self) -> int:
        """A pipeline stage has room to receive every micro-batch, in each direction."""
        model, place = self.model, self.model.placement
        hidden, encoded = map(math.prod, boundary_shapes(model.config, model.groups, self.rows))
        units = hidden * ((place.stage > 0) + (not place.is_last))
        units += encoded * (place.receives_encoded + place.sends_encoded)
        return self.count * units * self.arithmetic.stored


class _Stack:
    """Bytes for each token, in the sublayers of the decoder or of the encoder."""

    def __init__(self, config: RetroConfig, owner: Activations) -> None:
        self.config, self._sizes, groups = config, owner.arithmetic, owner.model.groups
        self._kv_heads = Sharding(groups.tensor, config.kv_heads).local_size
        self._heads = self._kv_heads * config.num_heads // config.kv_heads
        self._channels = Sharding(groups.tensor, config.ffn_width).local_size
        self._split = groups.sequence.size
        self.width = config.hidden_size / self._split
        is_unfused = config.norm == "rmsnorm" and self._sizes.on_cpu
        self.norm = self.width * self._sizes.stored * (2 if is_unfused else 1)

    def _around_sublayer(self) -> float:
        """Its norm's input, its own input, and its dropout mask."""
        sizes = self._sizes
        mask = (sizes.computed if sizes.on_cpu else 1) if self.config.dropout else 0
        return self.norm + self.width * (sizes.computed + mask)

    def _attention(self, vectors: float, keys: int, has_scores: bool) -> float:
        config, sizes = self.config, self._sizes
        total = self._around_sublayer() + vectors * config.head_width * sizes.computed
        if sizes.on_cpu and config.attention_dropout:
            total += 3 * self._heads * keys * _FP32
        elif sizes.on_cpu and has_scores:
            total += self._heads * keys * sizes.computed
        return total + (self.norm if config.norm_placement == "normformer" else 0)

    def self_attention(self, keys: int, is_masked: bool) -> float:
        # The projection's result, the turned queries and keys, and the output.
        vectors = (3 + is_masked) * self._heads + 3 * self._kv_heads
        return self._attention(vectors, keys, is_masked and self._sizes.computed < _FP32)

    def cross_attention(self, keys: int, source_tokens: float, source_width: int) -> float:
        vectors = 3 * self._heads + source_tokens * (3 + self.config.shifted_keys) * self._kv_heads
        has_scores = self.config.match_bias or self._sizes.computed < _FP32
        is_cast = self._sizes.computed != self._sizes.stored
        source = is_cast * source_tokens * source_width * self._sizes.computed / self._split
        return self._attention(vectors, keys, has_scores) + source

    def feed_forward(self) -> float:
        inner = self._channels * (4 if self.config.is_gated else 2) * self._sizes.computed
        if self.config.norm_placement == "normformer":
            inner += 3 * self._channels * _FP32
        return self._around_sublayer() + inner

    def feed_forward_gradients(self) -> float:
        """What the backward pass through a block holds at once."""
        return 2 * self._channels * self._sizes.computed + 2 * self.width * self._sizes.stored

    def ring_scores(self, ranks: int) -> float:
        """Under attention dropout, a ring's backward pass holds several copies of a block."""
        if ranks == 1 or not self.config.attention_dropout:
            return 0
        piece = self.config.sequence_length / (2 * ranks)
        return 5 * self._heads * piece * _FP32 / 2  # a piece has half of the rank's tokens
