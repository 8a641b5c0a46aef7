"""Models made from stored or other models' weights, under given groups."""

import torch

from retro.checkpoint.model_folder import ModelFolder
from retro.config import RetroConfig
from retro.errors import require
from retro.model.retro import NEEDS_WHOLE_MODEL, RetroModel
from retro.ops.hardware import best_device, dtype_for
from retro.parallel.groups import Groups
from retro.parallel.sharding import shardings_of
from retro.storage import StrPath


def outline(config: RetroConfig, groups: Groups) -> RetroModel:
    """A model with names and shapes, and no memory."""
    with torch.device("meta"):
        return RetroModel(config, groups)


def resharded(model: RetroModel, groups: Groups) -> RetroModel:
    """A copy of `model` in fp32, split over other `groups`."""
    require(model.groups.pipeline.size == 1, NEEDS_WHOLE_MODEL)
    copy = outline(model.config, groups).to_empty(device="cpu")
    wanted, old, new = dict(copy.named_parameters()), shardings_of(model), shardings_of(copy)
    for name, parameter in model.named_parameters():
        whole = old[name].gather(parameter) if name in old else parameter.detach()
        if name in wanted:
            wanted[name].detach().copy_(new[name].shard(whole) if name in new else whole)
            wanted[name].requires_grad_(parameter.requires_grad)
    return copy


def load_for_training(stored: ModelFolder, groups: Groups) -> RetroModel:
    """Load this rank's shards, in fp32."""
    model = outline(stored.config, groups)
    stored.load_into(model, is_stage=groups.pipeline.size > 1)
    return model.float()


def load_for_inference(
    folder: StrPath,
    precision: str | None = None,
    groups: Groups | None = None,
    device: torch.device | None = None,
) -> RetroModel:
    """Load onto `device` or the best one, in `precision` or else the fastest one there."""
    device = device or best_device()
    dtype = dtype_for(precision, device)
    return RetroModel.from_pretrained(folder, groups).to(device, dtype)
