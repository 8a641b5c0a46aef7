"""Building a model from stored weights or from another model's, sharded over given groups."""

import torch

from retro.checkpoint.stored_model import StoredModel
from retro.config import RetroConfig
from retro.errors import require
from retro.model.opening import ModelSource, open_model
from retro.model.retro import NEEDS_WHOLE_MODEL, RetroModel
from retro.ops.hardware import best_device, dtype_for
from retro.parallel.groups import Groups
from retro.parallel.sharding import shardings_of


def meta_model(config: RetroConfig, groups: Groups) -> RetroModel:
    """Build a model on the meta device: it has names and shapes, and takes no memory."""
    with torch.device("meta"):
        return RetroModel(config, groups)


def resharded(model: RetroModel, groups: Groups, dtype: torch.dtype) -> RetroModel:
    """Return a copy of `model` in `dtype`, split over other `groups`."""
    require(model.groups.pipeline.size == 1, NEEDS_WHOLE_MODEL)
    copy = meta_model(model.config, groups).to(dtype).to_empty(device="cpu")
    copied = dict(copy.named_parameters())
    old_shardings, new_shardings = shardings_of(model), shardings_of(copy)
    for name, parameter in model.named_parameters():
        values = parameter.detach()
        if name in old_shardings:
            values = old_shardings[name].gather(values)  # even the ranks that drop it join in
        if name not in copied:
            continue
        if name in new_shardings:
            values = new_shardings[name].shard(values)
        copied[name].detach().copy_(values)
        copied[name].requires_grad_(parameter.requires_grad)
    copy.recipe = model.recipe
    return copy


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
