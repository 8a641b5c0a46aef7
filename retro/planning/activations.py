"""The memory that a rank's forward passes save for their backward passes, in bytes.

`peak_activations` adds up a step from what each layer saves. That comes from one of two places,
and neither knows what a kernel does:

- For a CPU, `measured_savings` runs a small copy of the model and records what autograd saves.
- A GPU may be absent, so `estimated_savings` applies one rule to the shapes of the weights.
"""

import dataclasses
import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from retro.config import LayerSpec, RetroConfig
from retro.config.model import CONTINUATIONS
from retro.model.flops import first_trained_layer, linears_with_rows
from retro.model.loading import meta_model
from retro.model.placement import Placement, boundary_shapes, may_use_table
from retro.model.retro import RetroModel
from retro.model.retrofit import freeze_base, has_frozen_base
from retro.model.transformer import TransformerLayer
from retro.model.weights import seeded_init
from retro.ops.backends import backend_on
from retro.parallel.groups import Group, Groups
from retro.parallel.layers import ColumnLinear

_FP32 = torch.float32.itemsize
_GRADIENT_SHARE = 0.5  # what a layer's backward pass holds at once, against what the layer saved
# The bytes for each token that a copy head could copy: throughout a pass, and within the loss.
_CANDIDATE_SAVED, _CANDIDATE_IN_LOSS = 11, 48
_CONTINUATION_SAVED, _CONTINUATION_IN_LOSS = 24, 600  # the same, for a suffix head
_PROBE_CHUNKS = (2, 3, 4)  # the lengths at which the small copy runs
_PROBE_MOST_HEADS = 4
_PROBE_MOST_ELEMENTS = 2**27


@dataclass(frozen=True)
class Step:
    """What one rank computes between two updates of the weights, and in what precision."""

    config: RetroConfig
    groups: Groups
    micro_batch_size: int
    micro_batches: int
    device_type: str
    weight_dtype: torch.dtype  # also of the residual stream
    matmul_dtype: torch.dtype
    interleave: int = 1

    @property
    def idle_fraction(self) -> float:
        """The share of the step for which a pipeline's ranks wait, if its stages cost the same."""
        waits = self.groups.pipeline.size - 1
        return waits / (self.interleave * self.micro_batches + waits)

    @property
    def copies_weights(self) -> bool:
        """Whether autocast copies a layer's weights. FSDP gathers them in the dtype it needs."""
        return self.matmul_dtype != self.weight_dtype and self.groups.weights.size == 1

    @property
    def length(self) -> int:
        """The number of a sequence's tokens that this rank holds."""
        return self.config.sequence_length // self.groups.context.size

    @property
    def tokens(self) -> int:
        """The number of a micro-batch's tokens that this rank holds."""
        return self.micro_batch_size * self.length

    def stream_bytes(self, width: int) -> float:
        """Return the size of a micro-batch's residual stream, if that has `width` channels."""
        return self.tokens * width * self.weight_dtype.itemsize / self.groups.sequence.size


class Savings(NamedTuple):
    """The bytes that one micro-batch saves on one rank, without activation checkpointing."""

    decoder: dict[int, float]  # by layer, for the layers that the backward pass reaches
    encoder: list[float]  # by layer
    neighbors: float  # outside the layers


