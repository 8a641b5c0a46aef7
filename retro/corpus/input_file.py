"""One file or pipe of a corpus, opened as bytes or as text."""

import bz2
import functools
import gzip
import io
import lzma
import os
import re
import shutil
import sys
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any, TextIO

from retro.corpus.records import BLOCK, UndecodableError, UnreadableError, without_nul
from retro.errors import RetroError, one_line

STANDARD_INPUT = "-"
_COMPRESSED = (".gz", ".gzip", ".zst", ".zstd", ".xz", ".bz2")
_GZIP = b"\x1f\x8b"
_XZ = b"\xfd7zXZ\0"
_BZIP2 = re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)")  # then a block, or the end
_ZSTD = (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")  # pzstd begins with a frame of its own


class InputFile:
    """A file or a pipe, which may be opened several times while its format is detected.

    Each opening starts at the beginning. For a pipe that holds until `stop_recording`.
    """

    def __init__(self, path: str, name: str, encoding: str, is_named: bool) -> None:
        self.path = path
        self.name = name  # in the corpus
        self.encoding = encoding
        self.is_named = is_named  # by the user, not found in a folder or by a pattern
        self.is_pipe = is_named and (path == STANDARD_INPUT or not os.path.isfile(path))
        stem, suffix = os.path.splitext(path.lower())
        self.is_compressed = suffix in _COMPRESSED
        if self.is_compressed:
            _, suffix = os.path.splitext(stem)
        self.suffix = suffix  # ".csv" for a.csv.gz too
        self.first_bytes = b""  # after decompression, once it has been opened
        self._pipe: _Pipe | None = None

    def __str__(self) -> str:
        if self.path == STANDARD_INPUT:
            return "standard input"
        return printable(self.path)

    @functools.cached_property
    def real_path(self) -> Path | None:
        """The absolute path with links resolved, or None for a pipe."""
        if self.is_pipe:
            return None
        return Path(os.path.realpath(self.path))

    @contextmanager
    def open_bytes(self, seekable: bool = False) -> Iterator[IO[bytes]]:
        """Open the file, and decompress it if its first bytes show that it is compressed.

        The suffix is not trusted, as downloads often have the wrong one.
        """
        damage: tuple[type[Exception], ...] = (EOFError, gzip.BadGzipFile, zlib.error)
        try:
            with ExitStack() as stack:
                stream: Any = stack.enter_context(self._open_raw(seekable))
                start = stream.peek(10)
                if start.startswith(_GZIP):
                    stream = stack.enter_context(gzip.open(stream))
                elif start.startswith(_XZ):
                    damage = (EOFError, lzma.LZMAError)
                    stream = stack.enter_context(lzma.open(stream))
                elif _BZIP2.match(start):
                    damage = (EOFError, OSError)
                    stream = stack.enter_context(bz2.open(stream))
                elif start.startswith(_ZSTD):
                    from backports import zstd

                    damage = (EOFError, zstd.ZstdError)
                    stream = stack.enter_context(zstd.open(stream))
                self.first_bytes = stream.peek(512)[:512]
                yield stream
        except damage as error:
            raise self.damaged("compressed", error) from None
        except UnicodeError as error:
            cause = getattr(error, "reason", error)
            raise UndecodableError(str(self), self.encoding, cause) from None
        except OSError as error:
            raise RetroError(
                f"cannot read {self} ({error.strerror}); make it readable, or leave it out"
            ) from None

    @contextmanager
    def open_text(self, errors: str = "strict") -> Iterator[TextIO]:
        with self.open_bytes() as stream, io.TextIOWrapper(stream, self.encoding, errors) as text:
            yield text

    def sample(self, characters: int = BLOCK) -> str:
        """Return the first `characters` of the text."""
        with self.open_text(errors="surrogateescape") as stream:
            start = without_nul(stream.read(min(characters, 4096)))
            return (start + stream.read(characters - len(start))).removeprefix("\ufeff")

    def stop_recording(self) -> None:
        """Stop saving a pipe's bytes for replay, once its format is known."""
        if self._pipe:
            self._pipe.is_recording = False

    def close(self) -> None:
        if self._pipe:
            self._pipe.recording.close()
            if self.path != STANDARD_INPUT:
                self._pipe.stream.close()

    def damaged(self, kind: str, error: Exception) -> UnreadableError:
        """Return the error for a file that the parser of the format `kind` has failed on."""
        return UnreadableError(
            f"{self} is a damaged or incomplete {kind} file ({one_line(error)}); "
            "get it again, or leave it out"
        )

    def _open_raw(self, seekable: bool) -> IO[bytes]:
        if not self.is_pipe:
            return open(self.path, "rb")
        if not self._pipe:
            if self.path == STANDARD_INPUT:
                self._pipe = _Pipe(sys.stdin.buffer)
            else:
                self._pipe = _Pipe(open(self.path, "rb"))  # noqa: SIM115
        if seekable:
            return self._pipe.read_to_end()
        return io.BufferedReader(_Replay(self._pipe), BLOCK)


class _Pipe:
    """A stream whose bytes are recorded in a temporary file, so that they can be read again."""

    def __init__(self, stream: IO[bytes]) -> None:
        self.stream = stream
        self.recording = tempfile.TemporaryFile()  # noqa: SIM115
        self.is_recording = True

    def read(self, position: int, size: int) -> bytes:
        self.recording.seek(position)
        if data := self.recording.read(size):
            return data
        data = self.stream.read(size)
        if self.is_recording:
            self.recording.write(data)
        return data

    def read_to_end(self) -> IO[bytes]:
        """Record the rest of the stream, and return the recording, which is seekable."""
        self.recording.seek(0, os.SEEK_END)
        shutil.copyfileobj(self.stream, self.recording)
        self.recording.seek(0)
        return self.recording


class _Replay(io.RawIOBase):
    """One reading of a `_Pipe`, from its start."""

    def __init__(self, pipe: _Pipe) -> None:
        self._pipe, self._position = pipe, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._pipe.read(self._position, len(buffer))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


def printable(name: str) -> str:
    """Return a file name with its undecodable bytes escaped."""
    return os.fsencode(name).decode(errors="backslashreplace")
