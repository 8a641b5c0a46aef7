"""Cutting documents into passages, and finding them by their words."""

import json
import math
import random
import re
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

import retro
from retro import Database, RetroError
from retro.retrieval.passages import bm25, words
from retro.retrieval.passages.cutting import cut_passages, sentences
from retro.retrieval.passages.words import rough_words, terms_of, terms_of_rough
from retro.store.packed_texts import PackedTexts
from tests.corpus.corpora import parquet
from tests.corpus.test_pdf import pdf
from tests.helpers import run_command
from tests.retrieval.databases import prose

TEXTS = {
    "english": "The ferries were running late.",
    "french": "Les élèves étudiaient à Besançon.",
    "german": "Die Straße führt zur Universitätsbibliothek.",
    "polish": "Łódź leży w środku kraju.",
    "russian": "Большой театр находится в Москве.",
    "greek": "Η θάλασσα είναι γαλάζια.",  # noqa: RUF001
    "chinese": "北京是中国的首都。",
    "japanese": "東京タワーは港区にあります。",
    "korean": "서울은 한국의 수도입니다.",
    "thai": "กรุงเทพเป็นเมืองหลวง",
    "hindi": "दिल्ली भारत की राजधानी है।",
    "code": "def parseHTTPHeader(raw_byte_count): return utf8",
    "scraps": "Lighthouse.\n\n" + "word " * 400 + "\n\n* * *\n\n.\n",
}


def prepare(corpus, folder, tokenizer, **options):
    return retro.prepare(corpus, folder / "db", tokenizer.path, validation_fraction=0, **options)


@pytest.fixture(scope="module")
def languages(database, tmp_path_factory):
    return prepare(TEXTS, tmp_path_factory.mktemp("languages"), database)


@pytest.mark.parametrize(
    ("query", "document"),
    [
        *[(x, "english") for x in ("FERRY", "runs", "ｆｅｒｒｙ")],  # noqa: RUF001
        *[(x, "french") for x in ("eleve", "BESANCON", "e\u0301tudier")],
        *[(x, "german") for x in ("strasse", "Universität")],
        ("lodz", "polish"),
        *[(x, "russian") for x in ("москва", "большая")],
        ("ΘΑΛΑΣΣΕΣ", "greek"),
        ("中国首都是哪里", "chinese"),
        *[(x, "japanese") for x in ("タワー", "ﾀﾜｰ", "港区")],
        ("수도", "korean"),
        ("เมืองหลวง", "thai"),
        ("राजधानी", "hindi"),
        *[(x, "code") for x in ("http", "headers", "byte", "parse_http_header", "rawByteCount")],
    ],
)
def test_a_word_is_found_however_it_is_written(languages, query, document):
    assert languages.search(query)[0].document == document


def test_punctuation_finds_nothing_and_is_no_passage(languages):
    assert languages.search(". * ?") == []
    assert all("word" in x.text for x in languages.search("word lighthouse", 99))


@given(st.text("abAB_1 é.", max_size=20))
def test_letter_case_changes_nothing(languages, query):
    query = f"parseHTTPHeader {query}"
    assert (
        languages.search(query)
        == languages.search(query.lower())
        == languages.search(query.upper())
    )


@given(st.lists(st.sampled_from([*"aB_9 .-é—\xa0\u0301漢\xad", "HTTP", "ing" * 30])).map("".join))
def test_the_index_s_quick_analysis_gives_the_terms_of_the_plain_one(text):
    assert [x for word in rough_words(text) for x in terms_of_rough(word)] == terms_of(text)
    assert words._ASCII_PART.findall(plain := "".join(re.findall(r"\w", text, re.ASCII))) == (
        words._PART.findall(plain)
    )


PIECES = [
    "word ",
    "Two words. ",
    "\n",
    "\n\n",
    "\r\n\r\n",
    "   ",
    "x" * 300,
    "漢字。",
    "- ",
    "🙂",
    "\f",
]


@given(st.lists(st.sampled_from(PIECES), max_size=200).map("".join), st.integers(20, 60), st.data())
def test_passages_hold_every_word_once_within_their_size_and_page(text, size, data):
    pages = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=2)))
    passages = cut_passages(text, size, pages)
    edges = [edge for start, end, _ in passages for edge in (start, end)]
    texts = [text[start:end] for start, end, _ in passages]
    assert edges == sorted(edges)
    assert [*filter(str.isalnum, "".join(texts))] == [*filter(str.isalnum, text)]
    assert all(x == x.strip() and len(x.split()) <= size and len(x) <= 16 * size for x in texts)
    assert not any(start < page < end for start, end, _ in passages for page in pages)


@pytest.mark.parametrize("separator", ["\n\n", "\n", "\r\n \r\n\r\n"])
def test_paragraphs_are_passages_and_a_heading_joins_the_next(separator):
    first, second = (f"{prose(seed, 80)}." for seed in range(2))
    text = separator.join(["# Title", first, second, "The end."])
    assert [text[start:end] for start, end, _ in cut_passages(text, 250)] == [
        f"# Title{separator}{first}",
        f"{second}{separator}The end.",
    ]


def test_a_long_paragraph_is_cut_at_sentences_into_even_parts():
    text = " ".join(f"Dr. J. Smith said e.g. that {number} is odd." for number in range(12))
    assert len(sentences(text)) == 12
    parts = [text[start:end] for start, end, _ in cut_passages(text, 100)]
    assert [(x[:3], x[-4:], len(x.split())) for x in parts] == [("Dr.", "odd.", 54)] * 2


