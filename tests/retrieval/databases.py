"""What the tests of databases share."""

import random

import numpy as np

from retro.config import DatabaseConfig

SPLITS = ("train", "validation")


def settings(**changes):
    sizes = {"vocab_size": 401, "chunk_size": 8, "validation_fraction": 0.15}
    return DatabaseConfig(**sizes | changes)


def prose(seed, words=60):
    """No two seeds give texts with a long run of words in common."""
    rng = random.Random(seed)
    return " ".join("".join(rng.choices("abcdefghij", k=rng.randint(2, 4))) for _ in range(words))


def chunks_like(database, text, k, prefixes=None):
    """The document, text and score of each chunk, with its continuation, that the index finds."""
    index = database._live_index()
    places, scores = index.search_text(text, k, prefixes)
    store, found = index.store, places[:, 0] >= 0
    texts = map(store.tokenizer.decode_excerpt, store.read(places[found], 2 * store.chunk_size))
    return list(zip(map(store.document_id, places[found, 0]), texts, scores[found], strict=True))


def random_neighbors(table, chunks, count):
    return table.source.read(table.random_places(chunks, count), 2 * table.text.chunk_size)


def texts_in(store):
    return {
        store.document_id(number): store.tokenizer.decode(store.read(np.array([number, 0]), 9999))
        for number in store.present
    }


def contents(database):
    return {
        name: x
        for split in SPLITS
        for name, x in texts_in(database.tables.of_split(split).text).items()
    }


def neighbors_by_name(database):
    """For each document and chunk, its stored neighbours' documents and offsets."""
    found = {}
    for table in map(database.tables.of_split, SPLITS):
        chunks = table.text.places(np.arange(table.text.num_chunks)).tolist()
        for (owner, offset), places in zip(chunks, table.places.tolist(), strict=True):
            names = [(table.source.document_id(number), at) for number, at in places if number >= 0]
            found[table.text.document_id(owner), offset] = names
    return found


def documents_read_by(database):
    found = {}
    for (name, _), places in neighbors_by_name(database).items():
        found.setdefault(name, set()).update(other for other, _ in places)
    return found
