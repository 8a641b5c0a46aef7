"""Strings that are stored compressed, and of which any part can be read by itself."""

from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache, partial

import numpy as np
from backports import zstd

from retro.errors import RetroError
from retro.store.arrays import Array

_BLOCK = 1 << 14  # characters


class PackedTexts:
    """A list of strings that are joined, and cut into blocks that are compressed one by one."""

    def __init__(self, starts: Array, block_starts: Array, blocks: Array) -> None:
        self._starts = starts  # each string's first character, and then the total
        # Short strings that are read in order share a block.
        self._block = lru_cache(maxsize=1)(partial(_decompressed, block_starts, blocks))

    @staticmethod
    def pack(texts: Iterable[str], name: str) -> dict[str, Array]:
        """Return the arrays that hold `texts`, under keys that start with `name`."""
        texts = list(texts)
        joined = "".join(texts)
        starts = range(0, len(joined), _BLOCK)
        blocks = [zstd.compress(joined[n : n + _BLOCK].encode()) for n in starts]
        return {
            f"{name}.starts": np.cumsum([0, *map(len, texts)]),
            f"{name}.block_starts": np.cumsum([0, *map(len, blocks)]),
            f"{name}.blocks": np.frombuffer(b"".join(blocks), np.uint8),
        }

    @classmethod
    def within(cls, arrays: Mapping[str, Array], name: str) -> "PackedTexts":
        """Open the strings that `pack` has put among `arrays`."""
        return cls(*(arrays[f"{name}.{key}"] for key in ("starts", "block_starts", "blocks")))

    def __iter__(self) -> Iterator[str]:
        return map(self.__getitem__, range(len(self._starts) - 1))

    def __getitem__(self, number: int) -> str:
        return self.read(number, 0, self.length(number))

    def length(self, number: int) -> int:
        """Count the characters of the string `number`."""
        return int(self._starts[number + 1] - self._starts[number])

    def read(self, number: int, start: int, end: int) -> str:
        """Return the characters `start:end` of the string `number`, which must have them."""
        first, skipped = divmod(int(self._starts[number]) + start, _BLOCK)
        count = -(-(skipped + end - start) // _BLOCK)
        text = "".join(map(self._block, range(first, first + count)))
        return text[skipped : skipped + end - start]


def _decompressed(starts: Array, blocks: Array, number: int) -> str:
    try:
        return zstd.decompress(blocks[starts[number] : starts[number + 1]].data).decode()
    except (zstd.ZstdError, UnicodeError, IndexError) as error:
        raise RetroError("a database's text is damaged; retro db verify names the file") from error
