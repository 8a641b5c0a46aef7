"""Sharding a model's weights and gradients over its replicas, with PyTorch's FSDP2.

Each replica keeps some of the rows of every matrix. A transformer layer's are gathered while it
runs forwards, and again while it runs backwards. The embedding and the heads are gathered for a
whole pass. Vectors are tiny, so they stay whole, and in full precision.
"""

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method

from retro.model.lora import is_lora
from retro.model.retro import RetroModel
from retro.model.transformer import TransformerStack
from retro.model.weights import is_matrix


def is_sharded(name: str, parameter: Tensor) -> bool:
    """Return whether `shard_weights` shards a parameter."""
    return is_matrix(name, parameter) or is_lora(name)


def shard_weights(model: RetroModel, device: torch.device, matmul_dtype: torch.dtype) -> None:
    """Shard `model`, which is on the meta device, over its group `weights`, if it has one.

    Layers are gathered in `matmul_dtype`. Autocast then makes no copies of their weights, which
    the backward pass would keep whole.
    """
    group = model.groups.weights.handle
    if group is None:
        return
    mesh = DeviceMesh.from_group(group, device.type)
    whole = {x for name, x in model.named_parameters() if not is_sharded(name, x)}
    reduce_dtype = next(model.parameters()).dtype
    policy = MixedPrecisionPolicy(matmul_dtype, reduce_dtype, cast_forward_inputs=False)
    for stack in [x for x in model.modules() if isinstance(x, TransformerStack)]:
        stack.is_sharded = True
        for layer in stack:
            fully_shard(layer, mesh=mesh, mp_policy=policy, ignored_params=whole)
            register_fsdp_forward_method(layer, "with_weights")
    # By default these would stay gathered after a validation, in place of the optimizer's shards.
    fully_shard(model, mesh=mesh, reshard_after_forward=True, ignored_params=whole)
    register_fsdp_forward_method(model, "run_stage")
