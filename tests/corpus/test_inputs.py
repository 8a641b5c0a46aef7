"""Text that is given in memory, as the objects that users really have."""

import io
import json
import re
import shutil
import uuid

import datasets
import numpy as np
import pandas as pd
import pyarrow
import pytest

from retro import Database, RetroError, evaluate
from retro.corpus.inputs import open_corpus, open_material
from tests.corpus.corpora import read_log_of, read_named, write
from tests.helpers import documents

TEXTS = ["First line,\nand a second.", "What is café?"]
RECORDS = [{"text": TEXTS[0], "id": 2**40 + 1}, {"text": TEXTS[1], "id": 8}]
NUMBERED = {f"records:{number}": text for number, text in enumerate(TEXTS)}
PAIRS = [
    {"prompt": "a", "completion": " b", "contexts": ["c", "d"]},
    {"prompt": "e", "completion": " f", "contexts": []},
]
FORMATS = [None, "numpy", "torch", "pandas", "arrow"]


def read(given, **options):
    documents = dict(map(tuple, open_corpus(given, **options)))
    assert {type(x) for item in documents.items() for x in item} <= {str}
    return documents


def dataset(records=RECORDS):
    return datasets.Dataset.from_list(records)


@pytest.fixture
def clean(tmp_path):
    return read_named(tmp_path, "clean.jsonl", "\n".join(map(json.dumps, RECORDS)))


@pytest.mark.parametrize("kind", FORMATS)
def test_a_dataset_in_any_format_reads_like_the_file(kind, clean):
    formatted = dataset().with_format(kind)
    stream = dataset().to_iterable_dataset().with_format(kind)
    for given in (formatted, formatted[:], stream, datasets.DatasetDict(train=formatted)):
        assert read(given) == clean
    assert formatted.format["type"] == kind
    assert read(formatted["text"]) == read(stream["text"]) == NUMBERED


@pytest.mark.parametrize(
    "form",
    [
        lambda: (record for record in RECORDS),
        lambda: {record["id"]: record["text"] for record in RECORDS},
        lambda: [(np.int64(x["id"]), np.str_(x["text"])) for x in RECORDS],
        lambda: [{"id": np.int64(x["id"]), "text": np.str_(x["text"])} for x in RECORDS],
        lambda: pd.DataFrame(RECORDS).convert_dtypes(),
        lambda: pd.DataFrame(RECORDS).astype({"id": float}),
        lambda: pd.DataFrame(RECORDS).set_index("id"),
        lambda: pd.DataFrame(RECORDS).set_index("id", drop=False),
        lambda: pd.DataFrame(RECORDS).set_index("id")["text"],
        lambda: pd.DataFrame(RECORDS).itertuples(index=False),
        lambda: pd.DataFrame(RECORDS).to_records(index=False),
        lambda: pd.Series({str(x["id"]): x["text"] for x in RECORDS}),
        lambda: pd.Series(RECORDS),
        lambda: pyarrow.RecordBatch.from_pylist(RECORDS),
        lambda: dataset().with_format("numpy", columns=["id"]),
    ],
)
def test_other_forms_read_like_the_file(form, clean):
    assert read(form()) == clean


@pytest.mark.parametrize("column", [pd.Series, np.array, pyarrow.array, lambda x: {"text": x}])
def test_a_column_is_numbered_by_position(column):
    assert read(column(TEXTS)) == NUMBERED


def test_a_transform_of_a_dataset_is_kept():
    upper = dataset().with_transform(lambda rows: {"text": [x.upper() for x in rows["text"]]})
    assert list(read(upper).values()) == [text.upper() for text in TEXTS]


@pytest.mark.parametrize("convert", [lambda frame: frame, pd.DataFrame.convert_dtypes])
def test_missing_cells_are_empty_and_never_take_another_id(convert, monkeypatch):
    lines = read_log_of(monkeypatch)
    frame = convert(pd.DataFrame({"id": [1, None, 3], "text": ["a", "b", None]}))
    assert read(frame) == {"1": "a", "records:1": "b"}
    assert read(frame["text"]) == {"records:0": "a", "records:1": "b"}
    assert lines == [f"Left out 1 as empty, such as {name}" for name in ("3", "records:2")]


