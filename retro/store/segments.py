"""Segments: folders of tokenized documents, which never change once written."""

import hashlib
import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import numpy as np

from retro.storage import Format, fingerprint, write_json
from retro.store.arrays import Array, map_array, map_bytes, save_array
from retro.store.build_group import in_threads
from retro.store.spool import Spool
from retro.tokenizer import Tokenizer

EncodedDocument = tuple[str, int, Array]  # its id, the digest of its text, and its tokens
T = TypeVar("T")

SEGMENT_FORMAT = Format("token segment", "segment.json", 2, made_by="`retro.prepare`")
SEGMENT_BYTES = 1 << 25
_BYTES_PER_DOCUMENT = 256  # for what each costs beside its text
_CHARACTERS_PER_CALL = 1 << 16


class Segment:
    """A mapped folder of whole documents. Those that we tokenized end with end-of-text."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        manifest = SEGMENT_FORMAT.read(folder)
        with SEGMENT_FORMAT.reading(folder):
            # A merged segment keeps the fingerprints of its inputs, which runs have stored.
            self.fingerprints: list[str] = manifest.get("merged") or [manifest["fingerprint"]]
            self.tokenizer: str = manifest["tokenizer"]
            self.tokens = map_array(folder / "tokens.npy")
            self.offsets = map_array(folder / "offsets.npy")
            self.digests = map_array(folder / "digests.npy")
            self._ids = map_bytes(folder / "ids.json")
            self.signatures: Array | None = None
            if manifest.get("signatures"):
                self.signatures = map_array(folder / "signatures.npy")

    def read_ids(self) -> list[str]:
        """Return the documents' ids, without keeping them in memory as `ids` does."""
        with SEGMENT_FORMAT.reading(self.folder):
            return list(json.loads(self._ids.tobytes()))

    ids = cached_property(read_ids)

    @staticmethod
    def write(
        folder: Path,
        documents: Iterable[EncodedDocument],
        tokenizer: Tokenizer,
        signatures: Array | None = None,
        merged: Sequence[str] = (),
    ) -> None:
        """Write `documents`. `merged` has the fingerprints of the segments that they come from."""
        ids, digests, tokens = zip(*documents, strict=True)
        arrays = {
            "tokens": np.concatenate(tokens),
            "offsets": np.cumsum([0, *map(len, tokens)], dtype=np.int64),
            "digests": np.array(digests, dtype=np.int64),
        }
        folder.mkdir(parents=True)
        for name, array in arrays.items():
            save_array(folder / f"{name}.npy", array)
        write_json(folder / "ids.json", ids)
        content = _content_fingerprint(ids, arrays.values())
        if signatures is not None:
            save_array(folder / "signatures.npy", signatures)
        manifest = {
            "tokenizer": tokenizer.fingerprint,
            "fingerprint": content,
            "signatures": signatures is not None,
            "merged": merged,
        }
        SEGMENT_FORMAT.write(folder, manifest)


def _content_fingerprint(ids: Sequence[str], arrays: Iterable[Array]) -> str:
    return fingerprint(ids, *(hashlib.sha256(array.data).digest() for array in arrays))


def cut_into_segments(sizes: Array, limit: int = SEGMENT_BYTES) -> list[slice]:
    """Cut documents with `sizes` into runs of about `limit` bytes."""
    numbers = np.cumsum(sizes + _BYTES_PER_DOCUMENT) // limit
    starts = np.flatnonzero(np.diff(numbers, prepend=-1)).tolist()
    return list(itertools.starmap(slice, itertools.pairwise([*starts, len(sizes)])))


def token_type(tokenizer: Tokenizer) -> type[np.unsignedinteger]:
    """Return the type in which `tokenizer`'s ids are stored."""
    return np.uint16 if tokenizer.vocab_size <= 1 << 16 else np.uint32


def tokenized(spool: Spool, tokenizer: Tokenizer, threads: int) -> Iterator[EncodedDocument]:
    """Tokenize all of `spool` in memory. The threads share even a single document."""
    dtype = token_type(tokenizer)

    def encode(bundle: list[tuple[int, str]]) -> list[tuple[int, Array]]:
        return [(n, np.fromiter(tokenizer.encode_lazily(text), dtype)) for n, text in bundle]

    pieces = (
        (n, piece) for n, (_, text) in enumerate(spool) for piece in tokenizer.split_text(text)
    )
    bundles = _bundles(pieces, _CHARACTERS_PER_CALL, lambda piece: len(piece[1]))
    encoded: list[list[Array]] = [[] for _ in range(len(spool))]
    for number, tokens in itertools.chain.from_iterable(in_threads(encode, bundles, threads)):
        encoded[number].append(tokens)
    ending = np.array([tokenizer.eos_id] if tokenizer.eos_id >= 0 else [], dtype)
    documents = (np.concatenate([*found, ending]) for found in encoded)
    return zip(spool.ids(), spool.digests.tolist(), documents, strict=True)


def _bundles(items: Iterable[T], limit: int, size: Callable[[T], int]) -> Iterator[list[T]]:
    """Group `items` into lists, ending each as soon as its sizes add up to `limit`."""
    bundle, filled = [], 0
    for item in items:
        bundle.append(item)
        filled += size(item)
        if filled >= limit:
            yield bundle
            bundle, filled = [], 0
    yield bundle
