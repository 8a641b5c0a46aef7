"""Deciding where a model runs: in this process, on torchrun's ranks, or in workers."""

import torch
from torch import nn

from retro.checkpoint.stored_model import StoredModel
from retro.config.serving import Capacity
from retro.errors import require
from retro.inference.batcher import Batcher
from retro.inference.peers import Peers
from retro.inference.runner import Runner
from retro.inference.step import Executor
from retro.inference.workers import Workers
from retro.model.loading import load_for_inference, resharded
from retro.model.retro import RetroModel
from retro.model.sources import ModelSource, open_model
from retro.ops.hardware import best_device
from retro.parallel.joining import has_peers, join_peers
from retro.retrieval.database import Database
from retro.storage import StrPath


def open_batcher(
    model: ModelSource,
    db: Database | StrPath | None,
    capacity: Capacity,
    precision: str | None = None,
    tensor_parallel: int = 1,
) -> Batcher:
    db = db if db is None or isinstance(db, Database) else Database.open(db)
    source = _opened(model, precision)
    if db and isinstance(source, StoredModel):  # before the weights are read
        db.check_model(source.config, source.tokenizer, source.name)
    heads = source.config.num_heads
    require(
        isinstance(tensor_parallel, int) and 1 <= tensor_parallel <= heads,
        f"the tensor-parallel size is {tensor_parallel!r}; it must be from 1 to the model's "
        f"{heads} heads",
    )
    return Batcher(_executor(source, capacity, precision, tensor_parallel), db, capacity)


def _opened(model: ModelSource, precision: str | None) -> RetroModel | StoredModel:
    if not isinstance(model, nn.Module):
        return open_model(model)
    require(precision is None, "a model object keeps its precision; cast it yourself")
    if isinstance(model, RetroModel):
        return model
    return RetroModel.from_pretrained(model).to(next(model.parameters()).device)


def _executor(
    source: RetroModel | StoredModel, capacity: Capacity, precision: str | None, ranks: int
) -> Executor:
    device = source.device if isinstance(source, RetroModel) else best_device()
    if isinstance(source, RetroModel) and (split := source.groups.tensor.size) > 1:
        require(ranks in (1, split), f"the model is split over {split} ranks; ask for that many")
        model = source
    elif ranks == 1:
        model = source if isinstance(source, RetroModel) else load_for_inference(source, precision)
    elif not has_peers():
        gpus = torch.cuda.device_count()
        require(
            device.type != "cuda" or ranks <= gpus,
            f"the tensor-parallel size is {ranks}; it must be at most the {gpus} GPUs",
        )
        return Workers(source, capacity, precision, ranks, device)
    else:
        groups, device = join_peers(ranks, device)
        if isinstance(source, RetroModel):
            model = resharded(source, groups).to(device, source.embedding.weight.dtype).eval()
            model.tokenizer = source.tokenizer
        else:
            model = load_for_inference(source, precision, groups, device)
    runner = Runner(model, capacity)
    return Peers(runner) if model.groups.tensor.size > 1 else runner
