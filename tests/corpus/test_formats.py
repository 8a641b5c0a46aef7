import bz2
import csv
import gzip
import io
import json
import lzma
import re
import sys

import pyarrow.ipc
import pytest
from hypothesis import given
from hypothesis import strategies as st

from retro import RetroError
from retro.corpus import formats, records
from retro.corpus.corpus import Corpus
from retro.corpus.readers import json_records, json_stream
from tests.corpus.corpora import (
    arrow,
    cost_of,
    parquet,
    read,
    read_log_of,
    read_named,
    zstd_compress,
)

RECORDS = [{"id": 1, "text": 'a, "b";\nc'}, {"id": 2, "text": "é"}]
EXPECTED = {"1": 'a, "b";\nc', "2": "é"}
CELL = '"a, ""b"";\nc"'


def table(rows, delimiter):
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter).writerows([["id", "text"], *(x.values() for x in rows)])
    return file.getvalue().encode()


WRITERS = {
    "a.jsonl": lambda rows: "\n".join(map(json.dumps, rows)).encode(),
    "a.json": lambda rows: json.dumps({"data": rows}, indent=1, ensure_ascii=False).encode(),
    "a.csv": lambda rows: table(rows, ";"),
    "a.tsv": lambda rows: table(rows, "\t"),
    "a.parquet": parquet,
    "a.arrow": arrow,
    "a.feather": lambda rows: arrow(rows, pyarrow.ipc.new_file),
    "columns.json": lambda rows: json.dumps(
        {key: [row[key] for row in rows] for key in rows[0]}
    ).encode(),
}
COMPRESSORS = {
    "": bytes,
    ".gz": gzip.compress,
    ".ZST": zstd_compress,
    ".xz": lambda content: lzma.compress(content, preset=0),
    ".bz2": bz2.compress,
}
CHARACTERS = st.sampled_from('",;\t\n []{}\\') | st.characters(
    codec="utf-8", exclude_characters="\0\r\ufeff"
)


@given(st.lists(st.text(CHARACTERS).filter(str.strip), min_size=1), st.sampled_from([*COMPRESSORS]))
def test_what_is_written_is_read_back(tmp_path_factory, texts, compression):
    folder = tmp_path_factory.mktemp("written")
    rows = [{"id": f"n{number}", "text": text} for number, text in enumerate(texts)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_stream, "BLOCK", 3)  # so that every kind of token gets cut
        patch.setattr(json_records, "_PREVIEW", 50)
        for name, writer in WRITERS.items():
            if name == "a.tsv" and any(re.search("\n.*\t", text) for text in texts):
                continue  # such lines may be taken for rows
            content = COMPRESSORS[compression](writer(rows))
            found = read_named(folder, name + compression, content)
            assert list(found.items()) == [tuple(row.values()) for row in rows]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", "\ufeff" + json.dumps(RECORDS, indent=2).replace("\n", "\r\n")),
        ("a.json", json.dumps({"tags": ["x"], "a": RECORDS[:1], "b": RECORDS[1:], "next": None})),
        ("a.json", "\n".join(json.dumps(x, indent=2) for x in RECORDS)),
        ("a.json", json.dumps([x | {"id": float(x["id"]), "n": float("nan")} for x in RECORDS])),
        ("a.jsonl", json.dumps(RECORDS)),
        (
            "a.json",
            json.dumps(
                {"id": {1: 2, 0: 1}, "text": dict(enumerate(EXPECTED.values())), "n": {1: 0}}
            ),
        ),
        ("a.json", "\n".join(json.dumps({"parts": [{"text": "no"}]} | x) for x in RECORDS)),
        ("A.CSV", f"\ufeffID,Text\r\n1,{CELL}\r\n\r\n2,é".replace(";\n", ";\r\n")),
        ("a.csv", f"sep=;\nid;text\n1;{CELL}\n2;é\n"),
        ("a.csv", f"id\ttext\n1.0\t{CELL}\n2.0\té\n"),
        ("a.csv", f";Report;;\n;Saved;today;\n;;;\n; id ; text ;\n;1;{CELL};\n;;;\n;2;é;\n"),
        ("a.csv", f"id, text\n1, {CELL}\n2, é\n"),
        ("a.csv", f"text,id\n{CELL},1,\né,2,\n"),
        ("a.csv", f"id,text\n1,{CELL}\n\ufeffid,text\n2,é\n"),
    ],
)
def test_records_read_the_same_however_they_were_saved(tmp_path, name, content):
    assert read(tmp_path, {name: content}) == read_named(tmp_path, name, content) == EXPECTED