def test_binary_ids_are_spelt_as_in_parquet():
    binary = uuid.UUID(int=1).bytes
    records = [{"id": b"name", "text": "a"}, {"id": binary, "text": "b"}]
    assert read(records) == {"name": "a", binary.hex(): "b"}


@pytest.mark.parametrize("kind", FORMATS)
def test_pairs_are_found_in_any_format(kind):
    formatted = dataset(PAIRS).with_format(kind)
    for given in (formatted, formatted[:]):
        pairs = [pair[1:] for pair in open_material(given)]
        assert pairs == [("a", " b", ("c", "d")), ("e", " f", ())]


@pytest.mark.parametrize(
    ("form", "words"),
    [
        (lambda: TEXTS, "give texts as records"),
        (lambda: TEXTS[1], "give texts as records"),
        (lambda: iter(["a long text " * 10_000]), "give texts as records"),
        (lambda: RECORDS[0], "put it in a list"),
        (lambda: {"id": "a", "text": "b"}, "put it in a list"),
        (lambda: PAIRS[0], "put it in a list"),
        (lambda: dataset().with_format("torch")[0], "put it in a list"),
        (lambda: pd.DataFrame(RECORDS).iloc[0], "give the frame"),
        (lambda: pd.DataFrame([["a", "b"]], columns=["text", "text"]), "rename one"),
        (lambda: pd.Series([__file__]), "list(column)"),
        (lambda: [__file__, RECORDS[0]], "a dict is among the paths"),
        (lambda: io.StringIO("a\nb"), "give its path"),
        (lambda: b"text", "holds no text"),
        (lambda: iter(()), "has no text"),
        (dict, "has no text"),
        (lambda: dataset().select([]), "has no text"),
        (lambda: pd.DataFrame({"text": [None, " "]}), "Left out 2 as empty"),
        (lambda: {"text": ["a"], "id": [1, 2]}, "differ in length"),
    ],
)
def test_what_could_be_misread_is_refused_with_a_remedy(form, words):
    with pytest.raises(RetroError, match=re.escape(words)) as error:
        read(form())
    assert len(str(error.value)) < 300


def test_strings_in_any_collection_but_a_column_are_paths(tmp_path):
    write(tmp_path, {"a b.txt": "a", "c.txt": "c"})
    paths = [str(tmp_path / name) for name in ("c.txt", "a b.txt")]
    for given in (iter(paths), set(paths), tmp_path.glob("*"), pd.Series(tmp_path.glob("*"))):
        assert list(read(given).items()) == [("a b.txt", "a"), ("c.txt", "c")]


def test_options_apply_to_ids_with_texts():
    given = [("text", "a"), ("blank", " "), ("text", "b")]
    assert read(given, skip_bad_records=True, id_prefix="x/") == {"x/text": "a"}


def test_a_dataset_is_streamed():
    rows_made = []

    def note(rows):
        rows_made.extend(rows["text"])
        return rows

    large = datasets.Dataset.from_dict({"text": ["a"] * 5000})
    stream = large.to_iterable_dataset().map(note, batched=True, batch_size=10)
    transformed = large.with_transform(note)
    for given in (stream, stream["text"], transformed, transformed["text"]):
        rows_made.clear()
        assert next(iter(open_material(given))).text == "a"
        assert 1 <= len(rows_made) <= 10


def test_records_without_ids_never_replace_an_earlier_addition(database, tmp_path):
    db = Database.open(shutil.copytree(database.path, tmp_path / "db"))
    before = db.info()["documents"]
    for number in range(3):
        counts = db.add([{"text": f"Addition number {number}."}])
        assert (counts["added"], counts["replaced"]) == (1, 0)
        if number == 1:
            db.compact()
    assert db.info()["documents"] == before + 3
    assert db.add(iter(()))["added"] == 0


def test_a_frame_is_scored_like_its_file(trained, database, tmp_path):
    records = [{"id": number, "text": x.text} for number, x in enumerate(documents(3))]
    write(tmp_path, {"data.jsonl": "\n".join(map(json.dumps, records))})
    from_file = evaluate(trained, database, tmp_path / "data.jsonl")
    from_frame = evaluate(trained, database, pd.DataFrame(records).convert_dtypes())
    assert from_frame.retrieval == from_file.retrieval
