"""Named tensors in safetensors: one file, or several with an index when they are large."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from retro.storage import replacing, write_json

MAX_FILE_BYTES = 5 * 10**9


def write_tensors(folder: Path, stem: str, tensors: Mapping[str, Tensor]) -> None:
    parts: list[dict[str, Tensor]] = [{}]
    size = 0
    for name, tensor in tensors.items():
        if parts[-1] and size + tensor.nbytes > MAX_FILE_BYTES:
            parts.append({})
            size = 0
        parts[-1][name] = tensor.detach().cpu().contiguous()
        size += tensor.nbytes
    numbered = (f"{stem}-{n + 1:05d}-of-{len(parts):05d}" for n in range(len(parts)))
    files = [f"{name}.safetensors" for name in (numbered if len(parts) > 1 else [stem])]
    for file, part in zip(files, parts, strict=True):
        with replacing(folder / file) as partial:
            save_file(part, partial, metadata={"format": "pt"})
            partial.chmod(folder.stat().st_mode & 0o666)  # safetensors makes it private
    if len(parts) > 1:
        weight_map = {name: file for file, part in zip(files, parts, strict=True) for name in part}
        write_json(_index_path(folder, stem), {"weight_map": weight_map})


def tensor_files(folder: Path, stem: str) -> list[Path]:
    files = [f"{stem}.safetensors"]
    if (index := _index_path(folder, stem)).exists():
        files = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    return [folder / Path(file).name for file in files]


def read_tensors(folder: Path, stem: str) -> Iterator[tuple[str, Tensor]]:
    for path in tensor_files(folder, stem):
        with safe_open(path, framework="pt") as stored:
            names = stored.keys()
            for name in names:
                yield name, stored.get_tensor(name)


def _index_path(folder: Path, stem: str) -> Path:
    return folder / f"{stem}.safetensors.index.json"
