"""Dense and hybrid search, with an embedder that averages random vectors of letter pairs."""

import itertools
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import numpy as np
import pytest
from tokenizers import Regex, Tokenizer, models, pre_tokenizers

from retro import Database, RetroError
from retro.corpus.corpus import Document
from retro.retrieval.build.prepare import prepare
from retro.retrieval.index import dense
from retro.retrieval.index.embedder import Embedder
from retro.store.build_group import BuildGroup
from tests.helpers import documents, files_in, run_command
from tests.retrieval.databases import (
    chunks_like,
    documents_read_by,
    neighbors_by_name,
    prose,
    settings,
)

QUERY = documents()[5].text[:25]


def save_embedder(folder, **options):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import StaticEmbedding

    pieces = ["?", *map("".join, itertools.product("abcdefghij", ["", *"abcdefghij"]))]
    tokenizer = Tokenizer(models.WordLevel({x: n for n, x in enumerate(pieces)}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"\S\S?"), "removed", invert=True)
    weights = np.random.default_rng(0).normal(size=(len(pieces), 16)).astype(np.float32)
    model = SentenceTransformer(modules=[StaticEmbedding(tokenizer, weights)], **options)
    model.save(str(folder), create_model_card=False)
    return model


@pytest.fixture
def build(database, tmp_path):
    save_embedder(tmp_path / "embedder")

    def build(corpus=None, name="db", group=None, **changes):
        chosen = settings(
            **{"retriever": "dense", "embedder": str(tmp_path / "embedder")} | changes
        )
        return prepare(
            corpus or documents(), tmp_path / name, chosen, database.tokenizer, group=group
        )

    return build


def chunk_texts(store):
    places = store.places(np.arange(store.num_chunks))
    return [store.tokenizer.decode(row) for row in store.read(places, store.chunk_size)]


@pytest.mark.parametrize(
    ("name", "options", "prefixes"),
    [
        ("a", {"similarity_fn_name": "cosine"}, ("", "")),
        ("b", {"similarity_fn_name": "dot"}, ("", "")),
        ("c", {"similarity_fn_name": "euclidean"}, ("", "")),
        ("d", {"prompts": {"query": "ab cd ", "document": "ef "}}, ("ab cd ", "ef ")),
        ("e5-small-v2", {}, ("query: ", "passage: ")),
    ],
)
def test_search_is_the_embedders_own(build, tmp_path, name, options, prefixes):
    model = save_embedder(tmp_path / name, **options)
    database = build(embedder=str(tmp_path / name))
    shutil.rmtree(tmp_path / name)  # the database has a copy

    def similarities(queries):
        texts = queries, chunk_texts(database.tables.of_split("train").text)
        vectors = (
            model.encode(x, prompt=prefix) for x, prefix in zip(texts, prefixes, strict=True)
        )
        return model.similarity(*vectors).numpy()

    ((*_, score),) = chunks_like(Database.open(database.path).without_validation(), QUERY, 1)
    assert score == pytest.approx(similarities([QUERY]).max(), abs=2e-3)
    passages = database.search(QUERY, k=999)
    vectors = model.encode([QUERY], prompt=prefixes[0])
    expected = model.similarity(
        vectors, model.encode([x.text for x in passages], prompt=prefixes[1])
    )
    assert [x.score for x in passages] == pytest.approx(expected[0].tolist(), abs=2e-3)
    assert {x.text for x in passages} == {text.strip() for _, text in documents()}
    table = database.tables.of_split("validation")
    exact = similarities(chunk_texts(table.text))
    stored = np.take_along_axis(exact, table.source.chunks_at(table.places[:, :1]), axis=1)
    assert stored[:, 0] == pytest.approx(exact.max(axis=1), abs=2e-3)


@pytest.mark.parametrize("factory", ["HNSW32,SQ8", "IVF16,PQ8x4fs", "IVF8,SQ8"])
def test_the_reported_recall_is_that_against_exact_search(build, factory):
    exact, rough = build(name="exact"), build(faiss_index=factory)
    wanted, found = neighbors_by_name(exact), neighbors_by_name(rough)
    recall = np.mean([len({*wanted[chunk]} & {*found[chunk]}) / 10 for chunk in wanted])
    facts = rough.info()
    assert (facts["faiss_index"], exact.info()["faiss_index"]) == (factory, "Flat")
    assert facts["recall_at_10"] == pytest.approx(recall, abs=0.03)
    assert recall > 0.93


