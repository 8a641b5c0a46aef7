"""A training checkpoint. Each rank writes its own shards, and reads those that it needs.

A weight is stored under its name, and its optimizer state under that name and a kind, as in
`model.norm.weight/exp_avg`. A shard records where it starts in the full tensor, so any layout
can read what any other wrote.
"""

import json
import secrets
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping
from concurrent.futures import CancelledError
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from retro.checkpoint.region import Region
from retro.checkpoint.stored_model import Recipe
from retro.checkpoint.tensors import write_file
from retro.errors import one_line
from retro.parallel.collectives import all_gather_object
from retro.parallel.groups import Group
from retro.parallel.sharding import Sharding, local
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

T = TypeVar("T")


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
    regions: Mapping[str, Region],
    world: Group,
    cancelled: threading.Event,
) -> None:
    """Write a checkpoint, which appears at `folder` only once it is complete.

    Every rank calls this with the `regions` that it is to store. Once `cancelled` is set, it will
    not appear.
    """
    shards = {key: region.values for key, region in regions.items() if region.values.numel()}
    starts = {key: regions[key].starts for key in shards if any(regions[key].starts)}

    def begin() -> str:
        if world.rank == 0:
            _delete_leftovers(folder)
        return _staging_name()

    def write_shards() -> tuple[str, str]:
        staging.mkdir(parents=True, exist_ok=True)
        path = staging / f"rank-{world.rank:05d}.safetensors"
        write_file(path, shards, {"starts": json.dumps(starts)})
        return path.name, file_digest(path).hex()

    def commit() -> None:
        if world.rank != 0:
            return
        if tokenizer:
            tokenizer.save(staging)
        CHECKPOINT_FORMAT.write(staging, {**asdict(record), "files": files})
        folder.parent.mkdir(exist_ok=True)
        sync(staging)
        if cancelled.is_set():
            raise CancelledError
        staging.rename(folder)
        sync(folder.parent)  # before an older one is deleted

    # Rank 0 picks a new name, as NFS clients may have cached what an old one stood for.
    name, *_ = _on_all_ranks(begin, world)
    staging = folder.parent.with_name(name)  # so that `checkpoints/` has only whole ones
    try:
        files = dict(_on_all_ranks(write_shards, world))
        _on_all_ranks(commit, world)
    except BaseException:
        if world.rank == 0:
            delete(staging)
        raise


def _on_all_ranks(work: Callable[[], T], world: Group) -> list[T]:
    """Return every rank's result of `work()`. If any fails, all raise its error, and none waits."""
    outcome: T | Exception
    try:
        outcome = work()
    except Exception as error:
        outcome = error
    results = []
    for result in all_gather_object(outcome, world):
        if isinstance(result, Exception):
            raise result
        results.append(result)
    return results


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
        # For each key, its shards; for each weight, its kinds of optimizer state.
        self._shards: dict[str, list[Region]] = defaultdict(list)
        self._kinds: dict[str, set[str]] = defaultdict(set)
        with CHECKPOINT_FORMAT.reading(folder, SafetensorError):
            self.record, self.files = _open_manifest(folder)
            for path in self.files:
                with safe_open(path, framework="pt") as stored:
                    keys, starts = stored.keys(), json.loads(stored.metadata().get("starts", "{}"))
                    for key in keys:
                        shard = stored.get_tensor(key)
                        if shard.numel():
                            region = Region(shard, starts.get(key, [0] * shard.ndim))
                            self._shards[key].append(region)
                        name, _, kind = key.partition("/")
                        kinds = self._kinds[name]
                        if kind:
                            kinds.add(kind)

    @property
    def weight_names(self) -> list[str]:
        return list(self._kinds)

    def read_full(self, key: str) -> Tensor:
        """Return an unsharded tensor, by joining its shards."""
        shards = self._shards[key]
        if len(shards) == 1:
            return shards[0].values
        shape = [max(ends) for ends in zip(*(shard.ends for shard in shards), strict=True)]
        return self.read_into(shards[0].values.new_empty(shape), key, None)

    def read_into(self, shard: Tensor, key: str, sharding: Sharding | None) -> Tensor:
        """Fill this rank's `shard` of a tensor from the stored ones that overlap it."""
        with CHECKPOINT_FORMAT.reading(self.folder, RuntimeError):
            local(shard).zero_()  # for any padding
            region = Region.of(shard, sharding)
            if sum(map(region.copy_from, self._shards[key])) != region.values.numel():
                raise ValueError(f"it lacks {'a part of ' if self._shards[key] else ''}{key}")
        return shard

    def read_state(self, name: str, like: Tensor, sharding: Sharding | None) -> dict[str, Tensor]:
        """Return the optimizer's state for the parameter `like`, by kind."""
        state = {}
        for kind in sorted(self._kinds[name]):
            key = f"{name}/{kind}"
            first = self._shards[key][0].values
            if first.ndim:
                state[kind] = self.read_into(torch.empty_like(like.detach()), key, sharding)
            else:  # a step count, which the optimizer puts where it wants it
                state[kind] = first.clone()
        return state
