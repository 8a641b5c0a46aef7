"""A training checkpoint. Each rank writes its own shards, and reads those that it needs.

A weight is stored under its name, and its optimizer state under that name and a kind, as in
`model.norm.weight/exp_avg`. A shard records where it starts in the full tensor, so any layout
can read what any other wrote.
"""

import json
import secrets
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from retro.checkpoint.stored_model import Recipe
from retro.checkpoint.tensors import write_file
from retro.errors import one_line
from retro.parallel.collectives import all_gather_object, barrier
from retro.parallel.groups import Group
from retro.parallel.sharding import Sharding
from retro.storage import (
    PARSE_ERRORS,
    Format,
    FormatVersionError,
    delete,
    empty_trash,
    file_digest,
    sync,
)
from retro.tokenizer import Tokenizer

CHECKPOINT_FORMAT = Format(
    "checkpoint",
    "checkpoint.json",
    3,
    made_by="`retro.train`",
    oldest=2,
    upgrade="train it one more step with commit 2c2df69",
)
WEIGHT_PREFIX = "model."  # of a weight's name in the Lightning module
_MISSING_OR_MALFORMED = (*PARSE_ERRORS, SafetensorError)
_STAGING = ".checkpoint"  # the prefix of a checkpoint that is being written or deleted


@dataclass(frozen=True)
class CheckpointRecord:
    """The content of `checkpoint.json`, without its files. Version 2 has the first three fields."""

    step: int
    seconds: float  # spent on training so far
    loss_scaler: dict[str, Any] | None  # of fp16 training
    model: dict[str, Any] | None = None  # its config
    frozen_base: dict[str, str] | None = None  # the `name` and `fingerprint` of what is not stored
    recipe: Recipe | None = None  # for the model card


def write_checkpoint(
    folder: Path,
    record: CheckpointRecord,
    tokenizer: Tokenizer | None,
    tensors: Mapping[str, Tensor],
    shardings: Mapping[str, Sharding],
    world: Group,
) -> None:
    """Write a checkpoint, which appears at `folder` only once it is complete.

    Every rank calls this with the `tensors` that it is to store.
    """
    shards, starts = dict(tensors), {}
    for key, tensor in tensors.items():
        if tensor.ndim and (sharding := shardings.get(key.partition("/")[0])):
            shards[key] = tensor.narrow(sharding.dim, 0, sharding.unpadded_size)
            starts[key] = [0] * tensor.ndim
            starts[key][sharding.dim] = sharding.start
    if world.rank == 0:
        _delete_leftovers(folder)
    # Rank 0 picks a new name, as NFS clients may have cached what an old one stood for.
    name, *_ = all_gather_object(_staging_name(), world)
    staging = folder.parent.with_name(name)  # so that `checkpoints/` has only whole ones
    try:
        staging.mkdir(parents=True, exist_ok=True)
        path = staging / f"rank-{world.rank:05d}.safetensors"
        write_file(path, shards, {"starts": json.dumps(starts)})
        files = dict(all_gather_object((path.name, file_digest(path).hex()), world))
        if world.rank == 0:
            if tokenizer:
                tokenizer.save(staging)
            CHECKPOINT_FORMAT.write(staging, {**asdict(record), "files": files})
            folder.parent.mkdir(exist_ok=True)
            sync(staging)
            staging.rename(folder)
            sync(folder.parent)  # before an older one is deleted
    except BaseException:
        delete(staging)
        raise
    barrier(world)


def delete_checkpoint(folder: Path) -> None:
    """Delete a checkpoint in such a way that a kill leaves no part of it among the others."""
    delete(folder.rename(folder.parent.with_name(_staging_name())))


def _staging_name() -> str:
    return f"{_STAGING}-{secrets.token_hex(4)}.partial"


def _delete_leftovers(checkpoint: Path) -> None:
    run = checkpoint.parent.parent
    delete(*run.glob(f"{_STAGING}*.partial"))
    empty_trash(run)


def _open_manifest(folder: Path) -> tuple[CheckpointRecord, dict[Path, str]]:
    """Return the record, and each file with its SHA-256."""
    manifest = CHECKPOINT_FORMAT.read(folder)
    files = manifest.pop("files")
    return CheckpointRecord(**manifest), {folder / Path(name).name: files[name] for name in files}


