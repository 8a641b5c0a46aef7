"""Models made from stored or other models' weights, under given groups."""

import torch

from retro.checkpoint.stored_model import StoredModel
from retro.config import RetroConfig
from retro.errors import require
from retro.model.retro import NEEDS_WHOLE_MODEL, RetroModel
from retro.model.sources import ModelSource, open_model
from retro.ops.hardware import best_device, dtype_for
from retro.parallel.groups import Groups
from retro.parallel.sharding import shardings_of


def meta_model(config: RetroConfig, groups: Groups) -> RetroModel:
    """A model with names and shapes, and no memory."""
    with torch.device("meta"):
        return RetroModel(config, groups)


def resharded(model: RetroModel, groups: Groups) -> RetroModel:
    """A copy of `model` in fp32, split over other `groups`."""
    require(model.groups.pipeline.size == 1, NEEDS_WHOLE_MODEL)
    copy = meta_model(model.config, groups).to_empty(device="cpu")
    wanted, old, new = dict(copy.named_parameters()), shardings_of(model), shardings_of(copy)
    for name, parameter in model.named_parameters():
        whole = old[name].gather(parameter) if name in old else parameter.detach()
        if name in wanted:
            wanted[name].detach().copy_(new[name].shard(whole) if name in new else whole)
            wanted[name].requires_grad_(parameter.requires_grad)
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
    """Load onto `device` or the best one, in `precision` or else the model's default there."""
    stored, device = open_model(source), device or best_device()
    dtype = dtype_for(precision, device, stored.config.original_dtype)
    return RetroModel.from_pretrained(stored, groups, dtype=dtype).to(device)
