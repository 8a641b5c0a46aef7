import bz2
import gzip
import io
import json
import lzma
import os
import subprocess
import sys
from pathlib import Path

import pytest

from retro import RetroError
from retro.corpus import finding, records
from retro.corpus.corpus import Corpus, standard_library
from tests.corpus.corpora import (
    arrow,
    parquet,
    read,
    read_log_of,
    read_named,
    read_piped,
    write,
    zstd_compress,
)

LINES = b'{"text": "one"}\n{"text": "two"}\n'


def test_ids_are_paths_or_fields_or_lines(tmp_path):
    files = {"b/c.py": "x = 1\n", "a.jsonl": '{"id": 7, "text": "one"}\n\n{"text": "two"}\n'}
    assert read(tmp_path, files) == {"7": "one", "a.jsonl:3": "two", "b/c.py": "x = 1\n"}


@pytest.mark.parametrize(
    ("content", "encoding"),
    [
        ("\ufeffé\nb\n".encode(), "utf-8"),
        ("é\r\nb\r\n".encode(), "utf-8"),
        ("é\rb\r".encode(), "utf-8"),
        ("é\r\nb\r\n".encode("utf-16"), "utf-16"),
        ("é\nb\n".encode("cp1252"), "cp1252"),
    ],
)
def test_text_reads_the_same_however_it_was_saved(tmp_path, content, encoding):
    assert read(tmp_path, {"a.txt": content}, encoding=encoding) == {"a.txt": "é\nb\n"}


def test_json_lines_read_the_same_however_they_were_saved(tmp_path):
    content = '\ufeff{"ID": "a", "Text": "x\\r\\ny\u2028z"}\r\n  \r\n{"id": "b", "text": null}'
    assert read(tmp_path, {"A.JSONL": content}) == {"a": "x\ny\u2028z"}


def test_hidden_and_binary_files_are_left_out_and_counted(tmp_path, monkeypatch):
    summary = read_log_of(monkeypatch)
    files = {"a.txt": "a", ".git/x": "b", "c.png": b"\x89PNG", "d.bin": b"a\0", "e.txt": " \n"}
    (tmp_path / "loop").symlink_to(tmp_path)
    assert read(tmp_path, files) == {"a.txt": "a"}
    assert summary == [
        "Left out 1 as hidden, such as .git",
        "Left out 2 as binary or not utf-8 (see `encoding`), such as c.png",
        "Left out 1 as empty, such as e.txt",
    ]


def test_our_own_output_inside_the_corpus_is_not_part_of_it(tmp_path, database, trained):
    files = {"inner/a.txt": "a", "inner/run.json": "{}"}
    read(tmp_path, files)
    (tmp_path / "inner/db").symlink_to(database.path)
    (tmp_path / "inner/run").symlink_to(trained)
    assert read(tmp_path, {}) == files


def test_a_json_file_is_records_if_its_lines_are(tmp_path):
    files = {"a.json": '{"text": "x"}\n{"text": "y"}\n', "b.json": '{\n"text": "z"}'}
    assert read(tmp_path, files) == {"a.json:1": "x", "a.json:2": "y", "b.json": files["b.json"]}


def test_two_folders_may_hold_the_same_names(tmp_path):
    read(tmp_path, {"x/a.txt": "1", "y/a.txt": "2"})
    assert dict(Corpus((tmp_path / "x", tmp_path / "y"))) == {"x/a.txt": "1", "y/a.txt": "2"}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "there is no utf-8 text in"),
        ({"a.txt": "é".encode("cp1252")}, "a.txt is not utf-8 text.*`encoding`"),
        ({"a.txt": "abc".encode("utf-16-le")}, "a.txt is not utf-8 text.*`encoding`"),
        ({"a.jsonl": '{"text": "a"}\n{"text": '}, "a.jsonl:2 is not a JSON object"),
        ({"a.jsonl": "[" * 100_000}, "a.jsonl:1 is nested past the limit"),
        ({"a.jsonl": '{"body": "a"}'}, r"a.jsonl:1 has no text.*\['body'\] with `text_field`"),
        ({"a.jsonl": r'{"text": "\ud800"}'}, "a.jsonl:1 has half"),
        ({"a.jsonl": '{"id": 1, "text": "a"}\n' * 2}, "two documents have the id '1'"),
        ({"a.jsonl": b'{"text": "a"}\n"\xe9"'}, "a.jsonl:2 is not utf-8 text.*`encoding`"),
        ({"a.jsonl.gz": gzip.compress(LINES)[:-9]}, "a.jsonl.gz is a damaged or incomplete"),
        ({"a.jsonl.zst": zstd_compress(LINES)[:-3]}, "a.jsonl.zst is a damaged or incomplete"),
        ({"a.jsonl.xz": lzma.compress(LINES)[:-3]}, "a.jsonl.xz is a damaged or incomplete"),
        ({"a.jsonl.bz2": bz2.compress(LINES)[:20] * 3}, "a.jsonl.bz2 is a damaged or incomplete"),
        ({"a.arrow": b"ARROW1\0\0"}, "damaged or incomplete Arrow file"),
        ({"a.parquet": parquet([{"text": "a"}])[:-9]}, "damaged or incomplete Parquet file"),
    ],
)
def test_bad_input_is_named(tmp_path, files, message):
    with pytest.raises(RetroError, match=message):
        read(tmp_path, files)


