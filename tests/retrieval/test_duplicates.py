import json
from itertools import starmap

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from retro import Database
from retro.corpus.corpus import Document
from retro.retrieval.build.prepare import prepare
from retro.retrieval.dedup import minhash
from retro.retrieval.dedup.duplicates import hold_out, relate
from tests.helpers import run_command
from tests.retrieval.databases import SPLITS, contents, documents_read_by, prose, settings, texts_in

ORIGINALS = {f"{number}": prose(number, 300) for number in range(20)}
VARIANTS = {f"{name}-edited": f"A title\n\n{text.upper()}" for name, text in ORIGINALS.items()}


def jaccard(one, other):
    first, second = (
        {tuple(words[start : start + 13]) for start in range(len(words) - 12)}
        for words in (one.split(), other.split())
    )
    return len(first & second) / len(first | second)


@given(st.integers(0, 10**6), st.integers(0, 400))
def test_signatures_estimate_the_jaccard_similarity_of_13_grams(seed, changed):
    words = prose(seed, 400).split()
    texts = " ".join(words), " ".join([*words[changed:], *prose(seed + 1, changed).split()])
    signatures, exact = minhash.signatures_of(texts), jaccard(*texts)
    assert (signatures[0] == signatures[1]).mean() == pytest.approx(exact, abs=0.11)
    if not 0.7 < exact < 0.88:
        assert minhash.group_labels(signatures).tolist() == [0, int(exact < 0.8)]


def test_text_without_spaces_has_near_duplicates_too():
    text = "".join(map(chr, np.random.default_rng(0).integers(0x4E00, 0x9000, 600)))
    signatures = minhash.signatures_of([text, text[5:] + "。", text[::-1]])
    assert minhash.group_labels(signatures).tolist() == [0, 0, 2]


def test_relating_two_sets_is_grouping_them_together():
    many = minhash.signatures_of(ORIGINALS.values())
    few = minhash.signatures_of([VARIANTS["13-edited"], prose(99), VARIANTS["2-edited"]])
    labels = np.concatenate(relate([many[:7], many[7:]], few))
    assert labels.tolist() == [*range(20), 13, 21, 2]
    assert labels.tolist() == minhash.group_labels(np.concatenate([many, few])).tolist()


@given(st.lists(st.integers(0, 12), min_size=2, max_size=30), st.randoms())
def test_the_split_takes_whole_groups_in_any_order(labels, rng):
    labels, order = np.array(labels), np.array(rng.sample(range(len(labels)), len(labels)))
    digests = np.random.default_rng(0).integers(1 << 60, size=len(labels))
    is_held_out = hold_out(labels, digests, 0.25)
    assert not set(labels[is_held_out]) & set(labels[~is_held_out])
    groups = len(set(labels))
    assert len(set(labels[is_held_out])) == min(max(1, round(groups / 4)), groups - 1)
    assert hold_out(labels[order], digests[order], 0.25).tolist() == is_held_out[order].tolist()


def reads_its_variant(database):
    readers = documents_read_by(database).items()
    return {name for name, read in readers if {name + "-edited", name[:-7]} & read}


@pytest.mark.parametrize("how", ["prepared", "added", "compacted"])
def test_near_duplicates_share_a_side_and_never_read_each_other(database, tmp_path, how):
    variants = {f"{name}-edited": f"A title {text}" for name, text in ORIGINALS.items()}
    first = ORIGINALS | variants if how == "prepared" else ORIGINALS
    built = prepare(starmap(Document, first.items()), tmp_path, settings(), database.tokenizer)
    built.add(variants)
    if how == "compacted":
        built.compact()
    for split in SPLITS:
        names = set(texts_in(built.tables.of_split(split).text))
        assert {f"{name}-edited" for name in names & set(ORIGINALS)} == names - set(ORIGINALS)
        assert names
    assert not reads_its_variant(built)
    joined = built.tables.for_documents(
        [Document("new", ORIGINALS["3"] + " abc")], tmp_path / "joined"
    )
    read = {joined.source.document_id(number) for number in np.unique(joined.places[..., 0])[1:]}
    assert read
    assert not read & {"3", "3-edited"}


def test_ignored_near_duplicates_read_each_other(database, tmp_path):
    variants = {f"{name}-edited": f"{text} abc" for name, text in ORIGINALS.items()}
    corpus = starmap(Document, (ORIGINALS | variants).items())
    unfiltered = settings(near_duplicates="ignore", validation_fraction=0)
    assert len(reads_its_variant(prepare(corpus, tmp_path, unfiltered, database.tokenizer))) == 40


def test_an_evaluation_set_stays_out_of_a_database(tmp_path):
    rows = [json.dumps({"id": name, "body": text}) for name, text in ORIGINALS.items()]
    (tmp_path / "all.jsonl").write_text("\n".join(rows))
    (tmp_path / "test.txt").write_text(VARIANTS["4-edited"])
    (tmp_path / "test.csv").write_text(f"id,question\n1,{ORIGINALS['7']}?\n1,{prose(99)}\n")
    command = "prepare", tmp_path / "all.jsonl", "--text-field", "body", "--out", tmp_path / "db"
    command += "--exclude", tmp_path / "test.txt", "--exclude", tmp_path / "test.csv"
    run_command(*command).assert_refused("test.csv", "--exclude-field")
    assert run_command(*command, "--exclude-field", "question").status == 0
    database = Database.open(tmp_path / "db")
    assert set(ORIGINALS) - set(contents(database)) == {"4", "7"}
    counts = database.add({"again": ORIGINALS["4"], "new": prose(50)})
    assert counts == {"added": 1, "replaced": 0, "unchanged": 0, "excluded": 1}
    assert set(contents(database)) - set(ORIGINALS) == {"new"}
