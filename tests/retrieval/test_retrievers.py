"""A user's own retriever, which the database holds to the rules whatever it returns."""

import pickle
import shutil

import cloudpickle
import numpy as np
import pytest

import retro
from retro import Database, Engine, RetroError, SamplingParams
from tests.helpers import SMALL_RUN, documents, edit_json, files_in, run_command
from tests.retrieval.databases import (
    chunks_like,
    documents_read_by,
    neighbors_by_name,
    prose,
    texts_in,
)
from tests.server.servers import client_of, serving

QUERY = documents()[5].text[:60]
BRIEF = [*SMALL_RUN, "trainer.max_steps=2"]


class SharedTokens(retro.Retriever):
    """Counts the tokens in common. The lower chunk wins a tie."""

    def __init__(self, sign=1):
        self.sign = sign

    def index(self, chunks):
        return self.bags(chunks.token_ids)

    def search(self, index, queries, k):
        scores = self.sign * self.bags(queries.token_ids) @ index.T
        best = np.argsort(-scores, axis=1, kind="stable")[:, :k]
        return best, np.take_along_axis(scores, best, axis=1)

    def bags(self, token_ids):
        bags = np.zeros((len(token_ids), 402), np.float32)
        np.put_along_axis(bags, token_ids, 1, axis=1)
        return bags[:, :-1]


class Fixed(retro.Retriever):
    """Returns whatever `result` makes of the chunks and the queries."""

    name = "fixed"

    def __init__(self, result):
        self.result = result

    def index(self, chunks):
        return chunks

    def search(self, index, queries, k):
        return self.result(index, queries)


def every_chunk_twice(chunks, queries):
    numbers = np.tile(np.arange(len(chunks)), (len(queries), 2))
    return numbers, -numbers


class Reversed(retro.Retriever):
    """A reranker, which likes best what the built-in search ranks fifth."""

    def __init__(self):
        self.base = retro.LexicalRetriever()

    def index(self, chunks):
        return self.base.index(chunks)

    def search(self, index, queries, k):
        numbers, _ = self.base.search(index, queries, 5)
        return numbers, np.tile(np.arange(5), (len(queries), 1))


@pytest.fixture(scope="module")
def build(database):
    def build(out, retriever, corpus=None, **options):
        options = {"validation_fraction": 0.15, "retriever": retriever} | options
        return retro.prepare(corpus or dict(documents()), out, database.tokenizer, 8, **options)

    return build


@pytest.fixture(scope="module")
def custom(build, tmp_path_factory):
    return build(tmp_path_factory.mktemp("custom") / "db", SharedTokens())


def test_stored_neighbors_are_its_best_chunks_in_other_training_documents(custom):
    train = custom.chunks("train")
    bags = [set(row) - {-1} for row in train.token_ids.tolist()]
    for split in ("train", "validation"):
        chunks, table = custom.chunks(split), custom.tables.of_split(split)
        passages = table.source.read(table.source.places(np.arange(len(train))), 16).tolist()
        for query in range(0, len(chunks), 23):
            tokens, own = set(chunks.token_ids[query].tolist()), chunks.documents[query]
            order = np.argsort([-len(tokens & bag) for bag in bags], kind="stable")
            allowed = (tuple(passages[x]) for x in order if train.documents[x] != own)
            found = table.neighbors(np.array(query), 10).tolist()
            assert list(map(tuple, found)) == list(dict.fromkeys(allowed))[:10]
    assert not [*custom.path.glob("indexes/*/lexical")]


