"""Starting weights. All are drawn unsharded, so that a seed gives one model in any layout."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from retro.config import LayerSpec, RetroConfig
from retro.ops.deferred import deferred, drawn, zeros


@contextmanager
def seeded_init(seed: int) -> Iterator[None]:
    """Draw on the CPU, whichever device is the default, so that `seed` gives one model anywhere."""
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        torch.default_generator.manual_seed(seed)
        yield


def is_matrix(name: str, parameter: Tensor) -> bool:
    """Return whether a parameter is an embedding table or the weight of a linear map."""
    return parameter.ndim == 2 and name.endswith(("weight", "projection"))


def embedding_weight(config: RetroConfig, rows: int) -> Tensor:
    """Draw an embedding table, or an untied head."""
    return _normal(rows, config.hidden_size, config.init_std)


def input_weight(config: RetroConfig, spec: LayerSpec, rows: int) -> Tensor:
    """Draw a weight that reads the residual stream."""
    return _normal(rows, spec.hidden_size, config.init_std / spec.growth.hidden**0.5)


def cross_state_weight(config: RetroConfig, spec: LayerSpec, rows: int) -> Tensor:
    """Draw a weight that reads the encoded neighbours, or in the encoder the decoder's states."""
    columns = config.hidden_size if spec.cross_attention == "encoder" else config.encoder_width
    return _normal(rows, columns, config.init_std / spec.growth.cross_states**0.5)


def output_weight(
    config: RetroConfig, spec: LayerSpec, columns: int, growth: float | None = None
) -> Tensor:
    """Draw a weight that writes to the residual stream. It is smaller in deeper stacks.

    `growth` is that of the `columns`, if they are not an attention's heads.
    """
    std = config.init_std / (2 * spec.stack_depth * (growth or spec.growth.attention)) ** 0.5
    return _normal(spec.hidden_size, columns, std)


def _normal(rows: int, columns: int, std: float) -> Tensor:
    return drawn(rows, columns, partial(Tensor.normal_, std=std))


def rank_table(config: RetroConfig, width: int) -> nn.Parameter | None:
    """Build a zero vector for each of the `neighbor_ranks`. Later neighbours share the last."""
    if not config.neighbor_ranks:
        return None
    return nn.Parameter(zeros(config.neighbor_ranks, width))


def encoder_projection(config: RetroConfig) -> Tensor:
    """Return the starting map from the embedding's width to the encoder's: its leading channels."""
    return deferred(partial(torch.eye, config.encoder_width, config.hidden_size))