def damage_in(folder: Path, world: Group, step: int | None = None) -> str | None:
    """Return what is wrong with a checkpoint, or None. `step` is the step that it should have.

    The ranks share the checksumming, and all get the same answer.
    """
    found = all_gather_object(_damage_in_share(folder, world, step), world)
    return next(filter(None, found), None)


def _damage_in_share(folder: Path, world: Group, step: int | None) -> str | None:
    if not CHECKPOINT_FORMAT.is_in(folder):
        return f"{CHECKPOINT_FORMAT.manifest} is missing"
    name = CHECKPOINT_FORMAT.manifest
    try:
        record, files = _open_manifest(folder)
        if step not in (None, record.step):
            return f"{name} is that of step {record.step}"
        if not files:
            return f"{name} lists no files"
        for path in list(files)[world.rank :: world.size]:
            name = path.name
            if files[path] != file_digest(path).hex():
                return f"{name} does not match its checksum"
            safe_open(path, framework="pt")
    except FormatVersionError:
        raise
    except _MISSING_OR_MALFORMED as error:
        return f"{name} cannot be read: {one_line(error.__cause__ or error)}"
    return None


class Checkpoint:
    """An open checkpoint. Its files are mapped, so a rank reads only what it asks for."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        # For each key, its shards with their starts; for each weight, its kinds of optimizer state.
        self._shards: dict[str, list[tuple[Tensor, list[int] | None]]] = defaultdict(list)
        self._kinds: dict[str, set[str]] = defaultdict(set)
        with CHECKPOINT_FORMAT.reading(folder, SafetensorError):
            self.record, self.files = _open_manifest(folder)
            for path in self.files:
                with safe_open(path, framework="pt") as stored:
                    keys, starts = stored.keys(), json.loads(stored.metadata().get("starts", "{}"))
                    for key in keys:
                        self._shards[key].append((stored.get_tensor(key), starts.get(key)))
                        name, _, kind = key.partition("/")
                        kinds = self._kinds[name]
                        if kind:
                            kinds.add(kind)

    @property
    def weight_names(self) -> list[str]:
        return list(self._kinds)

    def read_full(self, key: str) -> Tensor:
        """Return an unsharded tensor, by joining its shards."""
        shards = sorted(self._shards[key], key=lambda stored: stored[1] or [])
        last, last_starts = shards[-1]
        if len(shards) == 1 or not (last_starts and any(last_starts)):
            return last
        dim = next(dim for dim, start in enumerate(last_starts) if start)
        return torch.cat([stored for stored, _ in shards], dim)

    def read(self, key: str, like: Tensor, sharding: Sharding | None) -> Tensor:
        """Return this rank's shard of a tensor, with the shape and device of `like`."""
        with CHECKPOINT_FORMAT.reading(self.folder, RuntimeError):
            if not self._shards[key]:
                raise ValueError(f"it lacks {key}")
            first = self._shards[key][0][0]
            if not first.ndim:  # a step count, which the optimizer puts where it wants it
                return first.clone()
            if sharding is None:
                return first.to(like.device, copy=True)
            return self._reshard(key, like, sharding)

    def _reshard(self, key: str, like: Tensor, sharding: Sharding) -> Tensor:
        """Build this rank's shard from the stored shards that overlap it. Padding stays zero."""
        shard, dim = like.new_zeros(like.shape), sharding.dim
        copied = 0
        for stored, starts in self._shards[key]:
            stored_start = starts[dim] if starts else 0
            offset = stored_start - sharding.start
            low = max(0, offset)
            count = min(sharding.unpadded_size, offset + stored.shape[dim]) - low
            if count > 0:
                shard.narrow(dim, low, count).copy_(stored.narrow(dim, low - offset, count))
                copied += count
        if copied != sharding.unpadded_size:
            raise ValueError(f"it lacks a part of {key}")
        return shard

    def read_state(self, name: str, like: Tensor, sharding: Sharding | None) -> dict[str, Tensor]:
        """Return the optimizer's state for a parameter, by kind."""
        kinds = sorted(self._kinds[name])
        return {kind: self.read(f"{name}/{kind}", like, sharding) for kind in kinds}
