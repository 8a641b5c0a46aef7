"""How fast each search finds every chunk's neighbours, and how much of the next chunk they hold.

python benchmarks/neighbors.py peers FOLDER OUT        # needs bm25s and tantivy
python benchmarks/neighbors.py retrievers FOLDER OUT
"""

import argparse
import dataclasses
import time
from functools import partial
from pathlib import Path

import numpy as np
from corpora import link, megabytes_in, sample
from results import Column, Samples, Table, add_round, ratio

from retro.config import DatabaseConfig
from retro.corpus.corpus import Corpus
from retro.retrieval.build.builder import Builder
from retro.retrieval.build.prepare import prepare
from retro.retrieval.snapshot import Snapshot
from retro.store.arrays import ABSENT, Array
from retro.store.token_store import TokenStore

PEER_TERMS = {"tokens": (1,), "trigrams": (3,), "our terms": (1, 2, 4)}
APPROXIMATE = ("HNSW32,SQ8", "IVF512,PQ192x4fs")  # the two kinds that are chosen by size
COLUMNS = [
    Column("Seconds", "seconds", ".1f"),
    Column("Index, MB", "size", ".1f"),
    Column("Covered by 2", "2", ".2%"),
    Column("By 10", "10", ".2%"),
]


def coverage(store: TokenStore, places: Array) -> dict[str, float]:
    """Return the share of next chunks' trigrams in the continuations at `places` [c, 10, 2]."""
    size, hits, num_trigrams = store.chunk_size, np.zeros(places.shape[1]), 0

    def trigrams(starts: Array) -> Array:
        tokens = store.read(starts, 2 * size)[..., size:]
        packed = tokens[..., :-2] << 42 | tokens[..., 1:-1] << 21 | tokens[..., 2:]
        return np.where(tokens[..., 2:] == ABSENT, ABSENT, packed)

    for chunks in store.chunk_batches(1 << 15):
        wanted, offered = trigrams(store.places(chunks)), trigrams(places[chunks])
        is_in = (wanted[:, None, :, None] == offered[:, :, None, :]).any(axis=-1)
        is_present = wanted != ABSENT
        hits += (np.logical_or.accumulate(is_in, axis=1) & is_present[:, None]).sum(axis=(0, 2))
        num_trigrams += is_present.sum()
    return {"2": hits[1] / num_trigrams, "10": hits[9] / num_trigrams}


def peers(corpus: Corpus, out: Path, only: str) -> list[Table]:
    """Compare our search with bm25s and tantivy."""
    from other_searches import terms_of, with_bm25s, with_tantivy

    settings = DatabaseConfig(validation_fraction=0, near_duplicates="ignore")
    snapshot = Snapshot.open(prepare(corpus, out / "db", settings).path)  # which compiles ours
    store = snapshot.stores["train"]
    samples: Samples = {}

    def note(name: str, seconds: float, index: Path, places: Array) -> None:
        figures = {"seconds": seconds, "size": megabytes_in(index)}
        add_round(samples, name, figures | coverage(store, places))

    start = time.perf_counter()
    Builder(out / "ours", snapshot.manifest, store.tokenizer, snapshot.retriever).finish(
        snapshot.stores
    )
    seconds, places = time.perf_counter() - start, np.load(out / "ours/neighbors/train/places.npy")
    note("retro", seconds, out / "ours/indexes", places)

    tokens = store.scan(slice(0, store.num_chunks), store.chunk_size)
    with_bm25s([[0]] * 20, np.array([0, 10, 20]), out / "compiling")
    for kind, orders in PEER_TERMS.items():
        terms = terms_of(tokens, orders)
        texts = [" ".join(map(str, row)) for row in terms]
        for name, search, given in (("bm25s", with_bm25s, terms), ("tantivy", with_tantivy, texts)):
            if only not in f"{name}, {kind}":
                continue
            start, folder = time.perf_counter(), out / f"{name}-{kind}"
            chunks = search(given, store.first_chunk, folder)
            note(f"{name}, {kind}", time.perf_counter() - start, folder, store.places(chunks))
    columns = [*COLUMNS, ratio("Time against ours", "seconds", "retro")]
    return [Table(f"{store.num_chunks:,} chunks", columns, samples)]


def retrievers(corpus: Corpus, out: Path) -> list[Table]:
    """Compare lexical, dense and hybrid search."""
    samples: Samples = {}
    for retriever in ("lexical", "dense", "hybrid"):
        start = time.perf_counter()
        db = prepare(corpus, out / retriever, DatabaseConfig(retriever=retriever))
        figures = {
            "seconds": time.perf_counter() - start,
            "size": megabytes_in(db.path / "indexes"),
        }
        table = db.tables.of_split("train")
        add_round(samples, retriever, figures | coverage(table.text, table.places))
    title = f"{db.info()['chunks']:,} chunks"
    return [Table(title, COLUMNS, samples), recalls(Snapshot.open(out / "dense"), out)]


def recalls(dense: Snapshot, out: Path) -> Table:
    """Measure faiss's recall on held-out chunks, which no index was tuned on."""
    source, held_out = dense.source, dense.indexes["validation"]
    store, (queries,) = source.store, (shard.vectors.rows for shard in held_out.shards)
    exact = queries.astype(np.float32) @ source.shards[0].vectors.rows.astype(np.float32).T
    distinct = np.unique(source.shards[0].passages, return_index=True)[1]
    tenth = np.partition(exact[:, distinct], -10, axis=1)[:, -10:-9]
    tokens = held_out.store.scan(slice(0, len(queries)), store.chunk_size)
    samples: Samples = {}
    for factory in APPROXIMATE:
        manifest = dataclasses.replace(dense.manifest, faiss_index=factory)
        builder = Builder(out, manifest, store.tokenizer, dense.retriever, dense.embedder)
        shard = builder.write_shard(factory, store, (source, store.present), is_added=False)
        start = time.perf_counter()
        places, _ = builder.index(store, [shard]).search(tokens, 10, vectors=queries)
        seconds = time.perf_counter() - start
        scores = np.take_along_axis(exact, store.chunks_at(places), axis=1)
        figures = {"recall": (scores >= tenth - 1e-6).mean(), **shard.vectors.facts}
        add_round(samples, factory, figures | {"time": 1e3 * seconds / len(queries)})
    columns = [
        Column("Recall@10", "recall", ".3f"),
        Column("As reported", "recall_at_10", ".3f"),
        Column("Milliseconds each", "time", ".2f"),
    ]
    return Table(f"{len(queries):,} queries", columns, samples)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("comparison", choices=["peers", "retrievers"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--megabytes", type=float, help="of a sample (default: all)")
    parser.add_argument("--only", default="", help="the peers whose rows have these words")
    arguments = parser.parse_args()
    folder, out = arguments.folder, arguments.out
    if arguments.megabytes:
        folder = link(folder, sample(folder, arguments.megabytes), out / "text")
    compare = partial(peers, only=arguments.only) if arguments.comparison == "peers" else retrievers
    print(*(table.markdown() for table in compare(Corpus((folder,)), out)), sep="\n\n")


if __name__ == "__main__":
    main()
