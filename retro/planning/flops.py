"""The arithmetic of training. A multiplication and an addition are two operations."""

from collections.abc import Sequence

from retro.config import RetroConfig
from retro.model.retro import RetroModel
from retro.model.retrofit import has_frozen_base
from retro.parallel.layers import ColumnLinear, RowLinear

_OF_SOURCE = ("cross_attention.key_value", "cross_attention.value")


def flops_per_token(model: RetroModel) -> float:
    """Of the matrix products in both passes through a whole `model`, or one stage of it.

    A sequence counts as one document, and nothing counts for being recomputed. Every neighbour
    token counts, even where a table of the vocabulary or sparse matches save that work.
    """
    config, first, products = model.config, first_learning_layer(model), 0.0
    neighbor_tokens = 2 * config.num_neighbors  # for each token of the text
    # A product is done once forwards, once for its input's gradient, and once for its weight's.
    for name, module in model.named_modules():
        if isinstance(module, ColumnLinear | RowLinear):
            stack, number, *_ = name.split(".")
            # Cross-attention's keys and values come from the other stack's tokens.
            reads_neighbors = (stack == "encoder") != name.endswith(_OF_SOURCE)
            passes = 1 + (stack == "encoder" or int(number) >= first) + module.weight.requires_grad
            products += passes * module.weight.numel() * (neighbor_tokens if reads_neighbors else 1)
    read = neighbor_tokens * config.chunk_size
    if config.match_attention:
        read //= 2  # it weighs the values, and has no product for the scores
    for layer in model.placement.layers:
        passes = 3 if layer >= first else 1
        products += passes * _attention(config, [layer], config.sequence_length / 2, read)
    if model.encoder and model.encoder.projection is not None:
        products += 3 * neighbor_tokens * model.encoder.projection.numel()
    if model.encoder and model.encoder.layers:
        own, size = config.for_encoder(), config.chunk_size
        products += 3 * neighbor_tokens * _attention(own, range(own.num_layers), 2 * size, size)
    if model.placement.is_last:
        products += (2 if has_frozen_base(model) else 3) * config.vocab_size * config.hidden_size
    return 2 * products


def first_learning_layer(model: RetroModel) -> int:
    """The backward pass ends there."""
    return min(model.config.cross_attention_layers) if has_frozen_base(model) else 0


def _attention(
    config: RetroConfig, layers: Sequence[int], own_keys: float, cross_keys: int
) -> float:
    """The products for one query's scores and weighted values."""
    crossing = sum(layer in config.cross_attention_layers for layer in layers)
    keys = len(layers) * own_keys + crossing * cross_keys
    return 2 * keys * config.num_heads * config.head_width