def test_records_without_ids_are_numbered(tmp_path):
    files = {
        "a.csv": 'text\n"x\ny"\n' + "z" * 200_000,
        "b.json": '["x", null, "y"]',
        "c.json": '{\n"text": "z"\n}',
        "d.parquet": parquet([{"Text": b"x", "other": 1}] * 3),
        "e.tsv": 'text\tn\n"So" she said\t1\n',
    }
    assert read(tmp_path, files, text_field="text") == {
        "a.csv:2": "x\ny",
        "a.csv:4": "z" * 200_000,
        "b.json:1": "x",
        "b.json:3": "y",
        "c.json:1": "z",
        "d.parquet:1": "x",
        "d.parquet:2": "x",
        "d.parquet:3": "x",
        "e.tsv:2": '"So" she said',
    }


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", 'id,text\n1,a\n2,"b\n3,c\n', "a.csv:3 has a quote that is not closed"),
        ("a.tsv", 'id\ttext\n1\t"a\n2\t"b"\n', "a.tsv:2 has a quote that is not closed"),
        ("a.csv", "id,text\n1,a, b\n", "a.csv:2 has 3 cells where the header has 2"),
        ("a.csv", "text,note\na,b\nc, d,\n", "a.csv:3 has 3 cells"),
        ("a.csv", "id,text\n1,a\nb\n", "a.csv:3 has 1 cells"),
        ("a.csv", "text,Text\na,b\n", "two columns named 'text'"),
        ("a.csv", "Title\n\nid;body\n1;a\n", r"\['id', 'body'\] with `text_field`"),
        ("a.csv", "text\né\n".encode("cp1252"), "a.csv:2 is not utf-8 text.*`encoding`"),
        ("a.csv", "text\na\n".encode("utf-16"), "a.csv is not utf-8 text.*`encoding`"),
        ("a.json", '[\n{"text": "a"},\n{"text" "b"}]', "a.json:3 is not valid JSON"),
        ("a.json", '// mine\n[{"text": "a"}]', "a.json:1 is not valid JSON"),
        ("a.json", '[{"text": "a"},\n' + "[" * 99_000, "a.json:2 is nested past the limit"),
        ("a.json", '[{"text": "a"},\n{"body": "b"}]', r"a.json:2 \(record 2\) has no text"),
        ("a.json", '{"data": [{"body": "a"}]}', r"\['body'\] with `text_field`"),
        ("a.parquet", parquet([{"body": "a"}]), r"\['body'\] with `text_field`"),
        ("a.arrow", arrow([{"body": "a"}]), r"\['body'\] with `text_field`"),
        ("a.json", '{"id":{"0":1},"body":{"0":"a"}}', r"\['id', 'body'\] with `text_field`"),
        ("a.json", '{"0":{"id":1,"body":"a"}}', r"\['id', 'body'\] with `text_field`"),
        ("a.json", '{"columns":["body"],"data":[["a"]]}', r"\['body'\] with `text_field`"),
        ("a.arrow", arrow(RECORDS)[:-20], "a.arrow is a damaged or incomplete Arrow file"),
        ("a.json", '[[1,"a"]]', "without the names of their columns"),
        ("a.json", b'{"text":{"0":"a","1":"\xe9"}}', r"\(record 2\) is not utf-8 text"),
        ("a.json", '{"text": "a", "b": ' + '{"c":' * 99_000, "a.json:1 is nested past the limit"),
        (
            "a.tsv",
            'id\ttext\n1\t"a\n2\tb\n\n3\tc"\n',
            "a.tsv:2 opens a quote that closes on line 5",
        ),
        ("a.tsv", 'text\tid\n"a\tx\nb"\ty\n', "a.tsv:2 opens a quote that closes on line 3"),
        ("a.tsv", 'id\ttext\n1\t"a\n2a\tb\n3\tc"\n', "a.tsv:2 opens a quote"),
        ("a.tsv", 'tag\ttext\n\t"a\nx\tb\ny\tc"\n', "a.tsv:2 opens a quote"),
        ("a.tsv", 'id\ttext\tn\n1\t"a\tx\n2\tb\n3\tc"\ty\n', "a.tsv:2 opens a quote"),
        ("a.json", '{"data":[["a"]],"columns":["text"]}', "lists its data before its columns"),
        ("a.parquet", parquet([{"text": ["a"]}]), "has a list and no text in its field 'text'"),
        ("a.parquet", parquet([{"text": b"\xff"}]), "a.parquet:1 is not utf-8 text"),
        ("a.feather", b"FEA1\0\0\0\0", "a.feather is in version 1 of Feather"),
        ("a.ipc", b"ARROW1\0\0", "a.ipc is an Arrow file"),
        ("a.csv.tar", b"a.csv".ljust(257, b"\0") + b"ustar", "a.csv.tar is a tar archive"),
        ("a.xlsx", b"PK\3\4\0", "a.xlsx is a zip archive or an Office file"),
        ("paper", b"%PDF-1.7\n\xe2", "paper is a PDF file"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "bytes",
)
def test_a_bad_file_is_named(tmp_path, name, content, message):
    with pytest.raises(RetroError, match=message):
        read_named(tmp_path, name, content)