def peak_activations(model: RetroModel, step: Step, savings: Savings) -> float:
    """Return the most that a whole model, or a pipeline rank's stages, hold at once in a step."""
    stages, ranks = model.placements, step.groups.pipeline.size
    saved, transient = zip(*(_stage_bytes(model, x, step, savings) for x in stages), strict=True)
    later_ranks = ranks - 1 - model.groups.pipeline.rank
    # The forward passes that PyTorch's schedule runs before the first backward pass.
    in_flight = len(stages) * step.micro_batches
    if len(stages) > 1:
        in_flight = min(in_flight, (len(stages) - 1) * ranks + 2 * later_ranks + 1)
    elif step.micro_batches >= ranks:
        in_flight = later_ranks + 1
    # Forward passes go up the rank's stages and backward passes down, a round of each at a time.
    turns = [number // ranks % len(stages) for number in range(len(stages) * step.micro_batches)]
    held = most = sum(saved[turn] for turn in turns[:in_flight])
    for forward, backward in zip(turns[in_flight:], turns, strict=False):
        held += saved[forward] - saved[-1 - backward]
        most = max(most, held)
    return most + max(transient) + sum(_pipeline_buffers(x, step) for x in stages)


def _stage_bytes(
    model: RetroModel, placement: Placement, step: Step, savings: Savings
) -> tuple[float, float]:
    """Return what a stage saves for each micro-batch, and the most that it needs beyond that."""
    config = step.config
    stream = step.stream_bytes(config.hidden_size)
    layers = [size for index, size in savings.decoder.items() if index in placement.layers]
    layer_inputs = len(layers) * stream
    typical_layer = min(layers, default=0)
    saved = 0.0
    if placement.has_encoder:
        saved += savings.neighbors
        layers += savings.encoder
        encoder_stream = 2 * config.num_neighbors * step.stream_bytes(config.encoder_width)
        layer_inputs += len(savings.encoder) * encoder_stream
        layer_inputs += 2 * stream  # the layer that calls the encoder is checkpointed in halves

    if config.activation_checkpointing:
        saved += layer_inputs
        transient = (1 + _GRADIENT_SHARE) * max(layers, default=0)  # one is run again
    else:
        saved += sum(layers)
        transient = _GRADIENT_SHARE * typical_layer
    transient = max(transient, _ring_scores(step))
    if placement.is_last:
        saved += stream + step.tokens * config.hidden_size * step.matmul_dtype.itemsize
        saved += step.tokens * _copy_candidates(model) * _CANDIDATE_SAVED
        saved += step.tokens * _continuations(model) * _CONTINUATION_SAVED
        transient = max(transient, _loss_chunk(model, step))
    return saved, transient


def _loss_chunk(stage: RetroModel, step: Step) -> int:
    """Return what the loss holds at once: a chunk of logits, their gradient, and the table's."""
    vocab_size, matmul_size = stage.head.vocabulary.local_size, step.matmul_dtype.itemsize
    rows = min(step.tokens, backend_on(step.device_type).loss_rows(vocab_size))
    logit_size = _FP32 if step.device_type == "cpu" else matmul_size
    row = 2 * vocab_size * logit_size + _copy_candidates(stage) * _CANDIDATE_IN_LOSS
    row += _continuations(stage) * _CONTINUATION_IN_LOSS
    table = vocab_size * stage.config.hidden_size * (step.weight_dtype.itemsize + matmul_size)
    return rows * row + table


def _copy_candidates(stage: RetroModel) -> int:
    """Return the number of neighbour tokens that a position could copy."""
    if not stage.copy_head:
        return 0
    return 2 * stage.config.num_neighbors * stage.config.chunk_size


def _continuations(stage: RetroModel) -> int:
    """Return the number of tokens that a suffix head scores at each position."""
    return CONTINUATIONS if stage.suffix_head else 0


def _ring_scores(step: Step) -> float:
    """Return what ring attention holds at once under dropout: about five blocks of scores."""
    if step.groups.context.size == 1 or not step.config.attention_dropout:
        return 0
    heads = step.config.num_heads / step.groups.tensor.size
    return 5 * step.micro_batch_size * heads * (step.length / 2) ** 2 * _FP32


def _pipeline_buffers(placement: Placement, step: Step) -> int:
    """Return the room in which a stage receives every micro-batch's inputs and gradients."""
    shapes = boundary_shapes(step.config, step.groups, step.micro_batch_size)
    hidden, encoded = map(math.prod, shapes)
    elements = 0
    if placement.stage > 0:
        elements += hidden
    if not placement.is_last:
        elements += hidden
    if placement.receives_encoded:
        elements += encoded
    if placement.sends_encoded:
        elements += encoded
    return step.micro_batches * elements * step.weight_dtype.itemsize


# Estimating, for a GPU


def estimated_savings(model: RetroModel, step: Step) -> Savings:
    """Estimate the savings of `model`, which has all the layers and one rank's shards.

    The rule is that every norm, matmul, attention and activation function saves its inputs and
    nothing more. So attention is taken to be fused, with no scores in memory.
    """
    config, first_trained = model.config, first_trained_layer(model)
    neighbor_tokens = 2 * config.num_neighbors * step.tokens
    decoder = {
        layer.spec.index: _estimated_layer(layer, step, step.tokens, neighbor_tokens)
        for layer in model.layers
        if layer.spec.index >= first_trained
    }
    if not model.encoder:
        return Savings(decoder, [], 0)
    encoder = [
        _estimated_layer(layer, step, neighbor_tokens, step.tokens)
        for layer in model.encoder.layers or ()
    ]
    if may_use_table(config, step.groups):
        neighbor_tokens = min(neighbor_tokens, config.vocab_size)
    return Savings(decoder, encoder, neighbor_tokens * _around_norm(config.encoder_width, step))


def _estimated_layer(layer: TransformerLayer, step: Step, tokens: int, cross_tokens: int) -> float:
    config, matmul_size = step.config, step.matmul_dtype.itemsize
    saved = 0.0
    # Cross-attention's keys and values count twice, for the copies that rotate or shift them.
    for linear, rows in linears_with_rows(layer, tokens, 2 * cross_tokens):
        outputs, inputs = linear.weight.shape
        if isinstance(linear, ColumnLinear):
            saved += rows * outputs * matmul_size
        else:  # each sublayer ends with one such linear, and has one norm and one dropout mask
            saved += rows * (inputs * matmul_size + _around_norm(outputs, step))
            if config.dropout:
                saved += rows * outputs / step.groups.sequence.size
        if linear.lora_a is not None:
            saved += rows * len(linear.lora_a) * matmul_size
        if step.copies_weights:
            saved += outputs * inputs * matmul_size
    if config.is_gated:  # the activated gate
        saved += tokens * layer.spec.ffn_size * matmul_size / step.groups.tensor.size
    if config.norm_placement == "sandwich":  # the inputs of two more norms
        saved += 2 * tokens * layer.spec.hidden_size * matmul_size / step.groups.sequence.size
    if config.query_key_norm != "none":
        heads = (layer.spec.num_heads + layer.spec.kv_heads) / step.groups.tensor.size
        saved += tokens * heads * layer.spec.head_size * step.weight_dtype.itemsize
    if config.norm_placement == "normformer":  # its norm of these channels is three fp32 steps
        saved += tokens * layer.spec.ffn_size * 3 * _FP32 / step.groups.tensor.size
    return saved


def _around_norm(width: int, step: Step) -> float:
    """Return the bytes of one token before and after a norm."""
    size = step.weight_dtype.itemsize + step.matmul_dtype.itemsize
    return width * size / step.groups.sequence.size


# Measuring, for a CPU


def measured_savings(model: RetroModel, step: Step) -> Savings:
    """Measure the savings of `model` on a probe: a copy with few layers, heads and tokens.

    The probe runs at three lengths. That separates what is constant (cast weights) from what grows
    with the length (activations) and with its square (attention scores), so each can be scaled.
    """
    config = model.config
    probe_layer_of = _probe_layers(model)
    if not probe_layer_of:  # only a suffix head learns
        return Savings({}, [], 0)
    probe_config, decoder_ratio, encoder_ratio = _narrowed(step, probe_layer_of)
    if _is_too_large(probe_config):
        return estimated_savings(model, step)
    passes = [
        _saved_by_layer(probe_config, step, chunks, has_frozen_base(model))
        for chunks in _PROBE_CHUNKS
    ]

    def scaled(owner: LayerSpec | None, ratio: float) -> float:
        constant, linear, quadratic = _parabola([saved[owner] for saved in passes])
        chunks = step.length / config.chunk_size
        per_sequence = linear * chunks
        if step.groups.context.size == 1:  # a ring saves no scores
            per_sequence += quadratic * chunks**2
        size = step.micro_batch_size * per_sequence * ratio
        if step.copies_weights:  # both of whose sides are narrowed
            size += constant * ratio**2 * step.groups.sequence.size
        return size

    decoder = {
        index: scaled(probe_config.layer(probe_index), decoder_ratio)
        for index, probe_index in probe_layer_of.items()
    }
    encoder = []
    if model.encoder:
        specs = map(probe_config.encoder_layer, range(config.encoder_num_layers))
        encoder = [scaled(spec, encoder_ratio) for spec in specs]
    if step.groups.sequence.size > 1:
        # The probe cannot run the linears that gather positions. Those save what the rule says.
        least = estimated_savings(model, step)
        decoder = {index: max(size, least.decoder[index]) for index, size in decoder.items()}
        encoder = [max(sizes) for sizes in zip(encoder, least.encoder, strict=True)]
    return Savings(decoder, encoder, scaled(None, encoder_ratio))


def _probe_layers(model: RetroModel) -> dict[int, int]:
    """Map each layer that the backward pass reaches to the probe's layer that stands for it.

    The first layer and the first cross-attention stand only for themselves, as they are charged
    for the tensors that later layers share.
    """
    config, first_trained = model.config, first_trained_layer(model)
    firsts = (first_trained, min(config.cross_attention_layers, default=0))
    kinds: dict[object, int] = {}
    probe_layer_of = {}
    for index in range(first_trained, config.num_layers):
        kind = dataclasses.replace(config.layer(index), index=0), index in firsts
        probe_layer_of[index] = kinds.setdefault(kind, len(kinds))
    return probe_layer_of


def _narrowed(step: Step, probe_layer_of: dict[int, int]) -> tuple[RetroConfig, float, float]:
    """Return the probe's config, and how many times wider the real decoder and encoder are.

    A rank of the probe has one key-value head. All other widths shrink in proportion.
    """
    config, tensor_ranks = step.config, step.groups.tensor.size
    probe_ranks = _probe_groups(step).tensor.size

    def narrow(spec: LayerSpec) -> tuple[int, int, float]:
        """Return the probe's number of heads, its feed-forward's width, and the ratio."""
        heads = min(spec.queries_per_key, _PROBE_MOST_HEADS)
        ratio = math.ceil(spec.kv_heads / tensor_ranks) * spec.queries_per_key / heads
        ffn_size = math.ceil(spec.ffn_size / tensor_ranks / ratio)
        return probe_ranks * heads, probe_ranks * ffn_size, ratio

    heads, ffn_size, ratio = narrow(config.layer(0))
    encoder_spec = config.encoder_layer(0)
    encoder_heads, encoder_ffn_size, encoder_ratio = narrow(encoder_spec)
    own_heads = own_width = None  # an encoder that has the decoder's heads is narrowed with it
    if config.encoder_width != config.hidden_size or config.encoder_num_heads:
        own_heads, own_width = encoder_heads, encoder_heads * encoder_spec.head_size
    crossing = {probe_layer_of[index] for index in config.cross_attention_layers}
    longest = max(_PROBE_CHUNKS) * config.chunk_size
    probe = dataclasses.replace(
        config,
        num_layers=len(set(probe_layer_of.values())),
        cross_attention_layers=tuple(crossing),
        hidden_size=math.ceil(config.hidden_size / step.groups.sequence.size / ratio),
        num_heads=heads,
        num_kv_heads=probe_ranks,
        head_size=config.head_width,
        ffn_hidden_size=ffn_size,
        ffn_norm_groups=1,
        encoder_num_heads=own_heads,
        encoder_hidden_size=own_width,
        encoder_ffn_hidden_size=encoder_ffn_size,
        sequence_length=longest,
        learned_positions=longest if config.learned_positions else 0,
        # These differ between layers, and change nothing that is saved.
        attention_window=None,
        local_rotary_base=None,
        layers_without_window=(),
        layers_without_rotary=(),
        lora_rank=math.ceil(config.lora_rank / step.groups.sequence.size / ratio),
        activation_checkpointing=False,
        bias=False,  # biases save nothing, and megatron-core shards them only over real groups
        query_key_value_bias=None,
        pad_id=0,
        eos_id=1,
        bos_id=None,
    )
    return probe, ratio, encoder_ratio


def _is_too_large(probe: RetroConfig) -> bool:
    """Return whether even the probe would take much memory, as with enormous heads or chunks."""
    model = meta_model(dataclasses.replace(probe, vocab_size=2), Groups())
    weights = sum(parameter.numel() for parameter in model.parameters())
    rows = probe.sequence_length * (1 + 2 * probe.num_neighbors)
    row = 16 * max(probe.hidden_size, probe.encoder_width) + probe.sequence_length  # roughly
    return weights + rows * row > _PROBE_MOST_ELEMENTS


def _probe_groups(step: Step) -> Groups:
    """Return the groups under which the probe can run with no other rank.

    A group without a handle skips its sums, but cannot gather. So under sequence parallelism, which
    splits every tensor, an unsharded probe of a narrower width stands for the rank.
    """
    if step.groups.sequence.size > 1:
        return Groups()
    return Groups(tensor=Group(size=step.groups.tensor.size))


def _saved_by_layer(
    config: RetroConfig, step: Step, chunks: int, freezes_base: bool
) -> Counter[LayerSpec | None]:
    """Run a probe on one sequence of `chunks`. Return the bytes saved in each layer, or outside."""
    # The vocabulary stays in proportion to the text, as a table of it may replace the neighbours.
    vocab_per_chunk = 2 * config.num_neighbors * config.chunk_size
    if may_use_table(step.config, step.groups):
        in_proportion = math.ceil(config.vocab_size * config.chunk_size / step.tokens)
        vocab_per_chunk = min(vocab_per_chunk, max(2, in_proportion))
    config = dataclasses.replace(config, vocab_size=chunks * vocab_per_chunk)

    is_mixed = step.matmul_dtype != step.weight_dtype
    with seeded_init(0), torch.inference_mode(False), torch.enable_grad():
        probe = RetroModel(config, _probe_groups(step)).to(step.weight_dtype)
        if freezes_base:
            freeze_base(probe)
        input_ids = torch.full((1, chunks * config.chunk_size), 2)
        neighbor_ids = torch.full((1, chunks, config.num_neighbors, 2 * config.chunk_size), 3)
        with _recording(probe) as saved, torch.autocast("cpu", step.matmul_dtype, is_mixed):
            probe(input_ids, neighbor_ids, return_logits=False)
    return saved


@contextmanager
def _recording(model: nn.Module) -> Iterator[Counter[LayerSpec | None]]:
    """Count the bytes that autograd saves, by the layer of `model` that is running, if any."""
    saved: Counter[LayerSpec | None] = Counter()
    counted = {x.untyped_storage() for x in model.parameters()}
    running: LayerSpec | None = None

    def enter(layer: LayerSpec | None, *_: object) -> None:
        nonlocal running
        running = layer

    def record(x: Tensor) -> Tensor:
        storage = x.untyped_storage()
        if storage not in counted:
            counted.add(storage)
            saved[running] += storage.nbytes()
        return x.detach()  # `x` itself could make a reference cycle

    layer_of: dict[nn.Module, LayerSpec] = {}
    for module in model.modules():
        if isinstance(module, TransformerLayer):
            layer_of |= dict.fromkeys(module.modules(), module.spec)
        module.register_forward_pre_hook(partial(enter, layer_of.get(module)))
    with torch.autograd.graph.saved_tensors_hooks(record, lambda x: x):
        yield saved


def _parabola(sizes: list[int]) -> tuple[float, float, float]:
    """Return a, b and c such that a + b n + c n² gives `sizes` at the lengths `_PROBE_CHUNKS`."""
    (n, _, _), (first, second, third) = _PROBE_CHUNKS, sizes
    c = (first - 2 * second + third) / 2
    b = second - first - c * (2 * n + 1)
    return first - b * n - c * n**2, b, c
