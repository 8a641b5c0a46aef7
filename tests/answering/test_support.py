"""Which passages support an answer, and comparing replies with right answers."""

import pytest

import retro
from retro import Answer
from retro.answering.matching import declines, holds_answer
from retro.answering.query import Query
from retro.answering.support import citations_for, rarity_in
from tests.retrieval.databases import prose

TEXTS = {
    "library.txt": f"{prose(0, 70)}.\n\n🙂 It is old. The library opens at half past nine.",
    "museum.txt": "The museum opens at noon. Its director is Ada Quill.",
    "首都.txt": "中国的首都是北京。上海是最大的城市。",
    **{f"{n}.txt": f"The {prose(n, 5)} is at the {prose(-n, 5)}." for n in range(1, 30)},
}


@pytest.fixture(scope="module")
def db(database, tmp_path_factory):
    out = tmp_path_factory.mktemp("support") / "db"
    return retro.prepare(TEXTS, out, database.path, passage_words=70)


@pytest.fixture(scope="module")
def few(database, tmp_path_factory):
    texts = {
        "a": "The library opens at nine, and closes at five.",
        "b": "Ada Quill keeps the keys.",
        "c": "Lunch is served at noon.",
    }
    return retro.prepare(texts, tmp_path_factory.mktemp("few") / "db", database.path)


def cite(db, question, reply):
    return citations_for(question, reply, db.search(question), rarity_in(db, None))


@pytest.mark.parametrize(
    ("question", "reply", "document", "words"),
    [
        ("When does the library open?", "Half past nine", "library.txt", "half past nine"),
        (
            "Who is the museum's director?",
            "Based on the text, ada quill.",
            "museum.txt",
            "Ada Quill",
        ),
        ("中国的首都是哪里", "北京", "首都.txt", "北京"),
    ],
)
def test_a_citation_locates_the_supporting_words(db, question, reply, document, words):
    (citation,) = cite(db, question, reply)
    assert citation.document == document
    assert [db.text(document)[start:end] for start, end in citation.support] == [words]
    assert citation in db.search(question)


@pytest.mark.parametrize(
    ("question", "reply"),
    [
        ("When does the library open?", "The library opens at dawn."),  # invented
        ("When does the library open?", "When does the library open?"),  # only the question
        ("When does the Lisbon aquarium open?", "At noon."),  # copied from another subject
        ("When does the library open?", "I don't know. Half past nine?"),
        ("When does the library open?", ""),
    ],
)
def test_an_unsupported_reply_has_no_citation(db, question, reply):
    assert db.search(question) != []
    assert cite(db, question, reply) == []


@pytest.mark.parametrize(
    ("question", "reply"),
    [
        ("Who has the keys?", "Ada Quill keeps the keys."),
        ("Can you tell me when the library opens?", "The library opens at nine."),
        ("When can I get lunch?", "Lunch is served at noon."),
        ("What's the library's closing time?", "It closes at five."),
    ],
)
def test_everyday_questions_about_a_few_documents_are_supported(few, question, reply):
    assert len(cite(few, question, reply)) == 1


def test_a_blank_context_supports_nothing():
    passage = retro.Passage("a", " ", [], 0, metadata={"title": "library nine"})
    assert citations_for("library?", "nine", [passage], rarity_in(None, None)) == []


def test_an_answer_prints_its_citations_or_why_it_has_none(db):
    passages, cited = db.search("library opens", 1), cite(db, "When does the library open?", "Nine")
    assert str(Answer("Nine", passages, cited, "stop")) == (
        'Nine\n\n[1] library.txt, line 3\n    "The library opens at half past nine."'
    )
    assert "no passage supports" in str(Answer("Ten", passages, [], "stop"))
    assert "cut off" in str(Answer("Ten", [], [], "length"))
    assert "nothing was found" in str(Answer("Ten", [], [], "stop"))


@pytest.mark.parametrize(
    ("text", "answer", "expected"),
    [
        ("It was the U.S. Army.", "US army", True),
        ("Tesla's coil", "Tesla", True),
        ("首都是北京。", "北京", True),
        ("In 1969", "96", False),
        ("A party", "art", False),
    ],
)
def test_an_answer_is_held_only_as_whole_words(text, answer, expected):
    assert holds_answer(text, ["other", answer]) is expected


def test_declining_is_told_from_answering():
    assert declines("I don\u2019t know.")
    assert declines("The text does not mention it.")
    assert not declines("They do not know each other.")


def test_a_query_has_the_question_and_what_led_to_it():
    roles = "system", "user", "assistant", "user", "assistant", "user", "tool"
    contents = "Be brief.", "one", "long " * 99, "two", "short", "three", "a result"
    messages = [{"role": x, "content": y} for x, y in zip(roles, contents, strict=True)]
    assert Query.of(messages) == ("three", "one\ntwo\nshort")
    long = Query.of([{"role": "user", "content": f"start {'x ' * 9999}end"}]).text
    assert (long[:5], long[-3:], len(long) < 5000) == ("start", "end", True)