def test_without_the_extra_the_summary_says_how_to_install_it(tmp_path, monkeypatch):
    summary = read_log_of(monkeypatch)
    monkeypatch.setattr(formats, "missing_pdf_reader", formats.missing_pdf_reader.__wrapped__)
    monkeypatch.setitem(sys.modules, "pypdf", None)
    assert read(tmp_path, {"a.html": "<p>a</p>", "b.pdf": "%PDF"}) == {"a.html": "a"}
    assert ["pip install '.[documents]'" in line for line in summary] == [True]
    with pytest.raises(RetroError, match=r"cannot read .*b\.pdf.*\[documents\]"):
        read_named(tmp_path, "b.pdf", "%PDF")


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize(
    "cells", [["a, b"], ["a, b", "c; d, e, f"], ["a"] * 60 + ['b, "c"', "d, e"]]
)
def test_one_column_reads_the_same_whatever_its_delimiter(tmp_path, delimiter, cells):
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([cell] for cell in ["text", *cells])
    assert [text for _, text in Corpus((tmp_path / "a.csv",))] == cells


def test_a_quoted_cell_of_a_tsv_file_may_have_lines_that_are_not_rows(tmp_path):
    cells = ["a\nb", "if a:\n\tb", "name\nAda\t36"]
    content = table([{"id": n, "text": cell} for n, cell in enumerate(cells)], "\t")
    assert list(read_named(tmp_path, "a.tsv", content).values()) == cells


def test_skipping_an_ambiguous_quote_keeps_the_rows_below_it(tmp_path):
    content = 'id\ttext\n1\t"a\n2\tb\n3\tc"\n4\td\n'
    found = read_named(tmp_path, "a.tsv", content, skip_bad_records=True)
    assert found == {"2": "b", "3": 'c"', "4": "d"}


@pytest.mark.parametrize("orient", ["columns", "index", "split", "table", "records"])
@pytest.mark.parametrize(("name", "indent"), [("a.json", 0), ("a.json", 2), ("a.jsonl", 0)])
@pytest.mark.parametrize("preview", [30, 1 << 22])
def test_a_data_frame_gives_its_rows(tmp_path, monkeypatch, orient, name, indent, preview):
    pandas = pytest.importorskip("pandas")
    monkeypatch.setattr(json_stream, "BLOCK", preview)
    monkeypatch.setattr(json_records, "_PREVIEW", preview)
    frame = pandas.DataFrame([*RECORDS, {"tags": ["x"]}], index=[7, 3, 5])
    content = frame.to_json(orient=orient, indent=indent)
    assert read(tmp_path, {name: content}) == read_named(tmp_path, name, content) == EXPECTED


