"""Building a rank's part of the model to train, one tensor at a time.

The model is built and sharded on the meta device, and only then gets its weights. So beyond its own
shards, a rank holds one full tensor.
"""

import dataclasses

import torch

from retro.checkpoint.stored_model import StoredModel
from retro.config import ParallelConfig, RetroConfig
from retro.model.balance import stage_layers
from retro.model.flops import flops_by_layer
from retro.model.fsdp import shard_weights
from retro.model.loading import meta_model, reshard
from retro.model.retro import RetroModel
from retro.model.retrofit import is_base
from retro.ops.hardware import TRAINING_DTYPES
from retro.parallel.groups import Groups

_CPU = torch.device("cpu")


@dataclasses.dataclass(frozen=True)
class Builder:
    """Builds this rank's part of a model with `config`, on `device`."""

    config: RetroConfig
    freezes_base: bool
    groups: Groups
    layout: ParallelConfig = dataclasses.field(default_factory=ParallelConfig)
    device: torch.device = _CPU
    precision: str = "32-true"  # Lightning would convert the weights only once all are there

    def __post_init__(self) -> None:
        self.layout.check_model(self.config)

    def load(self, stored: StoredModel, resumes: bool) -> RetroModel:
        """Return a model with the weights of `stored`.

        If it `resumes`, the weights that a checkpoint has are neither drawn nor read.
        """
        model, wanted = self._meta_model(), None
        if resumes:
            wanted = {name for name in model.state_dict() if self.freezes_base and is_base(name)}
        elif self.groups.pipeline.size > 1:
            wanted = set(model.state_dict())
        stored.load_into(model, wanted, self.device, self._dtypes[0])
        model.recipe = stored.recipe
        return model

    def adopt(self, model: RetroModel) -> RetroModel:
        """Return `model` if it is split as it should be, or else a copy that is."""
        counts, layout = model.groups.stage_layers, self.layout
        has_stages = not counts or (
            len(counts) == layout.stages and layout.stage_layers in (None, counts)
        )
        if has_stages and dataclasses.replace(model.groups, stage_layers=()) == self.groups:
            return model
        return reshard(model, self._meta_model(), self.device)

    def _meta_model(self) -> RetroModel:
        groups, (weight_dtype, matmul_dtype) = self.groups, self._dtypes
        if self.layout.pipeline > 1:
            costs = flops_by_layer(meta_model(self.config, Groups(), self.freezes_base))
            groups = dataclasses.replace(groups, stage_layers=stage_layers(self.layout, costs))
        model = meta_model(self.config, groups).to(weight_dtype)
        shard_weights(model, self.device, matmul_dtype)
        return model

    @property
    def _dtypes(self) -> tuple[torch.dtype, torch.dtype]:
        return TRAINING_DTYPES.get(self.precision, TRAINING_DTYPES["32-true"])
