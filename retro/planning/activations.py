"""The memory that a rank's forward passes keep for their backward ones, in bytes."""

import math
from dataclasses import dataclass

from retro.config import LayerSpec
from retro.model.flops import first_learning_layer
from retro.model.placement import boundary_shapes, may_use_table
from retro.model.retro import RetroModel
from retro.ops.backends.base import Backend
from retro.ops.backends.fused import FusedBackend
from retro.ops.chunks import MAX_MATCH
from retro.parallel.layers import ColumnLinear, RowLinear
from retro.parallel.sharding import Sharding

_FP32, _INDEX = 4, 8


@dataclass(frozen=True)
class Arithmetic:
    stored: int  # bytes in a weight, and in a unit of the residual stream
    computed: int  # bytes in the result of a matrix product
    on_cpu: bool
    backend: Backend
    remakes: bool = False  # a product keeps no cast copy, nor a norm's or an activation's result

    @property
    def fuses_attention(self) -> bool:
        return isinstance(self.backend, FusedBackend) and self.computed <= _FP32

    @property
    def fuses_norms(self) -> bool:
        """Activations go with them."""
        return self.fuses_attention and self.on_cpu


@dataclass(frozen=True)
class Activations:
    """Of one rank's `model`, for a step of `count` micro-batches of `rows` sequences."""

    model: RetroModel
    arithmetic: Arithmetic
    rows: int
    count: int

    def peak(self) -> float:
        model, config = self.model, self.model.config
        placement, stream = model.placement, _Layer(config.layer(0), self)
        first = first_learning_layer(model)
        blocks = [self._block(config.layer(index)) for index in placement.layers if index >= first]
        kept = self._neighbors() if model.encoder or placement.receives_encoded else 0
        inputs = len(blocks) * stream.width
        if model.encoder:
            specs = [config.encoder_layer(index) for index in range(config.encoder_num_layers)]
            blocks += [self._neighbor_rows * self._encoder_block(spec) for spec in specs]
            inputs += sum(self._neighbor_rows * _Layer(spec, self).width for spec in specs)
            inputs += 2 * stream.width  # the encoder cuts one block in two
        passing = stream.feed_forward_gradients()
        if config.activation_checkpointing:
            kept += inputs * self.arithmetic.stored
            passing += max(blocks, default=0)
        else:
            kept += sum(blocks)
        passing = max(passing, stream.ring_scores(model.groups.context.size))
        tokens = self._tokens
        if placement.is_last:
            kept += stream.final_norm + config.hidden_size * self.arithmetic.computed
            passing = max(passing, self._loss_chunk() / tokens)
        alternates = self.count >= placement.stages
        in_flight = placement.stages - placement.stage if alternates else self.count
        return (
            tokens * (in_flight * kept + passing) + self._weight_copies(in_flight) + self._buffers()
        )

    def _block(self, spec: LayerSpec) -> float:
        """Return what a block of the decoder keeps for each token."""
        config = self.model.config
        layer, neighbor_tokens = _Layer(spec, self), 2 * config.num_neighbors
        ring = self.model.groups.context.size > 1
        total = layer.self_attention(0 if ring else config.sequence_length, is_masked=False)
        if spec.cross_attention == "match":
            total += layer.match_attention(self._neighbor_rows, self._visits_matches_only)
        elif spec.cross_attention:
            total += layer.cross_attention(neighbor_tokens * config.chunk_size, neighbor_tokens)
        return total + layer.feed_forward()

    def _encoder_block(self, spec: LayerSpec) -> float:
        """Return what a block of the encoder keeps for each token of a neighbour."""
        config, layer = self.model.config, _Layer(spec, self)
        total = layer.self_attention(2 * config.chunk_size, is_masked=True) + layer.feed_forward()
        if spec.cross_attention:
            total += layer.cross_attention(config.chunk_size, 1 / (2 * config.num_neighbors))
        return total

    def _neighbors(self) -> float:
        """Return what is kept of them outside the blocks, for each token of the text."""
        config, sizes = self.model.config, self.arithmetic
        row = config.encoder_width * (sizes.stored + sizes.computed)  # around the last norm
        if config.encoder_width != config.hidden_size:
            row += config.hidden_size * sizes.computed
        total = self._neighbor_rows * row / self.model.groups.sequence.size
        # A byte for each match length, and the copy head's candidates.
        has_matches = config.match_bias or config.match_attention or config.copy_head
        pair = has_matches + (2 + _INDEX if self.model.copy_head else 0)
        return total + 2 * config.num_neighbors * config.chunk_size * pair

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

    def _loss_chunk(self) -> int:
        """Return what the loss holds at once: some logits, their gradient, and the table's."""
        config, sizes = self.model.config, self.arithmetic
        vocabulary = self.model.head.vocabulary.local_size
        rows = min(self._tokens, sizes.backend.loss_rows(vocabulary))
        row = 2 * vocabulary * (_FP32 if sizes.on_cpu else sizes.computed)
        if self.model.copy_head:
            row += 2 * config.num_neighbors * config.chunk_size * (3 * _INDEX + 6 * _FP32)
        return rows * row + vocabulary * config.hidden_size * (sizes.stored + sizes.computed)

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


