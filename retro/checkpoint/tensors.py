"""Named tensors in safetensors: one file, or several with an index when they are large."""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from retro.errors import one_line
from retro.storage import replacing, write_json

MAX_FILE_BYTES = 5 * 10**9


def write_file(path: Path, tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> None:
    on_cpu = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    with replacing(path) as partial:
        try:
            save_file(on_cpu, partial, metadata={"format": "pt", **metadata})
        except SafetensorError as error:  # which is what it raises for a full disk
            raise OSError(f"cannot write {path} ({one_line(error)})") from error
        partial.chmod(path.parent.stat().st_mode & 0o666)  # safetensors makes it private


def write_tensors(folder: Path, stem: str, tensors: Iterable[tuple[str, Tensor]]) -> None:
    """Fill a staging folder, and hold no more than one file's tensors at a time."""
    parts: list[list[str]] = []
    part: dict[str, Tensor] = {}

    def flush() -> None:
        write_file(folder / f"{stem}.{len(parts)}", part, {})
        parts.append(list(part))
        part.clear()

    size = 0
    for name, tensor in tensors:
        if part and size + tensor.nbytes > MAX_FILE_BYTES:
            flush()
            size = 0
        part[name] = tensor
        size += tensor.nbytes
    flush()
    numbered = (f"{stem}-{n + 1:05d}-of-{len(parts):05d}" for n in range(len(parts)))
    files = [f"{name}.safetensors" for name in (numbered if len(parts) > 1 else [stem])]
    for number, file in enumerate(files):
        (folder / f"{stem}.{number}").rename(folder / file)
    if len(parts) > 1:
        weight_map = {
            name: file for file, names in zip(files, parts, strict=True) for name in names
        }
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