@given(st.lists(st.text(max_size=30), max_size=5), st.integers(1, 2000), st.data())
def test_any_part_of_a_packed_text_can_be_read(texts, repeats, data):
    texts = [text * repeats for text in texts]
    packed = PackedTexts.within(PackedTexts.pack(texts, "x"), "x")
    assert list(packed) == texts
    for number, text in enumerate(texts):
        start, end = sorted(data.draw(st.integers(0, len(text))) for _ in range(2))
        assert packed.read(number, start, end) == text[start:end]


def test_scores_are_bm25_s_whatever_edits_made_the_database(database, tmp_path):
    rng = random.Random(0)
    stock = [*prose(0, 30).split(), "lighthouse", "lighting"]
    texts = {str(n): " ".join(rng.choices(stock, k=rng.randint(3, 40))) for n in range(30)}
    db = prepare({name: texts[name] for name in map(str, range(20))}, tmp_path, database)
    for name in map(str, range(18, 30)):
        texts[name] += " more"
        db.add({name: texts[name]})
    db.remove(["3", "25"])
    counts = {name: Counter(terms_of(x)) for name, x in texts.items() if name not in ("3", "25")}
    mean = sum(x.total() for x in counts.values()) / len(counts)

    def score(own, term):
        holders = sum(term in x for x in counts.values())
        idf = math.log(1 + (len(counts) - holders + 0.5) / (holders + 0.5))
        norm = bm25.K1 * (1 - bm25.B + bm25.B * own.total() / mean)
        return idf * own[term] * (bm25.K1 + 1) / (own[term] + norm) / (1 + term.endswith("*"))

    for _ in range(2):
        for query in (" ".join(rng.sample(stock, 3)) for _ in range(10)):
            expected = {
                x: sum(score(y, t) for t in set(terms_of(query))) for x, y in counts.items()
            }
            found = {x.document: x.score for x in db.search(query, 99)}
            assert found == pytest.approx({x: y for x, y in expected.items() if y}, rel=1e-5)
            assert [x.score for x in db.search(query, 3)] == sorted(found.values())[::-1][:3]
        db.compact()


def test_a_passage_knows_its_place(database, tmp_path):
    (docs := tmp_path / "docs").mkdir()
    (docs / "a.txt").write_text(f"🙂 {prose(0)}\r\n\r\nThe heron {prose(1)}\n", newline="")
    (docs / "b.pdf").write_bytes(pdf("One", "", "The walrus", title="Seals"))
    (docs / "c.pdf").write_bytes(pdf("The puffin"))
    (docs / "d.html").write_text("<title>Voles</title><p>The lemming</p>")
    db = prepare(docs, tmp_path, database, passage_words=70)
    found = [db.search(word)[0] for word in ("heron", "walrus", "puffin", "lemming")]
    assert [(x.document, x.line, x.page, x.metadata) for x in found] == [
        ("a.txt", 3, None, {}),
        ("b.pdf", 3, 3, {"title": "Seals"}),
        ("c.pdf", 1, 1, {}),
        ("d.html", 1, None, {"title": "Voles"}),
    ]
    assert [db.text(x.document)[x.start : x.end] for x in found] == [x.text for x in found]
    assert db.search("vole")[0].document == "d.html"
    assert "b.pdf, page 3" in run_command("db", "search", db.path, "walrus").stdout
    assert run_command("db", "list", db.path, "--json").json() == db.ids()
    assert run_command("db", "show", db.path, "c.pdf").stdout == "The puffin\n"
    run_command("db", "show", db.path, "e.txt").assert_refused("no document", "retro db list")


RECORD = {"id": "a", "text": "The heron.", "Title": "Birds", "URL": "u", "owner": "Ann", "pay": 7}


@pytest.mark.parametrize("kind", ["jsonl", "csv", "parquet"])
def test_other_fields_than_title_and_url_are_kept_only_on_request(database, tmp_path, kind):
    contents = {
        "jsonl": json.dumps(RECORD).encode(),
        "csv": "\n".join(",".join(map(str, x)) for x in (RECORD, RECORD.values())).encode(),
        "parquet": parquet([RECORD]),
    }
    (path := tmp_path / f"records.{kind}").write_bytes(contents[kind])
    db = prepare(path, tmp_path, database)
    assert db.search("heron")[0].metadata == {"title": "Birds", "url": "u"}
    assert run_command("db", "add", db.path, path, "--metadata-field", "owner").status == 0
    assert db.search("heron")[0].metadata == {"title": "Birds", "url": "u", "owner": "Ann"}
    run_command("db", "add", db.path, path, "--metadata-field", "onwer").assert_refused("onwer")


def test_prepare_is_not_up_to_date_with_other_details_or_sizes(database, tmp_path):
    prepare([RECORD], tmp_path, database)
    for options in ({"metadata_fields": "pay"}, {"passage_words": 50}):
        with pytest.raises(RetroError, match="other text or settings"):
            prepare([RECORD], tmp_path, database, **options)


def test_a_conversation_tells_a_follow_up_s_subject_and_lets_a_new_one_go(database, tmp_path):
    texts = {
        "tower": "Eiffel's tower is tall.",
        "tree": "Sequoias are tall.",
        "play": "Hamlet dies.",
    }
    db = prepare(texts | {str(n): prose(n, 5) for n in range(20)}, tmp_path, database)
    earlier = "Where is Eiffel's tower?"
    assert db.search("How tall?")[0].document == "tree"
    assert db.search("How tall?", conversation=earlier)[0].document == "tower"
    assert db.search("Why does Hamlet die?", conversation=earlier)[0].document == "play"


def test_a_document_s_text_is_exact_even_if_its_tokenizer_is_not(llama_database, tmp_path):
    db = prepare({"a": "Ünïcode <s> \t text ", "b": "..."}, tmp_path, llama_database)
    assert [Database.open(db.path).text(x) for x in db.ids()] == ["Ünïcode <s> \t text ", "..."]
