"""The passages of one segment's documents, with their texts, and the indexes that find them."""

import array
import hashlib
import itertools
import json
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from retro.corpus.documents import Document, Source
from retro.errors import require
from retro.retrieval.passages.cutting import cut_passages
from retro.retrieval.passages.words import rough_words, terms_of_rough
from retro.storage import Format
from retro.store.arrays import Array, map_arrays, save_arrays
from retro.store.packed_texts import PackedTexts
from retro.store.segments import Segment

PASSAGES_FORMAT = Format("passage index", "passages.json", 1, made_by="`retro.prepare`")
ARRAYS = "arrays.bin"
_FILE_NAME = re.compile(r"([^/]+?)(\.[a-zA-Z]\w{0,4})+$")
_MOST_HEADING_CHARACTERS = 200

T = TypeVar("T")
# From texts and their digests to their vectors [texts, width].
Embed = Callable[[Sequence[str], Array], Array]


class PassageShard:
    """A mapped folder that belongs to `segment`, and numbers documents as that does.

    It is apart from the segment so that it can be written again, while the tokens and their
    neighbours stay.
    """

    def __init__(self, folder: Path, segment: Segment) -> None:
        self.folder, self.segment = folder, segment
        manifest = PASSAGES_FORMAT.read(folder)
        with PASSAGES_FORMAT.reading(folder):
            require(
                manifest["segment"] == segment.fingerprints,
                f"{folder} was built for other text; run `retro.prepare` again",
            )
            arrays = map_arrays(folder / ARRAYS, manifest["arrays"])
            self.texts = PackedTexts.within(arrays, "texts")
            self._details = PackedTexts.within(arrays, "details")
            self._sources = PackedTexts.within(arrays, "sources")
            self._source_numbers = arrays["source_numbers"]
            self.first_passage = arrays["first_passage"]  # of each document, and then the total
            self.places = arrays["places"]  # [passages, 4]: start, end, line, and page or 0
            self.digests = arrays["digests"]  # by which copies are recognised
            self.lengths = arrays["lengths"]  # in terms
            self.terms = arrays["terms"]  # their hashes, ascending
            self.first_posting = arrays["first_posting"]  # of each term, and then the total
            self.postings = arrays["postings"]  # the passages that hold a term
            self.counts = arrays["counts"]  # how often they do
            self.vectors = arrays.get("vectors")

    def __len__(self) -> int:
        return len(self.places)

    def details(self, document: int) -> dict[str, Any]:
        """Return the `Document.details` of one of the segment's documents."""
        return json.loads(self._details[document])

    def sources(self) -> list[Source | None]:
        """Return the file that each document came from, where that is known."""
        known = [Source.from_json(text) for text in self._sources]
        return [known[number] for number in self._source_numbers.tolist()]

    def documents(self, numbers: Iterable[int] | None = None) -> Iterator[Document]:
        """Yield the documents `numbers`, or else all, as they were given."""
        ids, sources = self.segment.read_ids(), self.sources()
        for n in range(len(ids)) if numbers is None else numbers:
            yield Document(ids[n], self.texts[n], sources[n], **self.details(n))

    @staticmethod
    def write(
        folder: Path,
        segment: Segment,
        documents: Iterable[Document],
        passage_words: int,
        embed: Embed | None,
    ) -> None:
        """Cut and index `documents`, which are those of `segment`."""
        documents = list(documents)
        places, texts, first_passage = [], [], [0]
        for document in documents:
            heading = heading_of(document.id, document.metadata)
            for place in _places(document, passage_words):
                places.append(place)
                texts.append((heading, document.text[place[0] : place[1]]))
            first_passage.append(len(places))
        sources = {x: n for n, x in enumerate(dict.fromkeys(x.source for x in documents))}
        arrays = {
            **PackedTexts.pack((x.text for x in documents), "texts"),
            **PackedTexts.pack((json.dumps(x.details) for x in documents), "details"),
            **PackedTexts.pack(map(json.dumps, sources), "sources"),
            "source_numbers": np.array([sources[x.source] for x in documents], np.int32),
            "first_passage": np.array(first_passage, np.int64),
            "places": np.array(places, np.int32).reshape(-1, 4),
            "digests": hashes_of(text for _, text in texts),
            **_postings(texts),
        }
        if embed and texts:
            arrays["vectors"] = embed([text for _, text in texts], arrays["digests"])
        folder.mkdir(parents=True)
        save_arrays(folder / ARRAYS, arrays.values())
        PASSAGES_FORMAT.write(folder, {"segment": segment.fingerprints, "arrays": list(arrays)})


def heading_of(document_id: str, metadata: dict[str, Any]) -> str:
    """Return what a document is called: its title, or else its file's name without the suffix.

    Each of its passages is found by these words too, as a paragraph often omits its subject.
    """
    file_name = _FILE_NAME.fullmatch(document_id.rpartition("/")[2][-_MOST_HEADING_CHARACTERS:])
    heading = metadata.get("title") or (file_name[1] if file_name else "")
    return str(heading)[:_MOST_HEADING_CHARACTERS]


def hashes_of(texts: Iterable[str]) -> Array:
    """Return a 63-bit hash of each of `texts`."""
    digests = b"".join(hashlib.blake2b(text.encode(), digest_size=8).digest() for text in texts)
    return np.frombuffer(digests, "<i8") & np.iinfo(np.int64).max


def _places(document: Document, passage_words: int) -> Iterator[tuple[int, int, int, int]]:
    """Yield the start, end, line and page of each passage. Without pages, that is 0."""
    text, pages = document.text, document.page_starts
    line, counted = 1, 0
    for start, end, _ in cut_passages(text, passage_words, pages):
        line += text.count("\n", counted, start)
        counted = start
        yield start, end, line, bisect_right(pages, start)


def _postings(passages: Sequence[tuple[str, str]]) -> dict[str, Array]:
    """Return the arrays of BM25's index, for passages that are a heading and a text."""
    # Most words repeat, so each distinct one is analysed once, and NumPy then spells them all out.
    words, word_counts, distinct_words = _numbered(rough_words(" ".join(x)) for x in passages)
    spellings, term_counts, vocabulary = _numbered(map(terms_of_rough, distinct_words))
    terms, ranks = np.unique(hashes_of(vocabulary), return_inverse=True)
    sizes = term_counts[words]
    shifts = term_counts.cumsum()[words] - sizes.cumsum()
    found = ranks[spellings][np.repeat(shifts, sizes) + np.arange(sizes.sum())]
    holders = np.repeat(np.repeat(np.arange(len(passages)), word_counts), sizes)
    lengths = np.bincount(holders, minlength=len(passages))
    pairs, counts = np.unique(found << 32 | holders, return_counts=True)
    return {
        "lengths": lengths.astype(np.float32),
        "terms": terms,
        "first_posting": np.searchsorted(pairs >> 32, np.arange(len(terms) + 1)).astype(np.uint32),
        "postings": pairs.astype(np.uint16 if len(passages) <= 1 << 16 else np.uint32),
        "counts": np.minimum(counts, 255).astype(np.uint8),
    }


def _numbered(lists: Iterable[Sequence[T]]) -> tuple[Array, Array, list[T]]:
    """Number the distinct items. Return every item's number, each list's length, and the items."""
    numbers: dict[T, int] = defaultdict(itertools.count().__next__)
    found, lengths = array.array("i"), array.array("q")
    for items in lists:
        found.fromlist([*map(numbers.__getitem__, items)])
        lengths.append(len(items))
    return np.asarray(found), np.asarray(lengths), list(numbers)