def test_settings_that_resemble_a_data_frame_stay_text_in_a_folder(tmp_path):
    files = {"a.json": '{"ok": {"text": "OK"}}', "b.json": '{"text": {"ok": "OK"}}'}
    assert read(tmp_path, files) == files
    assert read(tmp_path, files, text_field="text") == {"a.json:1": "OK", "b.json:1": "OK"}


def test_a_saved_dataset_gives_its_rows_once(tmp_path):
    datasets = pytest.importorskip("datasets")
    rows = datasets.Dataset.from_dict({"text": ["a", "b", "c"]})
    rows.save_to_disk(f"{tmp_path}/one", num_shards=3)
    rows.save_to_disk(f"{tmp_path}/one", num_shards=2)  # which leaves the three old shards
    datasets.load_from_disk(f"{tmp_path}/one").map(lambda _: {"n": 1})  # and this a cache
    assert len(list((tmp_path / "one").glob("*.arrow"))) == 6
    for path in ("one", "one/*"):
        assert [text for _, text in Corpus((tmp_path / path,))] == ["a", "b", "c"]
    datasets.DatasetDict(old=rows).save_to_disk(f"{tmp_path}/two")
    splits = {"train": rows.select([0]), "test": rows.select([1]), "empty": rows.select([])}
    datasets.DatasetDict(splits).save_to_disk(f"{tmp_path}/two")
    assert read(tmp_path / "two", {"state.json": "mine"}) == {
        "state.json": "mine",
        "test/data-00000-of-00001.arrow:1": "b",
        "train/data-00000-of-00001.arrow:1": "a",
    }


@pytest.mark.parametrize(("name", "writer"), [("a.parquet", parquet), ("a.arrow", arrow)])
def test_a_binary_id_is_text_if_it_can_be_and_otherwise_hexadecimal(tmp_path, name, writer):
    rows = [{"id": id_, "text": "a"} for id_ in ("é1".encode(), b"\xff\x10", b"\0\1")]
    assert list(read_named(tmp_path, name, writer(rows))) == ["é1", "ff10", "0001"]


def test_parquet_is_measured_before_it_is_unpacked(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "MAX_DOCUMENT_CHARACTERS", 100_000)
    with pytest.raises(RetroError, match=r"a.parquet is over the limit"):
        read_named(tmp_path, "a.parquet", parquet([{"text": "a" * 2**18}]))


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("a.jsonl", '{"text": "a", "b": LISTS}'),
        ("a.json", '{"text": "a", "b": LISTS}'),
        ("a.json", '{"b": LISTS, "text": "a"}'),
        ("a.json", '[{"text": "a"}, {"text": "a", "b": LISTS}]'),
    ],
)
def test_a_record_of_countless_values_is_refused_unparsed(tmp_path, monkeypatch, name, form):
    monkeypatch.setattr(records, "MAX_VALUES", 1000)
    monkeypatch.setattr(json_records, "_PREVIEW", 1000)
    content = form.replace("LISTS", "[" + "[]," * 1_000_000 + "[]]").encode()

    def refuse():
        with pytest.raises(RetroError, match="over the limit of 1,000 values"):
            read_named(tmp_path, name, content)

    assert cost_of(refuse)[1] < 4 * len(content)  # parsed, it would take 20 times its size


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.parquet", parquet([{"text": [[]] * 2000}])),
        ("a.arrow", arrow([{"text": [[]] * 2000}])),
        ("a.json", json.dumps({"text": "a"} | {f"{n}": [[]] * 400 for n in range(999)})),
    ],
    ids=["parquet", "arrow", "fields"],
)
def test_the_limit_on_values_holds_however_they_are_stored(tmp_path, monkeypatch, name, content):
    monkeypatch.setattr(records, "MAX_VALUES", 1000)
    with pytest.raises(RetroError, match="over the limit of 1,000 values"):
        read_named(tmp_path, name, content)


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
def test_neither_text_nor_other_records_count_as_a_records_values(tmp_path, monkeypatch, name):
    monkeypatch.setattr(records, "MAX_VALUES", 1000)
    rows = [{"text": '[{\\", ' * 30_000}, *[{"text": "a", "b": [1, 2]}] * 1000]
    assert len(read_named(tmp_path, name, WRITERS[name](rows))) == 1001
