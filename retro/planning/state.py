"""The memory that a rank's weights, gradients and optimizer state take, in bytes."""

from torch import nn

from retro.config import OptimizerConfig
from retro.model.fsdp import is_sharded
from retro.model.retro import RetroModel
from retro.model.transformer import TransformerLayer
from retro.parallel.sharding import Sharding
from retro.planning.activations import Step
from retro.training.optimizer import parameter_groups

_MOMENTS = 2  # Adam's


def state_memory(model: RetroModel, step: Step, optimizer: OptimizerConfig) -> dict[str, int]:
    """Return the bytes on the fullest replica of `model`, which is one rank's, by what has them."""
    size, held = step.weight_dtype.itemsize, held_sizes(model, step)
    trained = sum(held[name] for name, x in model.named_parameters() if x.requires_grad)
    memory = {"weights": sum(held.values()) * size, "gradients": trained * size}
    if step.groups.weights.size == 1:
        updated = _largest_optimizer_shard(model, step, optimizer)
        return memory | {"optimizer": _MOMENTS * updated * size}
    return memory | {"optimizer": _MOMENTS * trained * size, "gathered": _gathered(model, step)}


def checkpoint_bytes(memory: dict[str, int]) -> int:
    """Return what a rank with this `memory` writes: moments, and the weights that they are for."""
    return memory["optimizer"] // _MOMENTS * (_MOMENTS + 1)


def held_sizes(model: RetroModel, step: Step) -> dict[str, int]:
    """Return how many values of each parameter a replica stores."""
    sizes = {}
    for name, x in model.named_parameters():
        sizes[name] = x.numel()
        if is_sharded(name, x):
            sizes[name] = Sharding(step.groups.weights, len(x)).local_size * x.shape[1]
    return sizes


def _largest_optimizer_shard(model: RetroModel, step: Step, optimizer: OptimizerConfig) -> int:
    """Return the most weights that one replica updates, if each has all of them.

    The optimizer deals out whole parameters, the largest first, each to the emptiest replica.
    """
    shards = [0] * step.groups.replicas.size
    for group in parameter_groups(model, model.config, optimizer):
        for size in sorted((parameter.numel() for parameter in group["params"]), reverse=True):
            shards[shards.index(min(shards))] += size
    return max(shards)


def _gathered(model: RetroModel, step: Step) -> int:
    """Return the whole weights and gradients that FSDP holds at once, in a backward pass."""
    layers = [_matrix_sizes(x) for x in model.modules() if isinstance(x, TransformerLayer)]
    weight_size, matmul_size = step.weight_dtype.itemsize, step.matmul_dtype.itemsize
    # One layer runs while the next arrives. Its gradients are copied in order to be reduced.
    in_layers = max(
        2 * weights * matmul_size + gradients * (matmul_size + weight_size)
        for weights, gradients in layers
    )
    outside = sum(_matrix_sizes(model)) - sum(map(sum, layers))  # the embedding and the heads
    return in_layers + outside * weight_size


def _matrix_sizes(module: nn.Module) -> tuple[int, int]:
    """Return the number of values in `module` that FSDP shards, and of those that are trained."""
    matrices = [x for name, x in module.named_parameters("module") if is_sharded(name, x)]
    return sum(x.numel() for x in matrices), sum(x.numel() for x in matrices if x.requires_grad)
