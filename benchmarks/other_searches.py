"""bm25s and tantivy, each finding every chunk's neighbours in other documents, on all cores.

They are given their terms ready-made, and neither is asked to leave out copies of a passage.
"""

import multiprocessing
from functools import partial
from itertools import pairwise
from pathlib import Path

import bm25s
import numpy as np
import tantivy

from retro.config import DatabaseConfig
from retro.retrieval.index.postings import hash_terms
from retro.store.arrays import ABSENT, Array, batches
from retro.store.build_group import count_cores

WIDTH = DatabaseConfig.num_neighbors


def terms_of(tokens: Array, orders: tuple[int, ...]) -> list[list[int]]:
    """Return each chunk's terms, numbered from 0. A chunk too short for any gets term 0."""
    hashes = tokens if orders == (1,) else hash_terms(tokens, np.array(orders))
    numbers = np.unique(hashes, return_inverse=True)[1].reshape(hashes.shape)
    return [
        row[present].tolist() or [0] for row, present in zip(numbers, hashes != ABSENT, strict=True)
    ]


def with_bm25s(terms: list[list[int]], first_chunk: Array, folder: Path) -> Array:
    """Return the neighbours [chunks, 10] that bm25s finds with its Numba back end."""
    index = bm25s.BM25(backend="numba")
    vocabulary = {str(number): number for number in range(1 + max(map(max, terms)))}
    index.index((terms, vocabulary), show_progress=False)
    index.save(folder, show_progress=False)
    found = []
    for start, stop in pairwise(first_chunk):
        mask = np.ones(len(terms), np.float32)
        mask[start:stop] = 0
        chunks, scores = index.retrieve(
            terms[start:stop],
            k=WIDTH,
            n_threads=count_cores(),
            weight_mask=mask,
            show_progress=False,
        )
        found.append(np.where(scores > 0, chunks, ABSENT))
    return np.concatenate(found)


def with_tantivy(texts: list[str], first_chunk: Array, folder: Path) -> Array:
    """Return the neighbours [chunks, 10] that tantivy finds, in processes to avoid the GIL."""
    schema = tantivy.SchemaBuilder()
    schema.add_text_field("terms", tokenizer_name="whitespace", index_option="freq")
    schema.add_unsigned_field("document", indexed=True)
    schema.add_unsigned_field("chunk", fast=True)
    folder.mkdir()
    # One writer makes one segment, which is the fastest to search.
    writer = tantivy.Index(schema.build(), str(folder)).writer(1 << 30, num_threads=1)
    owners = np.repeat(np.arange(len(first_chunk) - 1), np.diff(first_chunk)).tolist()
    for chunk, (text, owner) in enumerate(zip(texts, owners, strict=True)):
        entry = tantivy.Document(terms=text)
        entry.add_unsigned("document", owner)
        entry.add_unsigned("chunk", chunk)
        writer.add_document(entry)
    writer.commit()
    writer.wait_merging_threads()
    work = [(texts[rows], owners[rows]) for rows in batches(len(texts), 2048)]
    with multiprocessing.get_context("fork").Pool(count_cores()) as pool:
        return np.concatenate(pool.starmap(partial(_search_tantivy, folder), work, chunksize=1))


def _search_tantivy(folder: Path, texts: list[str], owners: list[int]) -> Array:
    index = tantivy.Index.open(str(folder))
    searcher, schema, found = index.searcher(), index.schema, np.full((len(texts), WIDTH), ABSENT)
    term, occur = partial(tantivy.Query.term_query, schema), tantivy.Occur
    for row, text, owner in zip(found, texts, owners, strict=True):
        any_term = [(occur.Should, term("terms", x, "freq")) for x in text.split()]
        query = tantivy.Query.boolean_query([*any_term, (occur.MustNot, term("document", owner))])
        hits = searcher.search(query, WIDTH, count=False).hits
        row[: len(hits)] = searcher.fast_field_values("chunk", [address for _, address in hits])
    return found