class _Layer:
    """Bytes for each token, in the sublayers of one block."""

    def __init__(self, spec: LayerSpec, owner: Activations) -> None:
        config, sizes, groups = owner.model.config, owner.arithmetic, owner.model.groups
        self.config, self._spec, self._sizes = config, spec, sizes
        self._kv_heads = Sharding(groups.tensor, spec.kv_heads).local_size
        self._heads = self._kv_heads * spec.queries_per_key
        self._channels = Sharding(groups.tensor, spec.ffn_size).local_size
        self._split = groups.sequence.size
        self.width = spec.hidden_size / self._split
        is_unfused = config.norm == "rmsnorm" and sizes.on_cpu and not sizes.fuses_norms
        self.final_norm = self.width * sizes.stored * (2 if is_unfused else 1)
        is_narrow = sizes.fuses_norms and config.norm_placement != "post"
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
        vectors += self._heads * (3 if is_masked and not sizes.fuses_attention else 2)
        total = self._around_sublayer() + vectors * self._spec.head_size * sizes.computed
        if sizes.on_cpu and config.attention_dropout:
            total += 3 * self._heads * keys * _FP32
        elif sizes.fuses_attention:
            total += (is_biased and sizes.on_cpu) * self._heads * keys * sizes.stored
        elif sizes.on_cpu and (is_biased or (is_masked and sizes.computed < _FP32)):
            total += self._heads * keys * sizes.computed
        return total + (self.norm if config.norm_placement == "normformer" else 0)

    def self_attention(self, keys: int, is_masked: bool) -> float:
        return self._attention(2 * self._kv_heads, keys, is_masked, is_biased=False)

    def cross_attention(self, keys: int, source_tokens: float) -> float:
        config, is_chunked = self.config, self._spec.cross_attention == "chunked"
        vectors = source_tokens * (3 + (is_chunked and config.shifted_keys)) * self._kv_heads
        return self._attention(vectors, keys, True, is_chunked and config.match_bias)

    def match_attention(self, source_tokens: float, is_sparse: bool) -> float:
        """Matches are few, so the sparse form keeps little but its values."""
        sizes, config = self._sizes, self.config
        neighbor_tokens = 2 * config.num_neighbors
        vectors = self._heads + self._kv_heads * (source_tokens if is_sparse else neighbor_tokens)
        total = self._around_sublayer() + vectors * self._spec.head_size * sizes.computed
        if is_sparse:
            return total
        if not (sizes.on_cpu or config.attention_dropout):  # the two parts of the scores
            return total + self._heads * (MAX_MATCH + 1 + neighbor_tokens) * _FP32
        weights = self._heads * neighbor_tokens * config.chunk_size
        copies = 3 if config.attention_dropout else 1
        return total + weights * (_FP32 + copies * sizes.computed)

    def feed_forward(self) -> float:
        sizes = self._sizes
        copies = (4 - sizes.fuses_norms if self.config.is_gated else 2) - sizes.remakes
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
