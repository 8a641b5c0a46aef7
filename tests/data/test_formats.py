import csv
import gzip
import io
import json
import sys

import docx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from retro import RetroError
from retro.data import extraction, json_cursor, json_records, records
from retro.data.corpus import Corpus
from tests.data.corpora import parquet, read, read_named, summary_of, zstd_compress

RECORDS = [{"id": 1, "text": 'a, "b";\nc'}, {"id": 2, "text": "é"}]
EXPECTED = {"1": 'a, "b";\nc', "2": "é"}
CELL = '"a, ""b"";\nc"'
PDF = b"""%PDF-1.4
1 0 obj <</Type /Catalog /Pages 2 0 R>> endobj
2 0 obj <</Type /Pages /Kids [3 0 R] /Count 1>> endobj
3 0 obj <</Type /Page /Parent 2 0 R /Contents 4 0 R /Resources
<</Font <</F <</Type /Font /Subtype /Type1 /BaseFont /Helvetica>> >> >> >> endobj
4 0 obj <</Length 27>> stream
BT /F 9 Tf (One page) Tj ET
endstream endobj
trailer <</Root 1 0 R>>
startxref
0
%%EOF"""


def table(rows, delimiter):
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter).writerows([["id", "text"], *(x.values() for x in rows)])
    return file.getvalue().encode()


def word_file():
    document, file = docx.Document(), io.BytesIO()
    document.add_paragraph("Before")
    document.add_table(1, 1).cell(0, 0).text = "Cell"
    document.add_paragraph("After")
    document.save(file)
    return file.getvalue()


WRITERS = {
    "a.jsonl": lambda rows: "\n".join(map(json.dumps, rows)).encode(),
    "a.json": lambda rows: json.dumps({"data": rows}, indent=1, ensure_ascii=False).encode(),
    "a.csv": lambda rows: table(rows, ";"),
    "a.tsv": lambda rows: table(rows, "\t"),
    "a.parquet": parquet,
}
COMPRESSORS = {"": bytes, ".gz": gzip.compress, ".ZST": zstd_compress}
CHARACTERS = st.sampled_from('",;\t\n []{}\\') | st.characters(
    codec="utf-8", exclude_characters="\0\r\ufeff"
)


@given(st.lists(st.text(CHARACTERS).filter(str.strip), min_size=1), st.sampled_from([*COMPRESSORS]))
def test_what_is_written_is_read_back(tmp_path_factory, texts, compression):
    folder = tmp_path_factory.mktemp("written")
    rows = [{"id": f"n{number}", "text": text} for number, text in enumerate(texts)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_cursor, "BLOCK", 3)  # so that every kind of token gets cut
        patch.setattr(json_records, "_PREVIEW", 50)
        for name, writer in WRITERS.items():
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
        ("a.csv", "Title\n\nid;body\n1;a\n", r"\['id', 'body'\] with --text-field"),
        ("a.csv", "text\né\n".encode("cp1252"), "a.csv:2 is not utf-8 text.*--encoding"),
        ("a.csv", "text\na\n".encode("utf-16"), "a.csv is not utf-8 text.*--encoding"),
        ("a.json", '[\n{"text": "a"},\n{"text" "b"}]', "a.json:3 is not valid JSON"),
        ("a.json", '// mine\n[{"text": "a"}]', "a.json:1 is not valid JSON"),
        ("a.json", '[{"text": "a"},\n' + "[" * 9000, "a.json:2 is not valid JSON"),
        ("a.json", '[{"text": "a"},\n{"body": "b"}]', r"a.json:2 \(record 2\) has no text"),
        ("a.json", '{"data": [{"body": "a"}]}', r"\['body'\] with --text-field"),
        ("a.parquet", parquet([{"body": "a"}]), r"\['body'\] with --text-field"),
        ("a.pdf", PDF[:200], "a.pdf is a damaged or incomplete PDF file"),
        ("a.docx", b"PK\3\4", "a.docx is a damaged or incomplete DOCX file"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "bytes",
)
def test_a_bad_file_is_named(tmp_path, name, content, message):
    with pytest.raises(RetroError, match=message):
        read_named(tmp_path, name, content)


def test_pages_and_word_files_give_their_text(tmp_path):
    page = "<style>p {}</style><p>Caf&eacute; <b>op</b>en<script>run()</script></p><pre>a\n b</pre>"
    files = {"a.HTML": page, "b.pdf.gz": gzip.compress(PDF), "c.docx": word_file()}
    assert {name: text.strip() for name, text in read(tmp_path, files).items()} == {
        "a.HTML": "Café open\n\na\n b",
        "b.pdf.gz": "One page",
        "c.docx": "Before\nCell\nAfter",
    }


def test_packed_formats_are_measured_before_they_are_unpacked(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "MAX_DOCUMENT_CHARACTERS", 100_000)
    for name, content in (("a.docx", word_file()), ("a.parquet", parquet([{"text": "a" * 2**18}]))):
        assert len(content) < 100_000
        with pytest.raises(RetroError, match=f"{name} is over the limit"):
            read_named(tmp_path, name, content)


def test_without_the_extra_the_summary_says_how_to_install_it(tmp_path, monkeypatch):
    summary = summary_of(monkeypatch)
    monkeypatch.setattr(extraction, "missing_parser", extraction.missing_parser.__wrapped__)
    for module in ("inscriptis", "pypdf"):
        monkeypatch.setitem(sys.modules, module, None)
    assert read(tmp_path, {"a.html": "<p>a</p>", "b.pdf": PDF}) == {"a.html": "<p>a</p>"}
    assert ["pip install '.[documents]'" in line for line in summary] == [True, True]
    with pytest.raises(RetroError, match=r"cannot read .*b\.pdf.*\[documents\]"):
        read_named(tmp_path, "b.pdf", PDF)


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize(
    "cells", [["a, b"], ["a, b", "c; d, e, f"], ["a"] * 60 + ['b, "c"', "d, e"]]
)
def test_one_column_reads_the_same_whatever_its_delimiter(tmp_path, delimiter, cells):
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([cell] for cell in ["text", *cells])
    assert [text for _, text in Corpus((tmp_path / "a.csv",))] == cells