def test_the_index_is_chosen_by_size():
    sizes = 20_000, 20_001, 10**6 + 1, 10**9
    assert [dense.index_by_size(size, 384) for size in sizes] == [
        *("Flat", "HNSW32,SQ8", "IVF2048,PQ192x4fs", "IVF8192,PQ192x4fs")
    ]


def test_too_few_chunks_to_quantise_get_an_index_that_works(corpus, tmp_path):
    save_embedder(tmp_path / "embedder")
    command = "prepare", corpus, "--out", tmp_path / "db", "--chunk-size", 64, "--json"
    command += "--retriever", "dense", "--embedder", tmp_path / "embedder", "--faiss-index"
    run_command(*command, "HSNW32").assert_refused("--faiss-index HSNW32", "HNSW32")
    assert not [*tmp_path.glob("*db*")]
    result = run_command(*command, "IVF64,PQ4")
    assert result.json()["chunks"] < 256
    assert result.json()["faiss_index"] == "Flat"
    assert "so they get Flat" in result.stderr


@pytest.mark.parametrize("factory", ["Flat", "HNSW8"])
def test_a_chunk_reads_other_documents_however_many_of_its_own_are_nearer(build, factory):
    corpus = [Document("long", " ".join(["ab cd ef"] * 2000)), Document("short", "gh ij")]
    table = build(corpus, validation_fraction=0, faiss_index=factory).tables.of_split("train")
    own = table.places[: table.text.first_chunk[1]]
    assert (own[:, 0] == [1, 0]).all()
    assert (own[:, 1:] == -1).all()


def test_hybrid_search_fuses_both_rankings(build, database):
    expected = {}
    for single in (database, build(name="dense")):
        for rank, passage in enumerate(single.without_validation().search(QUERY, 16), start=1):
            key = tuple(passage.token_ids)
            expected[key] = expected.get(key, 0) + 1 / (10 + rank)
    assert 16 < len(expected) < 32
    found = build(retriever="hybrid").without_validation().search(QUERY, 16)
    assert [x.score for x in found] == pytest.approx(sorted(expected.values())[::-1][:16])
    assert [x.score for x in found] == pytest.approx([expected[tuple(x.token_ids)] for x in found])


@pytest.mark.parametrize("retriever", ["dense", "hybrid"])
def test_edits_embed_only_what_is_new(build, monkeypatch, retriever):
    database, embedded, embed = build(retriever=retriever, faiss_index="HNSW8"), [], Embedder.embed

    def noted(self, texts, kind):
        embedded.extend(texts if kind == "passage" else [])
        return embed(self, texts, kind)

    monkeypatch.setattr(Embedder, "embed", noted)
    database.add({"one": prose(1)})
    database.add({"two": prose(2)})
    database.remove("one")
    for _ in range(2):
        assert "".join(embedded) == 2 * prose(1) + 2 * prose(2)  # as chunks, and as a passage
        chunks = chunk_texts(database.tables.of_split("train").text)
        assert chunks_like(database, chunks[-2], 1)[0][0] == "two"
        assert database.search(prose(2), 1)[0].document == "two"
        assert "one" not in {x.document for x in database.search(prose(1), 999)}
        assert {x.document for x in database.search(QUERY, document_prefixes="t")} == {"two"}
        assert set() < documents_read_by(database)["two"] <= dict(documents()).keys()
        database.compact()
    database.verify()


def test_ranks_share_the_embedding(build, monkeypatch, tmp_path):
    monkeypatch.setattr(dense, "_CHUNKS_PER_STEP", 100)
    options, barrier = {"retriever": "hybrid", "faiss_index": "HNSW8"}, Barrier(2, timeout=60)
    alone, told = build(name="alone", **options), []

    def broadcast(value):
        told.extend([value] if value else [])
        barrier.wait()
        return told[-1]

    with ThreadPoolExecutor(2) as pool:
        groups = [BuildGroup(rank, 2, 1, barrier.wait, broadcast) for rank in range(2)]
        shared, _ = pool.map(lambda group: build(group=group, **options), groups)
    assert files_in(shared.path) == files_in(alone.path)


def test_an_embedder_that_brings_code_is_refused(build, tmp_path):
    (tmp_path / "embedder/custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    modules = json.loads((tmp_path / "embedder/modules.json").read_text())
    modules[0]["type"] = "custom.Module"
    (tmp_path / "embedder/modules.json").write_text(json.dumps(modules))
    with pytest.raises(RetroError, match="cannot load the embedder"):
        build()
    assert not (tmp_path / "ran").exists()