@pytest.mark.parametrize(
    ("name", "start", "filling"),
    [
        ("a.txt", "", "a"),
        ("a.jsonl", "", "a"),
        ("a.json", '[{"text": "', "a"),
        ("a.json", '{"text": "a", ', '"b": 1, '),
        ("a.csv", "text\n", "a"),
        ("a.csv", 'text\n"', "a\n"),
        ("a.html", "", "a"),
        ("a.pdf", "", "a"),
    ],
)
def test_a_record_over_the_limit_is_refused_unread(tmp_path, monkeypatch, name, start, filling):
    monkeypatch.setattr(records, "MAX_DOCUMENT_CHARACTERS", 5000)
    # Reading to the end would find the file cut short.
    bomb = gzip.compress((start + filling * (9_000_000 // len(filling))).encode(), 1)[:-9]
    with pytest.raises(RetroError, match="over the limit of 5,000"):
        read_named(tmp_path, f"{name}.gz", bomb)


def test_bad_records_can_be_skipped_and_are_counted(tmp_path, monkeypatch):
    summary = read_log_of(monkeypatch)
    monkeypatch.setattr(records, "MAX_DOCUMENT_CHARACTERS", 50)
    files = {
        "a.jsonl": b'{"text\n{"text": "\xe9"}\n' + b"x" * 200 + b'\n{"b": 1}\n{"text": "a"}',
        "b.csv": 'id,text\n1,"open\n2,b\n3,too,many\n2,again\n',
        "c.json": '[{"text": "c"}, 7, {"text": "d"}, {"te',
    }
    found = read(tmp_path, files, skip_bad_records=True)
    assert found == {"a.jsonl:5": "a", "2": "b", "c.json:1": "c", "c.json:3": "d"}
    assert [line.split(", such as")[0] for line in summary] == [
        "Left out 7 as bad records",
        "Left out 1 as repeating an id",
        "Left out 1 as damaged, in part",
    ]


def test_the_id_field_can_be_chosen(tmp_path):
    files = {"a.jsonl": '{"id": 1, "Key": 7.0, "text": "a"}\n{"id": 1, "key": null, "text": "b"}'}
    assert read(tmp_path, files, id_field="key") == {"7": "a", "a.jsonl:2": "b"}
    assert list(read(tmp_path, files, id_field="")) == ["a.jsonl:1", "a.jsonl:2"]
    with pytest.raises(RetroError, match=r"a.jsonl:1 has no field 'url'.*'Key'.*`id_field`"):
        read(tmp_path, files, id_field="url")
    with pytest.raises(RetroError, match="`id_field` is for"):
        read_named(tmp_path, "a.txt", "a", id_field="key")


def test_files_without_the_text_field_stay_documents_in_a_folder(tmp_path, monkeypatch):
    summary = read_log_of(monkeypatch)
    files = {
        "a.csv": "name,kind\nnotes,text\n",
        "b.json": '[{"body": "b"}]',
        "c.json": '["word", "list"]',
        "d.json": '// settings\n{"text": 1}',
        "package.json": '{"files": ["x"], "authors": [{"name": "Ada"}]}',
    }
    write(tmp_path, {"e.parquet": parquet([{"body": "e"}]), "f.txt.gz": gzip.compress(b"f")[:-9]})
    assert read(tmp_path, files) == files
    assert [line[:20] for line in summary] == [
        "Read 5 as plain text",
        "Left out 1 as having",
        "Left out 1 as damage",
    ]
    assert "`text_field`" in summary[0]
    assert list(read_named(tmp_path, "package.json", files["package.json"])) == ["package.json"]
    with pytest.raises(RetroError, match=r"no text in a field 'words'.*\['name', 'kind'\]"):
        read(tmp_path, files, text_field="words")


def test_a_pattern_names_files_below_its_fixed_folder(tmp_path):
    write(tmp_path, dict.fromkeys(["x/b.md", "x/a/c.md", "x/d.txt", "x/.e.md", "x/[f].txt"], "a"))
    (tmp_path / "x/a/loop").symlink_to(tmp_path / "x")

    def ids(*patterns):
        return [document.id for document in Corpus(tuple(tmp_path / x for x in patterns))]

    assert ids("x/**/*.md") == ["a/c.md", "b.md"]
    assert ids("x/**") == ids("x/*") == ids("x") == ["[f].txt", "a/c.md", "b.md", "d.txt"]
    assert ids("x/*.md", "x/d*", "x/[f].txt") == ["b.md", "d.txt", "[f].txt"]
    with pytest.raises(RetroError, match=r"no file matches .*\*\.rst"):
        ids("x/*.rst")


@pytest.mark.parametrize(
    "compress", [bytes, gzip.compress, zstd_compress, lzma.compress, bz2.compress]
)
@pytest.mark.parametrize(
    ("content", "text_field", "expected"),
    [
        (b"[1] A note\r\n" * 9000, None, {"stdin": "[1] A note\n" * 9000}),
        (b"{ braces }", None, {"stdin": "{ braces }"}),
        (LINES, None, {"stdin:1": "one", "stdin:2": "two"}),
        (json.dumps(["one", "two"], indent=1).encode(), None, {"stdin:1": "one", "stdin:2": "two"}),
        (b"id;body\n7;one\n", "body", {"7": "one"}),
        (parquet([{"text": "one"}]), None, {"stdin:1": "one"}),
        (arrow([{"text": "one"}]), None, {"stdin:1": "one"}),
        (b'{"text":{"0":"one"}}', None, {"stdin:1": "one"}),
    ],
    ids=["text", "braces", "lines", "array", "table", "parquet", "arrow", "frame"],
)
def test_pipes_are_known_by_their_content(monkeypatch, compress, content, text_field, expected):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(compress(content))))
    assert dict(Corpus(("-",), text_field)) == expected
    assert read_piped(compress(content), text_field=text_field) == list(expected.values())


def test_a_document_says_where_it_came_from(tmp_path, monkeypatch):
    write(tmp_path, {"real/a.jsonl": '{"id": 7, "text": "a"}\n{"text": "b"}', "real/b.txt": "c"})
    (tmp_path / "link").symlink_to(tmp_path / "real")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"d")))
    real = tmp_path.resolve() / "real"
    assert [
        (x.id, x.source and Path(x.source.path), x.has_own_id)
        for x in Corpus(("link", "-"), id_prefix="x/")
    ] == [
        ("x/7", real / "a.jsonl", True),
        ("x/a.jsonl:2", real / "a.jsonl", False),
        ("x/b.txt", real / "b.txt", False),
        ("x/stdin", None, False),
    ]


