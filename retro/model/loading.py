"""Building a model from stored weights or from another model's, sharded over given groups."""

import torch

from retro.checkpoint.stored_model import StoredModel
from retro.config import RetroConfig
from retro.errors import require
from retro.model.opening import ModelSource, open_model
from retro.model.retro import NEEDS_WHOLE_MODEL, RetroModel
from retro.model.retrofit import freeze_base
from retro.ops.hardware import best_device, dtype_for
from retro.parallel.groups import Groups
from retro.parallel.sharding import shard_tensors, unshard_tensors


def meta_model(config: RetroConfig, groups: Groups, freezes_base: bool = False) -> RetroModel:
    """Build a model on the meta device: it has names and shapes, and takes no memory."""
    with torch.device("meta"):
        model = RetroModel(config, groups)
    if freezes_base:
        freeze_base(model)
    return model


def reshard(model: RetroModel, into: RetroModel, device: torch.device) -> RetroModel:
    """Copy the weights of `model` to `device`, `into` a meta model that is split otherwise."""
    require(model.groups.pipeline.size == 1, NEEDS_WHOLE_MODEL)
    wanted = dict(into.named_parameters())
    for name, parameter in wanted.items():
        parameter.requires_grad_(model.get_parameter(name).requires_grad)
    full = unshard_tensors(model, model.named_parameters())  # even a rank that drops one joins in
    shards = shard_tensors(into, ((name, x) for name, x in full if name in wanted))
    copies = {name: x.to(device, wanted[name].dtype, copy=True).contiguous() for name, x in shards}
    into.load_state_dict(copies, assign=True)
    into.recipe, into.tokenizer = model.recipe, model.tokenizer
    return into


def check_weights(stored: StoredModel) -> int:
    """Refuse missing or misshapen tensors, and keep none. Returns the number of parameters."""
    model = meta_model(stored.config, Groups())
    stored.load_into(model, device="meta")
    return sum(parameter.numel() for parameter in model.parameters())


def load_for_inference(
    source: ModelSource,
    precision: str | None = None,
    groups: Groups | None = None,
    device: torch.device | None = None,
) -> RetroModel:
    """Load a model onto `device`, or else the best one, with any low-rank updates merged.

    Without a `precision`, it gets the default for that model on that device.
    """
    stored, device = open_model(source), device or best_device()
    dtype = dtype_for(precision, device, stored.config.original_dtype)
    return RetroModel.from_pretrained(stored, groups, dtype=dtype, lora_rank=0).to(device)
