"""A training checkpoint. Each rank writes its own pieces, and reads those that it needs.

A weight is stored under its name, and its optimizer state under that name and a kind, as in
`model.norm.weight/exp_avg`. A piece says where it lies in the whole tensor, so any layout can
read what any other wrote.
"""

import json
from collections import defaultdict
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from retro.checkpoint.tensors import tensor_files, write_file
from retro.errors import one_line
from retro.parallel.groups import Group
from retro.parallel.sharding import Sharding
from retro.parallel.transfers import from_every_rank, wait_for_all
from retro.storage import PARSE_ERRORS, Format, NewerFormatError, file_digest, staged_folder

CHECKPOINT_FORMAT = Format("checkpoint", "checkpoint.json", 2, made_by="retro train")
_MISSING_OR_MALFORMED = (*PARSE_ERRORS, SafetensorError)


@dataclass(frozen=True)
class Progress:
    step: int
    seconds: float  # spent on training so far
    loss_scaler: dict[str, Any] | None  # of fp16 training


def checkpoints_in(folder: Path) -> list[Path]:
    """Oldest first."""
    found = (path for path in folder.glob("step-*") if path.name[5:].isdigit())
    return sorted(found, key=step_of)


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))


def write_checkpoint(
    folder: Path,
    staging: Path,
    progress: Progress,
    tensors: Mapping[str, Tensor],
    shardings: Mapping[str, Sharding],
    world: Group,
) -> None:
    """Every rank calls this, with `tensors` that no other gives. `folder` appears only if whole."""
    pieces, starts = dict(tensors), {}
    for key, tensor in tensors.items():
        if tensor.ndim and (sharding := shardings.get(key.partition("/")[0])):
            pieces[key] = tensor.narrow(sharding.dim, 0, sharding.real_size)
            starts[key] = [sharding.start * (dim == sharding.dim) for dim in range(tensor.ndim)]
    with ExitStack() as stack:
        if world.rank == 0:
            stack.enter_context(staged_folder(folder, staging))
        wait_for_all(world)
        path = staging / f"rank-{world.rank:05d}.safetensors"
        write_file(path, pieces, {"starts": json.dumps(starts)})
        files = dict(from_every_rank((path.name, file_digest(path).hex()), world))
        if world.rank == 0:
            CHECKPOINT_FORMAT.write(staging, {**asdict(progress), "files": files})
    wait_for_all(world)


def _open_manifest(folder: Path) -> tuple[Progress, dict[Path, str | None]]:
    """With each file's SHA-256. Version 1 has none, and its files hold whole tensors."""
    manifest = CHECKPOINT_FORMAT.read(folder)
    if "files" not in manifest:
        paths = [*tensor_files(folder, "model"), *tensor_files(folder, "optimizer")]
        return Progress(**manifest), dict.fromkeys(paths)
    files = manifest.pop("files")
    return Progress(**manifest), {folder / Path(name).name: files[name] for name in files}


def damage_in(folder: Path, world: Group) -> str | None:
    """What is wrong with a checkpoint, if anything. The ranks share the reading, and all agree."""
    return next(filter(None, from_every_rank(_damage_in_share(folder, world), world)), None)


def _damage_in_share(folder: Path, world: Group) -> str | None:
    if not CHECKPOINT_FORMAT.is_in(folder):
        return f"{CHECKPOINT_FORMAT.manifest} is missing"
    name = CHECKPOINT_FORMAT.manifest
    try:
        progress, files = _open_manifest(folder)
        if progress.step != step_of(folder):
            return f"{name} is that of step {progress.step}"
        if not files:
            return f"{name} lists no files"
        for path in list(files)[world.rank :: world.size]:
            name = path.name
            if files[path] and files[path] != file_digest(path).hex():
                return f"{name} does not match its checksum"
            safe_open(path, framework="pt")
    except NewerFormatError:
        raise
    except _MISSING_OR_MALFORMED as error:
        return f"{name} cannot be read: {one_line(error.__cause__ or error)}"
    return None


class Checkpoint:
    """Maps the files, so that a rank reads no more than it asks for."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._pieces: dict[str, list[tuple[Tensor, list[int] | None]]] = defaultdict(list)
        self._kinds: dict[str, set[str]] = defaultdict(set)
        with CHECKPOINT_FORMAT.reading(folder, SafetensorError):
            self.progress, files = _open_manifest(folder)
            for path in files:
                with safe_open(path, framework="pt") as stored:
                    keys, starts = stored.keys(), json.loads(stored.metadata().get("starts", "{}"))
                    for key in keys:
                        self._pieces[key].append((stored.get_tensor(key), starts.get(key)))
                        name, _, kind = key.partition("/")
                        self._kinds[name] |= {kind} - {""}

    def read(self, key: str, like: Tensor, sharding: Sharding | None) -> Tensor:
        """This rank's shard of a tensor, for a parameter `like`."""
        with CHECKPOINT_FORMAT.reading(self.folder, RuntimeError):
            if not self._pieces[key]:
                raise ValueError(f"it lacks {key}")
            first = self._pieces[key][0][0]
            if not first.ndim:  # a step count, which the optimizer puts where it wants it
                return first.clone()
            if sharding is None:
                return first.to(like.device, copy=True)
            shard, dim, found = like.new_zeros(like.shape), sharding.dim, 0
            for piece, starts in self._pieces[key]:
                offset = (starts[dim] if starts else 0) - sharding.start
                low, high = max(0, offset), min(sharding.real_size, offset + piece.shape[dim])
                if (count := high - low) > 0:
                    shard.narrow(dim, low, count).copy_(piece.narrow(dim, low - offset, count))
                    found += count
            if found != sharding.real_size:
                raise ValueError(f"it lacks a part of {key}")
            return shard

    def read_state(self, name: str, like: Tensor, sharding: Sharding | None) -> dict[str, Tensor]:
        """The optimizer's state for a parameter, by kind."""
        kinds = sorted(self._kinds[name])
        return {kind: self.read(f"{name}/{kind}", like, sharding) for kind in kinds}