@pytest.mark.parametrize("pattern", ["", "**/*.txt"])
def test_folders_are_read_to_a_stated_depth(tmp_path, monkeypatch, pattern):
    monkeypatch.setattr(finding, "MAX_FOLDER_DEPTH", 3)
    write(tmp_path, {"a/a/a/b.txt": "b"})
    assert dict(Corpus((tmp_path / pattern,))) == {"a/a/a/b.txt": "b"}
    write(tmp_path, {"a/a/a/a/b.txt": "b"})
    with pytest.raises(RetroError, match="past the limit of 3 nested folders"):
        list(Corpus((tmp_path / pattern,)))


def test_a_folder_deeper_than_pythons_stack_is_refused(tmp_path):
    folders = [os.path.join(tmp_path, *"a" * depth) for depth in range(1, 1101)]
    for folder in folders:
        os.mkdir(folder)
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(1000)  # Python's default, which torch.compile raises
    try:
        for path in (tmp_path, tmp_path / "**/*.txt"):
            with pytest.raises(RetroError, match="past the limit of 200 nested folders"):
                list(Corpus((path,)))
    finally:
        sys.setrecursionlimit(limit)
        for folder in reversed(folders):  # shutil.rmtree cannot go this deep
            os.rmdir(folder)


def test_parsers_are_imported_only_when_needed():
    parsers = {"pyarrow", "pypdf", "turbohtml"}
    code = f"import sys, retro.corpus.corpus; print({parsers} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_the_standard_library_comes_without_tests():
    names = {document.id for document in standard_library()}
    assert {"argparse.py", "json/decoder.py"} <= names
    assert not [name for name in names if name.startswith(("test/", "site-packages/"))]
