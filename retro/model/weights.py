"""Starting weights. All are drawn whole, and sharded by the layers that take them."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from retro.config import LayerSpec, RetroConfig


@contextmanager
def seeded_init(seed: int) -> Iterator[None]:
    """Draw on the CPU, whichever device is the default, so that `seed` gives one model anywhere."""
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        torch.default_generator.manual_seed(seed)
        yield


def input_weight(config: RetroConfig, rows: int, columns: int) -> Tensor:
    return torch.empty(rows, columns).normal_(std=config.init_std)


def output_weight(config: RetroConfig, spec: LayerSpec, columns: int) -> Tensor:
    """Draw a weight that writes to the residual stream. It is smaller in deeper stacks."""
    std = config.init_std / (2 * spec.stack_depth) ** 0.5
    return torch.empty(spec.hidden_size, columns).normal_(std=std)


def rank_table(config: RetroConfig, width: int) -> nn.Parameter | None:
    """A vector for each of the nearest neighbours. Those further off share the last."""
    count = config.neighbor_ranks
    return nn.Parameter(torch.zeros(count, width)) if count else None


def encoder_projection(config: RetroConfig) -> Tensor:
    """From the embedding's width to the encoder's: it starts by keeping the leading channels."""
    return torch.eye(config.encoder_width, config.hidden_size)
