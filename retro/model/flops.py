"""The arithmetic of training. A multiplication and an addition are two operations."""

from retro.model.retro import RetroModel
from retro.model.retrofit import has_frozen_base
from retro.model.transformer import TransformerLayer
from retro.parallel.layers import ColumnLinear, RowLinear

_OF_CROSS_STATES = ("cross_attention.key_value", "cross_attention.value")


def flops_per_token(model: RetroModel) -> float:
    """Count the matmuls of both passes through a `model` with whole weights, or one stage of it.

    A sequence counts as one document, and nothing counts for being recomputed. Every neighbour
    token counts, even where a table of the vocabulary or sparse matches save that work.
    """
    config, first, products = model.config, first_learning_layer(model), 0.0
    size, neighbor_tokens = config.chunk_size, 2 * config.num_neighbors  # for each of the text's
    for block in model.layers:
        keys = config.sequence_length / 2, neighbor_tokens * size
        products += _products(block, 1, neighbor_tokens, keys, block.spec.index >= first)
    if model.encoder:
        for block in model.encoder.layers or ():
            products += _products(block, neighbor_tokens, 1, (2 * size, size), True)
        if model.encoder.projection is not None:
            products += 3 * neighbor_tokens * model.encoder.projection.numel()
    if model.placement.is_last:
        products += (2 if has_frozen_base(model) else 3) * config.vocab_size * config.hidden_size
    return 2 * products


def first_learning_layer(model: RetroModel) -> int:
    """Return the layer at which the backward pass ends."""
    return min(model.config.cross_attention_layers) if has_frozen_base(model) else 0


def _products(
    block: TransformerLayer,
    tokens: int,
    cross_tokens: int,
    keys: tuple[float, int],
    has_backward: bool,
) -> float:
    """Count the multiplications for `tokens` that pass through a block and read `cross_tokens`.

    A query meets so many `keys` in self-attention, and so many in cross-attention.
    """
    products, (own_keys, cross_keys) = 0.0, keys
    for name, layer in block.named_modules():
        if isinstance(layer, ColumnLinear | RowLinear):
            # Once forwards, once for the input's gradient, and once for the weight's.
            passes = 1 + has_backward + layer.weight.requires_grad
            rows = cross_tokens if name in _OF_CROSS_STATES else tokens
            products += passes * rows * layer.weight.numel()
    vectors = 2 * own_keys  # a key and a value
    if block.cross_attention:
        vectors += len(block.cross_attention.projections) * cross_keys
    passes = 3 if has_backward else 1
    return products + passes * tokens * vectors * block.spec.num_heads * block.spec.head_size
