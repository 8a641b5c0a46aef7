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
    """Write one safetensors file atomically."""
    on_cpu = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    with replacing(path) as partial:
        try:
            save_file(on_cpu, partial, metadata={"format": "pt", **metadata})
        except SafetensorError as error:  # which is what it raises for a full disk
            raise OSError(f"cannot write {path} ({one_line(error)})") from error
        partial.chmod(path.parent.stat().st_mode & 0o666)  # safetensors makes it private


def write_tensors(folder: Path, stem: str, tensors: Iterable[tuple[str, Tensor]]) -> None:
    """Write `tensors` into a staging folder, holding only one file's worth at a time.

    Files are named as Hugging Face names them, which needs their count, so they are renamed last.
    """
    names_by_file: list[list[str]] = []
    pending: dict[str, Tensor] = {}

    def flush() -> None:
        write_file(folder / f"{stem}.{len(names_by_file)}", pending, {})
        names_by_file.append(list(pending))
        pending.clear()

    size = 0
    for name, tensor in tensors:
        if pending and size + tensor.nbytes > MAX_FILE_BYTES:
            flush()
            size = 0
        pending[name] = tensor
        size += tensor.nbytes
    flush()

    if len(names_by_file) == 1:
        (folder / f"{stem}.0").rename(folder / f"{stem}.safetensors")
        return
    weight_map: dict[str, str] = {}
    for number, names in enumerate(names_by_file):
        file = f"{stem}-{number + 1:05d}-of-{len(names_by_file):05d}.safetensors"
        (folder / f"{stem}.{number}").rename(folder / file)
        weight_map |= dict.fromkeys(names, file)
    write_json(_index_path(folder, stem), {"weight_map": weight_map})


def tensor_files(folder: Path, stem: str) -> list[Path]:
    """Return the files that `write_tensors` wrote."""
    files = [f"{stem}.safetensors"]
    if (index := _index_path(folder, stem)).exists():
        files = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    return [folder / Path(file).name for file in files]


def read_tensors(folder: Path, stem: str) -> Iterator[tuple[str, Tensor]]:
    """Yield what `write_tensors` wrote, one tensor at a time."""
    for path in tensor_files(folder, stem):
        with safe_open(path, framework="pt") as stored:
            names = stored.keys()
            for name in names:
                yield name, stored.get_tensor(name)


def _index_path(folder: Path, stem: str) -> Path:
    return folder / f"{stem}.safetensors.index.json"
