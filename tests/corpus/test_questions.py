import gzip
import json

import pandas as pd
import pytest

from retro import RetroError
from retro.corpus.corpus import Corpus
from retro.corpus.inputs import open_material
from retro.corpus.pairs import Pairs
from retro.corpus.questions import Questions
from tests.corpus.corpora import parquet

RECORDS = [
    {"question": "Où?", "answers": ["Ici", "là"], "context": "C"},
    {"question": "When?", "answers": ["1969"], "context": "C"},
]
EXPECTED = [(["Où?"], ("Ici", "là"), ("C",)), (["When?"], ("1969",), ("C",))]
QAS = [x | {"answers": [{"text": y, "answer_start": 0} for y in x["answers"] * 2]} for x in RECORDS]
SQUAD = {"version": "1.1", "data": [{"title": "T", "paragraphs": [{"context": "C", "qas": QAS}]}]}
HUB = [x | {"answers": {"text": x["answers"], "answer_start": [0]}} for x in RECORDS]


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def saved(tmp_path, content, name="questions.jsonl"):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return tmp_path / name


def plain(questions):
    assert isinstance(questions, Questions)
    return [([y["content"] for y in x.messages], x.answers, x.contexts) for x in questions]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", lines(RECORDS)),
        ("a.JSON", "\ufeff" + json.dumps(RECORDS, indent=1).replace("\n", "\r\n")),
        ("a.jsonl", lines({k.title(): v for k, v in x.items()} for x in RECORDS)),
        ("a.json", json.dumps(SQUAD)),
        ("a.json", json.dumps(SQUAD, indent=2, sort_keys=True)),
        ("a.json.gz", gzip.compress(json.dumps(SQUAD).encode(), mtime=0)),
        ("a.jsonl", lines(HUB)),
        ("a.parquet", parquet(HUB)),
        ("a.csv", pd.DataFrame(RECORDS).to_csv()),
        (
            "a.csv",
            'My questions\n\nQuestion;Answer;Context\nOù?;["Ici", "là"];C\n;;\nWhen? ;1969;C',
        ),
    ],
    ids=lambda value: value[:16] if isinstance(value, str) else "bytes",
)
def test_questions_read_the_same_however_they_were_saved(tmp_path, name, content):
    assert plain(open_material(saved(tmp_path, content, name))) == EXPECTED


@pytest.mark.parametrize("given", [RECORDS, HUB, pd.DataFrame(RECORDS), SQUAD["data"]])
def test_questions_may_be_in_memory(given):
    assert plain(open_material(given)) == EXPECTED


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_each_reply_in_a_conversation_is_an_answer(tmp_path, name):
    roles = "system", "User", "assistant", "user", "assistant"
    messages = [{"role": x, "content": y} for x, y in zip(roles, "abcde", strict=True)]
    records = [{"prompt": "b", "messages": messages}]
    content = lines(records) if name == "a.jsonl" else parquet(records)
    assert plain(open_material(saved(tmp_path, content, name))) == [
        (["a", "b"], ("c",), None),
        (["a", "b", "c", "d"], ("e",), None),
    ]


@pytest.mark.parametrize(
    ("others", "kind"), [({"text": "t"}, Corpus), ({"prompt": "p", "completion": "c"}, Pairs)]
)
def test_a_file_that_could_be_either_is_named_and_can_be_chosen(tmp_path, logged, others, kind):
    path = saved(tmp_path, lines(x | others for x in RECORDS))
    assert isinstance(open_material(path), kind)
    (warning,) = logged
    assert "and not as questions" in warning
    assert plain(open_material(path, "questions")) == EXPECTED
    assert logged == [warning]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"question": "a"}, ":3 has no text in a field 'answers'"),
        ({"question": " ", "answer": "a"}, ":3 has an empty question"),
        ({"question": "a", "answers": [""]}, ":3 has an empty answer"),
        ({"messages": "a"}, ":3 has no list of records in a field 'messages'"),
        ({"messages": [{"role": "user", "content": "a"}]}, ":3 has no reply"),
        ({"messages": [{"role": "robot", "content": "a"}]}, "the role 'robot'"),
    ],
)
def test_a_bad_record_is_named(tmp_path, record, message):
    with pytest.raises(RetroError, match=message):
        open_material(saved(tmp_path, lines([*RECORDS, record])))


def test_a_kind_that_the_file_lacks_is_refused(tmp_path):
    with pytest.raises(RetroError, match="holds no questions"):
        open_material(saved(tmp_path, "text", "a.txt"), "questions")