def test_it_trains_scores_and_serves(custom, tmp_path):
    run = retro.train(custom, tmp_path / "run", overrides=BRIEF)
    scores = retro.evaluate(run, custom, sweep=True)
    sweep = scores.to_dict()["by_database"]
    assert sweep[-1]["loss"] == scores.retrieval.loss != sweep[0]["loss"]
    held_out = texts_in(custom.tables.of_split("validation").text)
    assert retro.evaluate(run, custom, held_out).retrieval.loss == pytest.approx(
        scores.retrieval.loss, abs=1e-6
    )

    tokens = custom.tokenizer.encode(QUERY)[:8]
    (completion,) = Engine(run, custom).generate([tokens], SamplingParams(max_new_tokens=1))
    (passages,) = completion.sources
    assert [x.score for x in passages] == [len({*tokens} & {*x.token_ids[:8]}) for x in passages]
    with serving(run, custom) as url, client_of(url) as client:
        body = {"model": "any", "prompt": tokens, "max_tokens": 1}
        (served,) = client.post("/v1/completions", json=body).json()["choices"][0]["sources"]
    assert [(x["text"], x["score"]) for x in served] == [(x.text, x.score) for x in passages]

    # Without the retriever, all that needs no search is the same.
    again = retro.train(custom.path, tmp_path / "again", overrides=BRIEF)
    assert [x["train_loss"] for x in again.metrics] == [x["train_loss"] for x in run.metrics]
    without = retro.evaluate(run, custom.path, sweep=True)
    assert (without.retrieval, "by_database" in without.to_dict()) == (scores.retrieval, False)
    for search in (
        lambda db: db.search(QUERY),
        lambda db: db.add({"new": prose(0)}),
        lambda db: Engine(run, db).generate([tokens]),
        lambda db: retro.evaluate(run, db, held_out),
        lambda db: retro.train(db, tmp_path / "no", overrides=BRIEF, data=held_out),
        lambda db: retro.train(db, tmp_path / "no", overrides=[*BRIEF, "model.num_neighbors=11"]),
    ):
        with pytest.raises(RetroError, match=r"SharedTokens.*Database.open\(.*retriever="):
            search(Database.open(custom.path))
    run_command("db", "search", custom.path, "a").assert_refused("SharedTokens", "in Python")


def test_forbidden_chunks_are_never_returned(build, tmp_path):
    corpus = {f"{n}": prose(n, 400) for n in range(6)} | {"twin": prose(0, 400) + " a"}
    db = build(tmp_path / "db", Fixed(every_chunk_twice), corpus, validation_fraction=0.2)
    first, *_, last = dict.fromkeys(db.chunks().documents)
    (held_out,) = set(db.chunks("validation").documents)
    read = documents_read_by(db)
    assert (read[last], read[held_out]) == ({first}, {first})
    assert not (read["0"] | read["twin"]) & {"0", "twin"}
    assert all(name not in others for name, others in read.items())
    assert {len(set(places)) for places in neighbors_by_name(db).values()} == {10}

    found = db.search("a", 9999)
    assert len({tuple(x.token_ids) for x in found}) == len(found) < db.info()["chunks"]
    assert {x.document for x in db.search("a", document_prefixes=held_out)} == {held_out}
    assert held_out not in {x.document for x in db.without_validation().search("a", 9999)}
    db.remove(first)
    assert {x.document for x in db.search("a", 9999)} == corpus.keys() - {first}
    assert db.search("") == []


def test_a_chunk_gets_all_its_neighbors_however_many_of_its_own_are_better(build, tmp_path):
    corpus = {"long": "ab cd ef " * 900, "other": prose(1, 200)}
    db = build(tmp_path / "db", SharedTokens(), corpus, validation_fraction=0)
    assert db.chunks().documents.count("long") > 256
    rows = [places for (name, _), places in neighbors_by_name(db).items() if name == "long"]
    assert {len({at for name, at in places if name == "other"}) for places in rows} == {10}


def test_edits_search_with_it(custom, build, tmp_path):
    db = Database.open(shutil.copytree(custom.path, tmp_path / "db"), SharedTokens())
    db.remove("00.txt")
    db.add({"new": prose(0)})
    assert db.search(prose(0)[:20], 1)[0].document == "new"
    added = {chunk: x for chunk, x in neighbors_by_name(db).items() if chunk[0] == "new"}
    db.compact()
    db.verify()
    anew = build(
        tmp_path / "anew",
        SharedTokens(),
        texts_in(db.tables.of_split("train").text),
        validation_fraction=0,
    )
    assert added.items() < neighbors_by_name(anew).items() < neighbors_by_name(db).items()


def test_another_retriever_is_not_taken_for_the_same(custom, database, build):
    before = files_in(custom.path)
    assert build(custom.path, SharedTokens(sign=1)).search(QUERY) == custom.search(QUERY)
    for other in (SharedTokens(-1), Reversed(), "lexical"):
        with pytest.raises(RetroError, match="was built from other"):
            build(custom.path, other)
    with pytest.raises(RetroError, match="searched by the retriever"):
        Database.open(custom.path, SharedTokens(-1)).add({"new": prose(0)})
    assert files_in(custom.path) == before
    with pytest.raises(RetroError, match="give it an attribute name"):
        build(custom.path, SharedTokens(object()))


def test_a_changed_attribute_makes_another_retriever(custom, trained):
    changed = SharedTokens()
    wrapper = retro.HybridRetriever(changed, retro.LexicalRetriever())
    name, changed.sign = wrapper.name, -1
    assert wrapper.name != name
    first, second, fresh = (
        retro.evaluate(trained, Database.open(custom.path, retriever)).retrieval
        for retriever in (SharedTokens(), changed, SharedTokens(-1))
    )
    assert first != second == fresh


