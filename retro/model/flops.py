"""Counting the floating-point operations of training. A multiply-add counts as two."""

from collections.abc import Iterator

from retro.model.retro import RetroModel
from retro.model.retrofit import has_frozen_base
from retro.model.transformer import TransformerLayer
from retro.parallel.layers import ColumnLinear, RowLinear


def flops_per_token(model: RetroModel) -> float:
    """Count the matmuls of both passes through an unsharded `model`.

    A sequence counts as one document, and recomputation is not counted. Every neighbour token
    counts, even where a table of the vocabulary or sparse matches save that work.
    """
    return sum(flops_by_layer(model))


def flops_by_layer(model: RetroModel) -> list[float]:
    """Return `flops_per_token` by layer, with what a pipeline keeps beside each layer.

    The encoder counts towards the first cross-attention layer, and the head towards the last layer.
    """
    config, first_trained = model.config, first_trained_layer(model)
    neighbor_tokens = 2 * config.num_neighbors  # for each token of the text
    multiply_adds = [
        _layer_multiply_adds(
            layer,
            tokens=1,
            cross_tokens=neighbor_tokens,
            keys=_mean_keys(config.sequence_length, layer.spec.window),
            cross_keys=neighbor_tokens * config.chunk_size,
            has_backward=layer.spec.index >= first_trained,
        )
        for layer in model.layers
    ]
    if model.encoder:
        caller = min(config.cross_attention_layers)
        for layer in model.encoder.layers or ():
            multiply_adds[caller] += _layer_multiply_adds(
                layer,
                tokens=neighbor_tokens,
                cross_tokens=1,
                keys=2 * config.chunk_size,
                cross_keys=config.chunk_size,
                has_backward=True,
            )
        if model.encoder.projection is not None:
            multiply_adds[caller] += 3 * neighbor_tokens * model.encoder.projection.numel()
    passes = 2 if has_frozen_base(model) else 3
    multiply_adds[-1] += passes * config.vocab_size * config.hidden_size
    return [2 * count for count in multiply_adds]


def _mean_keys(length: int, window: int | None) -> float:
    """Return how many keys a query sees on average, under the causal mask and a `window`."""
    reach = min(length, window or length)
    return reach - reach**2 / (2 * length)


def first_trained_layer(model: RetroModel) -> int:
    """Return the index of the lowest layer that the backward pass reaches."""
    if has_frozen_base(model) and not model.config.lora_rank:
        return min(model.config.cross_attention_layers, default=model.config.num_layers)
    return 0


def linears_with_rows(
    layer: TransformerLayer, tokens: int, cross_tokens: int
) -> Iterator[tuple[ColumnLinear | RowLinear, int]]:
    """Yield each linear of `layer`, with the number of rows that it multiplies.

    `tokens` pass through the layer, and its cross-attention reads `cross_tokens`.
    """
    rows = {}
    if layer.cross_attention:
        for name in layer.cross_attention.cross_state_linears:
            rows[f"cross_attention.{name}"] = cross_tokens
    for name, module in layer.named_modules():
        if isinstance(module, ColumnLinear | RowLinear):
            yield module, rows.get(name, tokens)


def _layer_multiply_adds(
    layer: TransformerLayer,
    *,
    tokens: int,
    cross_tokens: int,
    keys: float,
    cross_keys: int,
    has_backward: bool,
) -> float:
    """Count a layer's multiply-adds. A query sees `keys`, and in cross-attention `cross_keys`."""
    count = 0.0
    for linear, rows in linears_with_rows(layer, tokens, cross_tokens):
        passes = 1
        if has_backward:
            passes += 1  # for the input's gradient
        if linear.weight.requires_grad:
            passes += 1
        count += passes * rows * linear.weight.numel()
        count += 3 * rows * sum(x.numel() for x in (linear.lora_a, linear.lora_b) if x is not None)

    attention = 2 * keys * layer.spec.num_heads * layer.spec.head_size  # with keys, and with values
    if layer.cross_attention:
        attention += cross_keys * layer.cross_attention.flops_per_key / 2
    passes = 3 if has_backward else 1
    return count + passes * tokens * attention
