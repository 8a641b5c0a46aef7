"""Reading a `.nemo` archive. Nothing is extracted under a name of its choosing, or executed."""

import gzip
import lzma
import pickle
import posixpath
import shutil
import tarfile
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import torch
import yaml
from torch import Tensor

from retro.errors import RetroError, one_line, require

CONFIG = "model_config.yaml"
MAX_MEMBERS = 4096
MAX_CONFIG_BYTES = 1 << 20
MAX_ARTIFACT_BYTES = 1 << 28
_DAMAGE = (tarfile.TarError, EOFError, zlib.error, gzip.BadGzipFile, lzma.LZMAError)


class Archive:
    """The regular files of a tar archive, or of a folder that one was unpacked into."""

    def __init__(self, path: Path, tar: tarfile.TarFile | None, scratch: Path) -> None:
        self.path, self._tar, self._scratch = path, tar, scratch
        self._members: dict[str, Any] = _tar_members(tar, path) if tar else _folder_members(path)

    @property
    def names(self) -> list[str]:
        return list(self._members)

    def _open(self, name: str) -> IO[bytes]:
        require(name in self._members, f"{self.path} has no {name}; give a whole .nemo archive")
        member = self._members[name]
        file = self._tar.extractfile(member) if self._tar else member.open("rb")
        assert file is not None, "only regular files are listed"
        return file

    def read(self, name: str, limit: int = MAX_ARTIFACT_BYTES) -> bytes:
        """Return a file's bytes, of which there may be at most `limit`."""
        with self._open(name) as file:
            content = file.read(limit + 1)
        require(len(content) <= limit, f"{name} in {self.path} is over {limit:,} bytes; check it")
        return content

    def artifact(self, reference: object) -> bytes | None:
        """Return the file that a config value refers to, or None if the archive lacks it."""
        name = posixpath.basename(str(reference).removeprefix("nemo:"))
        if reference and name in self._members:
            return self.read(name)
        return None

    def yaml(self, name: str, content: bytes | None = None) -> dict[str, Any]:
        """Parse the file `name`, or its `content` if that has been read already."""
        if content is None:
            content = self.read(name, MAX_CONFIG_BYTES)
        try:
            values = yaml.load(content, _TreeLoader)
        except (yaml.YAMLError, RecursionError, ValueError) as error:
            raise RetroError(
                f"{name} in {self.path} cannot be read ({one_line(error)}); correct it"
            ) from error
        require(isinstance(values, dict), f"{name} in {self.path} holds no keys; correct it")
        return values

    def tensors(self, name: str) -> dict[str, Tensor]:
        """Load a state dict, by way of a temporary file, as gzip is slow to seek backwards."""
        with self._open(name) as member, tempfile.TemporaryFile(dir=self._scratch) as file:
            shutil.copyfileobj(member, file)
            file.seek(0)
            try:
                state = torch.load(file, map_location="cpu", weights_only=True)
            except pickle.UnpicklingError:
                raise RetroError(
                    f"{name} in {self.path} is not a file of tensors alone, and is not run; copy "
                    "the archive again, or save the model's state_dict by itself"
                ) from None
            except Exception as error:  # a damaged zip or pickle fails in many ways
                raise RetroError(
                    f"{name} in {self.path} is damaged ({one_line(error)}); copy the archive again"
                ) from error
        require(isinstance(state, dict), f"{name} in {self.path} is not a state dict; save one")
        return {str(key): value for key, value in state.items() if isinstance(value, Tensor)}


def _folder_members(folder: Path) -> dict[str, Path]:
    files = (file for pattern in ("*", "*/*") for file in folder.glob(pattern))
    return {file.relative_to(folder).as_posix(): file for file in files if file.is_file()}


def _tar_members(tar: tarfile.TarFile, path: Path) -> dict[str, tarfile.TarInfo]:
    """Return the regular files, by their names relative to the folder that holds the config."""
    members = {}
    for count, member in enumerate(tar):
        require(count < MAX_MEMBERS, f"{path} has over {MAX_MEMBERS} members; give a .nemo file")
        if member.isfile():
            members[posixpath.normpath(member.name)] = member
    while tar.fileobj and tar.fileobj.read(1 << 20):  # gzip checks its sum at the end
        pass
    # An archive that was packed again by hand often has its files inside a folder.
    configs = [name for name in members if posixpath.basename(name) == CONFIG]
    prefix = min(configs, key=len, default="").removesuffix(CONFIG)
    return {name.removeprefix(prefix): member for name, member in members.items()}


class _TreeLoader(yaml.SafeLoader):
    """A YAML loader that refuses aliases, by which a small file can stand for a vast value."""

    def compose_node(self, parent: Any, index: Any) -> Any:
        if self.check_event(yaml.AliasEvent):
            raise yaml.YAMLError("it has an alias; write the value out")
        return super().compose_node(parent, index)


@contextmanager
def open_archive(path: Path, scratch: Path) -> Iterator[Archive]:
    """Open an archive or its unpacked folder. `scratch` needs room for one rank's weights."""
    try:
        with ExitStack() as stack:
            tar = None if path.is_dir() else stack.enter_context(tarfile.open(path))
            yield Archive(path, tar, scratch)
    except _DAMAGE as error:
        raise RetroError(
            f"{path} is truncated, or is not a .nemo archive; copy it again, or give a data set's "
            ".idx file"
        ) from error
