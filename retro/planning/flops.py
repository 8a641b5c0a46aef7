"""The arithmetic of training. A multiplication and an addition are two operations."""

from retro.config import RetroConfig
from retro.model.retro import RetroModel
from retro.parallel.layers import ColumnLinear, RowLinear


def flops_per_token(model: RetroModel) -> float:
    """Of the matrix products in both passes through a whole `model`, or one stage of it.

    A sequence counts as one document, and nothing counts for being recomputed.
    """
    config, products = model.config, 0.0
    neighbor_tokens = 2 * config.num_neighbors  # for each token of the text
    for name, module in model.named_modules():
        if isinstance(module, ColumnLinear | RowLinear):
            # Cross-attention's keys and values come from the other stack's tokens.
            reads_neighbors = name.startswith("encoder") != name.endswith(
                "cross_attention.key_value"
            )
            products += module.weight.numel() * (neighbor_tokens if reads_neighbors else 1)
    layers = model.placement.layers
    read = neighbor_tokens * config.chunk_size
    products += _attention(config, layers, config.sequence_length / 2, read)
    if model.encoder and model.encoder.projection is not None:
        products += neighbor_tokens * model.encoder.projection.numel()
    if model.encoder and model.encoder.layers:
        own, size = config.for_encoder(), config.chunk_size
        products += neighbor_tokens * _attention(own, range(own.num_layers), 2 * size, size)
    if model.placement.is_last:
        products += config.vocab_size * config.hidden_size
    return 3 * 2 * products  # the backward pass is twice the forward one


def _attention(config: RetroConfig, layers: range, own_keys: float, cross_keys: int) -> float:
    """The products for one query's scores and weighted values."""
    crossing = sum(layer in config.cross_attention_layers for layer in layers)
    keys = len(layers) * own_keys + crossing * cross_keys
    return 2 * keys * config.num_heads * config.head_width
