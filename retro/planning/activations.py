"""The memory that a rank's forward passes keep for their backward ones, in bytes."""

import math
from dataclasses import dataclass

from retro.config import RetroConfig
from retro.model.placement import boundary_shapes, may_use_table
from retro.model.retro import RetroModel
from retro.ops.cross_entropy import CPU_TILE, GPU_TILE
from retro.parallel.layers import ColumnLinear, RowLinear
from retro.parallel.sharding import Sharding
from retro.planning.flops import first_learning_layer

_FP32, _INDEX = 4, 8


@dataclass(frozen=True)
class Arithmetic:
    stored: int  # bytes in a weight, and in a unit of the residual stream
    computed: int  # bytes in the result of a matrix product
    on_cpu: bool
    has_kernels: bool = False  # the C++ ones
    remakes: bool = False  # a product keeps no cast copy, nor a norm's or an activation's result

    @property
    def is_fused(self) -> bool:
        """Of norms and activations, which fp32 leaves to PyTorch."""
        return self.has_kernels and self.computed < _FP32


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
        tokens = self._tokens
        if placement.is_last:
            kept, passing = kept + self._head(), max(passing, self._head_tile(tokens) / tokens)
        alternates = self.count >= placement.stages
        in_flight = placement.stages - placement.stage if alternates else self.count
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
        if layer in config.cross_attention_layers and config.match_attention:
            total += decoder.match_attention(self._neighbor_rows, self._visits_matches_only)
        elif layer in config.cross_attention_layers:
            read = neighbor_tokens * config.chunk_size
            total += decoder.cross_attention(read, neighbor_tokens, config.encoder_width)
        if layer == min(config.cross_attention_layers, default=None):
            total += self._neighbor_rows * self._encoder()
            if config.match_bias or config.match_attention or config.copy_head:
                total += neighbor_tokens * config.chunk_size * _INDEX
        return total

    @property
    def _neighbor_rows(self) -> float:
        """How many rows are encoded for each token: the neighbours' own, or the vocabulary's."""
        config = self.model.config
        rows = 2 * config.num_neighbors
        has_table = may_use_table(config, self.model.groups)
        return min(rows, config.vocab_size / self._tokens) if has_table else rows

    @property
    def _visits_matches_only(self) -> bool:
        return self.arithmetic.on_cpu and self._neighbor_rows < 2 * self.model.config.num_neighbors

    @property
    def _tokens(self) -> int:
        return self.rows * self.model.config.sequence_length // self.model.groups.context.size

    def _encoder(self) -> float:
        """For each token of a neighbour."""
        config, sizes = self.model.config, self.arithmetic
        split = self.model.groups.sequence.size
        total = 2 * config.encoder_width * sizes.stored / split  # the last norm's input and output
        if config.encoder_width != config.hidden_size:
            total += config.hidden_size * sizes.computed / split
        if config.encoder_num_layers:
            own, size = _Stack(config.for_encoder(), self), config.chunk_size
            layer = own.self_attention(2 * size, is_masked=True) + own.feed_forward()
            cross = own.cross_attention(size, 1 / (2 * config.num_neighbors), config.hidden_size)
            total += own.config.num_layers * layer + len(own.config.cross_attention_layers) * cross
        return total

    def _head(self) -> float:
        """For each token, what the loss keeps."""
        config, sizes = self.model.config, self.arithmetic
        kept = _Stack(config, self).final_norm + config.hidden_size * sizes.computed
        if self.model.copy_head:
            kept += 2 * config.num_neighbors * config.chunk_size * (3 * _INDEX + 4 * _FP32)
        return kept

    def _head_tile(self, tokens: int) -> int:
        """What the loss's backward pass holds: two tiles of logits, and the table's gradient."""
        height, width = CPU_TILE if self.arithmetic.on_cpu else GPU_TILE
        rows = self.model.head.vocabulary.local_size
        tile = min(height, tokens) * min(width, rows)
        return (2 * tile + rows * self.model.config.hidden_size) * _FP32

    def _weight_copies(self, in_flight: int) -> int:
        """Mixed precision casts the matrices anew for each micro-batch."""
        if self.arithmetic.computed == self.arithmetic.stored or self.arithmetic.remakes:
            return 0
        model = self.model
        layers = (x for x in model.modules() if isinstance(x, ColumnLinear | RowLinear))
        cast = sum(layer.weight.numel() for layer in layers)
        if model.config.activation_checkpointing:
            cast, in_flight = cast // len(model.layers), 1
        return in_flight * cast * self.arithmetic.computed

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
        sizes = self._sizes
        is_unfused = config.norm == "rmsnorm" and sizes.on_cpu and not sizes.is_fused
        self.final_norm = self.width * sizes.stored * (2 if is_unfused else 1)
        is_narrow = sizes.is_fused and config.norm_placement != "post"
        self.norm = self.width * sizes.computed if is_narrow else self.final_norm

    def _around_sublayer(self) -> float:
        """Its norm's input, its own input, and its dropout mask."""
        sizes = self._sizes
        mask = (sizes.computed if sizes.on_cpu else 1) if self.config.dropout else 0
        is_remade = sizes.remakes and self._split == 1
        return self.norm + self.width * (sizes.computed * (not is_remade) + mask)

    def _attention(self, vectors: float, keys: int, is_masked: bool, is_biased: bool) -> float:
        """`vectors` are its keys and values. There are also the queries and the output."""
        config, sizes = self.config, self._sizes
        vectors += self._heads * (3 if is_masked and not sizes.has_kernels else 2)
        total = self._around_sublayer() + vectors * config.head_width * sizes.computed
        if sizes.on_cpu and config.attention_dropout:
            total += 3 * self._heads * keys * _FP32
        elif sizes.has_kernels:
            total += is_biased * self._heads * keys * sizes.stored
        elif sizes.on_cpu and (is_biased or (is_masked and sizes.computed < _FP32)):
            total += self._heads * keys * sizes.computed
        return total + (self.norm if config.norm_placement == "normformer" else 0)

    def self_attention(self, keys: int, is_masked: bool) -> float:
        return self._attention(2 * self._kv_heads, keys, is_masked, is_biased=False)

    def cross_attention(self, keys: int, source_tokens: float, source_width: int) -> float:
        sizes, config = self._sizes, self.config
        vectors = source_tokens * (3 + config.shifted_keys) * self._kv_heads
        is_cast = sizes.computed != sizes.stored and not sizes.remakes
        source = is_cast * source_tokens * source_width * sizes.computed / self._split
        return self._attention(vectors, keys, True, config.match_bias) + source

    def match_attention(self, source_tokens: float, is_sparse: bool) -> float:
        """Matches are few, so the sparse form keeps little but its values."""
        sizes, config = self._sizes, self.config
        neighbor_tokens = 2 * config.num_neighbors
        vectors = self._heads + self._kv_heads * (source_tokens if is_sparse else neighbor_tokens)
        total = self._around_sublayer() + vectors * config.head_width * sizes.computed
        weights = 0 if is_sparse else self._heads * neighbor_tokens * config.chunk_size
        copies = 3 if config.attention_dropout else 1
        return total + weights * (_FP32 + copies * sizes.computed)

    def feed_forward(self) -> float:
        sizes = self._sizes
        copies = (4 - sizes.is_fused if self.config.is_gated else 2) - sizes.remakes
        inner = self._channels * copies * sizes.computed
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
