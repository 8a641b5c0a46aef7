import pytest

from retro import RetroError
from retro.data import corpus as corpus_module
from retro.data import records
from retro.data.corpus import Corpus, standard_library


def read(folder, files, **options):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return dict(Corpus((folder,), **options))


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
    warnings = []
    monkeypatch.setattr(corpus_module.log, "warning", lambda *parts: warnings.append(parts[1:]))
    files = {"a.txt": "a", ".git/x": "b", "c.png": b"\x89PNG", "d.bin": b"a\0", "e.txt": " \n"}
    (tmp_path / "loop").symlink_to(tmp_path)
    assert read(tmp_path, files) == {"a.txt": "a"}
    assert [(count, name) for count, _, name in warnings] == [(2, "c.png"), (1, "e.txt")]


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
        ({"a.txt": "é".encode("cp1252")}, "a.txt is not utf-8 text.*--encoding"),
        ({"a.txt": "abc".encode("utf-16-le")}, "a.txt is not utf-8 text.*--encoding"),
        ({"a.jsonl": '{"text": "a"}\n{"text": '}, "a.jsonl:2 is not a JSON object"),
        ({"a.jsonl": "[" * 100_000}, "a.jsonl:1 is not a JSON object"),
        ({"a.jsonl": '{"body": "a"}'}, r"a.jsonl:1 has no text.*\['body'\] with --text-field"),
        ({"a.jsonl": r'{"text": "\ud800"}'}, "a.jsonl:1 has half"),
        ({"a.jsonl": '{"id": 1, "text": "a"}\n' * 2}, "two documents have the id '1'"),
    ],
)
def test_bad_input_is_named(tmp_path, files, message):
    with pytest.raises(RetroError, match=message):
        read(tmp_path, files)


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
def test_a_document_over_the_limit_is_refused(tmp_path, monkeypatch, name):
    monkeypatch.setattr(records, "MAX_DOCUMENT_CHARACTERS", 5000)
    with pytest.raises(RetroError, match="over the limit of 5,000"):
        read(tmp_path, {name: "a" * 5001})


def test_the_standard_library_comes_without_tests():
    names = {document.id for document in standard_library()}
    assert {"argparse.py", "json/decoder.py"} <= names
    assert not [name for name in names if name.startswith(("test/", "site-packages/"))]