def test_an_index_that_is_kept_in_the_retriever_is_refused(database):
    class Keeping(SharedTokens):
        def index(self, chunks):
            self.kept = super().index(chunks)

    with pytest.raises(RetroError, match="keep it out of self"):
        Database.open(database.path, Keeping()).search(QUERY)


def test_a_built_in_object_makes_what_its_name_does(build, tmp_path):
    named, given = build(tmp_path / "a", "lexical"), build(tmp_path / "b", retro.LexicalRetriever())
    assert files_in(named.path) == files_in(given.path)


def test_one_given_to_any_database_is_used_in_training_too(custom, database, trained, tmp_path):
    db = Database.open(database.path, SharedTokens())
    assert db.search(QUERY, 9) == custom.search(QUERY, 9)
    scores = [retro.evaluate(trained, x).retrieval for x in (db, custom, database)]
    assert scores[0] == scores[1] != scores[2]
    runs = [retro.train(x, tmp_path / str(n), overrides=BRIEF) for n, x in enumerate((db, custom))]
    assert runs[0].metrics[-1]["train_loss"] == runs[1].metrics[-1]["train_loss"]
    with pytest.raises(RetroError, match="began with other neighbours"):
        retro.train(database, runs[0].path, overrides=BRIEF)


def test_a_reranker_wraps_a_built_in_one(build, database, tmp_path):
    db = build(tmp_path / "db", Reversed())
    expected = {chunk: x[:5][::-1] for chunk, x in neighbors_by_name(database).items()}
    assert neighbors_by_name(db) == expected
    db.remove("00.txt")
    plain = Database.open(db.path, "lexical")
    chunks = chunks_like(db, QUERY, 5)
    assert [x[:2] for x in chunks] == [x[:2] for x in chunks_like(plain, QUERY, 5)][::-1]
    best = db.search(QUERY, 1)[0]  # the passage that holds the best chunk
    assert (best.document, chunks[0][1].strip() in best.text) == (chunks[0][0], True)


def test_hybrid_search_fuses_any_two(custom, database):
    expected = {}
    for single in (database, custom):
        for rank, passage in enumerate(single.search(QUERY, 16), start=1):
            key = tuple(passage.token_ids)
            expected[key] = expected.get(key, 0) + 1 / (10 + rank)
    both = retro.HybridRetriever(retro.LexicalRetriever(), SharedTokens())
    found = Database.open(database.path, both).search(QUERY, 16)
    assert [x.score for x in found] == pytest.approx(sorted(expected.values())[::-1][:16])


def test_it_goes_to_workers_with_its_database(custom):
    sent = pickle.loads(cloudpickle.dumps(custom.without_validation().pinned()))
    assert sent.search(QUERY, 9) == custom.without_validation().search(QUERY, 9)
    assert sent.tables.neighbors_id is None


def test_a_name_in_the_files_is_never_imported(custom, tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path)
    path = shutil.copytree(custom.path, tmp_path / "db")
    edit_json(path / "database.json", retriever="custom:planted.Retriever")
    with pytest.raises(RetroError, match="code that it does not hold"):
        Database.open(path).search(QUERY)


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (np.zeros((1, 2), int), "a ndarray that is no pair"),
        (([0, 1], [1.0, 0.5]), r"the shapes \[2\] and \[2\]; .* shape \[1, k\]"),
        (([[0, 1]], [[1.0]]), r"the shapes \[1, 2\] and \[1, 1\]"),
        (([[0], [1, 2]], [[1.0]]), "what NumPy cannot read"),
        (([[0.5]], [[3]]), "chunk numbers of the type float64"),
        (([[99999]], [[1.0]]), "the chunk number 99999; it must be from 0 to"),
        (([[-2]], [[1.0]]), "the chunk number -2"),
        (([[0]], [[np.nan]]), "a score of NaN"),
    ],
)
def test_a_wrong_result_is_named(database, result, message):
    with pytest.raises(RetroError, match=f"^Fixed.search returned {message}"):
        Database.open(database.path, Fixed(lambda *_: result)).search(QUERY)


def test_what_is_no_retriever_or_lacks_its_index_is_refused(database):
    for wrong in (SharedTokens, "sparse", len):
        with pytest.raises(RetroError, match="or an instance of a subclass"):
            Database.open(database.path, wrong)
    with pytest.raises(RetroError, match="stores no dense index"):
        Database.open(database.path, "dense").search(QUERY)
