import gzip
import json
import os

import pytest

from retro import RetroError
from retro.corpus.corpus import Corpus
from retro.corpus.inputs import open_material
from retro.corpus.pairs import Pairs
from tests.corpus.corpora import parquet

RECORDS = [
    {"prompt": "Naïve\nquestion", "completion": " 7"},
    {"prompt": "", "completion": "b", "contexts": ["c", "d"]},
]
EXPECTED = [("Naïve\nquestion", " 7", None), ("", "b", ("c", "d"))]


def lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def read_pairs(corpus):
    material = open_material(corpus)
    return material if isinstance(material, Pairs) else None


def read(tmp_path, content, name="pairs.jsonl", **options):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    pairs = read_pairs(Corpus((tmp_path / name,), **options))
    return pairs and [pair[1:] for pair in pairs]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("pairs.jsonl", lines(RECORDS)),
        ("PAIRS.JSONL", "\ufeff\r\n" + lines(RECORDS).replace("\n", "\r\n\r\n").rstrip()),
        ("pairs.json", lines(RECORDS).replace("\\n", "\\r\\n")),
        ("pairs.json", "\ufeff" + json.dumps(RECORDS, indent=2)),
        ("pairs.ndjson", lines({k.title(): v for k, v in x.items()} for x in RECORDS)),
        ("pairs.jsonl", lines({"contexts": None, "id": 1} | x for x in RECORDS)),
        ("pairs.json", json.dumps({"data": RECORDS}, indent=1)),
        ("pairs.jsonl.gz", gzip.compress(lines(RECORDS).encode(), mtime=0)),
        ("pairs.parquet", parquet([{"contexts": None} | x for x in RECORDS])),
        ("pairs.csv", 'Prompt;Completion;Contexts\n"Naïve\nquestion"; 7;\n;b;["c", "d"]\n'),
    ],
    ids=lambda value: value[:16] if isinstance(value, str) else "bytes",
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, name, content):
    assert read(tmp_path, content, name) == EXPECTED


def test_fields_take_the_forms_that_exports_give(tmp_path):
    contexts = ["one", [{"title": "t", "text": "two"}], []]
    records = [{"prompt": "Year?", "completion": 1969, "contexts": x} for x in contexts]
    assert read(tmp_path, lines(records)) == [
        ("Year?", "1969", x) for x in (("one",), ("two",), ())
    ]
    assert read(tmp_path, lines([RECORDS[0] | {"context": "c"}]))[0][2] == ("c",)
    assert read(tmp_path, lines(RECORDS).encode("utf-16"), encoding="utf-16") == EXPECTED


def test_text_stays_text(tmp_path):
    os.mkfifo(tmp_path / "pipe.jsonl")
    assert read_pairs(Corpus((tmp_path / "pipe.jsonl",))) is None
    assert read_pairs(Corpus(("-",))) is None  # pytest refuses any read of standard input
    assert read(tmp_path, lines([RECORDS[0] | {"text": "whole"}])) is None
    assert read(tmp_path, lines(RECORDS), text_field="prompt") is None
    assert read(tmp_path, lines(RECORDS), "notes.txt") is None
    assert read(tmp_path, "[1, 2]", "list.json") is None


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompt": "a"}, ":3 has no text in a field 'completion'"),
        ({"prompt": [{"role": "user"}], "completion": "a"}, ":3 has no text in a field 'prompt'"),
        ({"prompt": "a", "completion": None}, ":3 has an empty completion"),
        ({"prompt": "a", "completion": "b", "contexts": [["c"]]}, "field 'contexts'"),
        ("a", ":3 is not a JSON object"),
    ],
)
def test_a_bad_record_is_named(tmp_path, record, message):
    with pytest.raises(RetroError, match=message):
        read(tmp_path, lines([*RECORDS, record]))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("pairs.csv", "prompt,completion\na,b,c\n", ":2 has 3 cells"),
        ("pairs.csv", "prompt,completion\n", "has no usable pairs"),
        ("pairs.json", json.dumps({"a": {"b": RECORDS}}), "save them as JSON Lines"),
        ("pairs.json", json.dumps(RECORDS)[:-1] + ",]", "is not valid JSON"),
        ("pairs.json", json.dumps([{"prompt": "a", "response": "b"}]), "field 'completion'"),
        ("pairs.jsonl", "// mine\n" + lines(RECORDS), ":1 is not a JSON object"),
        ("pairs.json", lines(RECORDS).encode("cp1252"), "`encoding`"),
    ],
)
def test_unreadable_pairs_are_not_taken_for_text(tmp_path, name, content, message):
    with pytest.raises(RetroError, match=message):
        read(tmp_path, content, name)


def test_among_documents_only_json_lines_count_as_pairs(tmp_path):
    (tmp_path / "notes.txt").write_text("text")
    (tmp_path / "sample.json").write_text(json.dumps(RECORDS))
    assert read_pairs(Corpus((tmp_path,))) is None
    (tmp_path / "pairs.jsonl").write_text(lines(RECORDS))
    with pytest.raises(RetroError, match=r"notes\.txt does not"):
        read_pairs(Corpus((tmp_path,)))


def test_reading_options_apply_to_pairs_or_are_refused(tmp_path):
    assert read(tmp_path, "{\n\n" + "x\n" + lines(RECORDS), skip_bad_records=True) == EXPECTED
    with pytest.raises(RetroError, match="`id_field` is for documents"):
        read(tmp_path, lines(RECORDS), id_field="key")
