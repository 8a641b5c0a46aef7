"""The suffix index, against counting in the documents themselves."""

import random
from itertools import pairwise, starmap

import numpy as np
import pytest
from hypothesis import given
from hypothesis import settings as searching
from hypothesis import strategies as st

from retro import Database
from retro.corpus.corpus import Document
from retro.datasets.packed import PackedDataset
from retro.retrieval.build import builder, edits
from retro.retrieval.build.prepare import prepare
from retro.retrieval.index.kernels import ExcludedRanges
from retro.retrieval.suffixes import index as indexes
from retro.retrieval.suffixes import shard as shards
from retro.retrieval.suffixes.index import SuffixIndex, suffixes_of
from retro.retrieval.suffixes.shard import SuffixShard
from tests.helpers import documents, small_config
from tests.retrieval.databases import prose, settings
from tests.retrieval.suffixes import assert_counts, counted, occurrences, texts_of


@given(st.integers(0, 1 << 30), st.sampled_from([2, 3, 40]), st.sampled_from([63, 65535, 65536]))
def test_any_shards_and_exclusions_give_the_count_of_what_is_left(seed, kinds, vocab_size):
    rng = random.Random(seed)
    ids = range(vocab_size - kinds, vocab_size)  # next to the separator
    phrases = [rng.choices(ids, k=rng.choice([1, 2, 9, 45])) for _ in range(kinds + 2)]

    def text():
        repeats = rng.choice([1, 1, 600])  # which fills whole blocks
        parts = [*rng.choices(phrases, k=rng.randrange(9)), phrases[0][:2] * repeats]
        return [token for part in parts for token in part]

    texts = [text() for _ in range(rng.randint(1, 7))]
    starts = np.cumsum([0, *(len(x) + 1 for x in texts)])
    cuts = sorted({0, len(texts), *rng.choices(range(len(texts)), k=2)})
    runs = (texts[start:stop] for start, stop in pairwise(cuts))
    made = [
        SuffixShard.in_memory(np.concatenate(run), np.cumsum([0, *map(len, run[:-1])]), vocab_size)
        for run in runs
    ]
    for_all, own = (sorted(rng.choices(range(len(texts) + 1), k=2)) for _ in range(2))
    left = [x for n, x in enumerate(texts) if n not in (*range(*for_all), *range(*own))]
    tokens = [*text()[:50], -1, *text()[:10]]
    spans = np.tile([0, 2], (len(tokens), 1))
    excluded, suffixes = ExcludedRanges(None, starts[own], spans), suffixes_of(np.array(tokens))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(indexes, "_NARROWED_SHARE", rng.choice([0, 1]))
        index = SuffixIndex(made, starts, vocab_size, str, starts[for_all])
    matches, positions = index.look_up(suffixes, excluded)
    assert_counts(matches, left, tokens)
    targets = np.array(rng.choices(ids, k=len(tokens)))
    for end, row in enumerate(index.count_longest(suffixes, targets, 9999, excluded).tolist()):
        found = [x[:2] for x in occurrences(left, tokens[: end + 1])]
        length = found[0][0] if found else 0
        assert row == [
            length,
            [n for n, _ in found].count(length),
            found.count((length, targets[end])),
        ]
        if length:
            passage = index.passage_at(positions[end, 0], length, None)
            assert passage.token_ids == [*tokens[end + 1 - length : end + 1], matches[end, 0, 0]]
            assert str(passage.token_ids)[1:-1] in str(texts[int(passage.document)])


names = st.sampled_from(["a/1", "a/2", "b/1", "b/2", "c"])
steps = st.one_of(
    st.dictionaries(names, st.sampled_from([x.text for x in documents(6)]), min_size=1, max_size=2),
    st.sets(names, min_size=1, max_size=2),
    st.none(),
)


@searching(max_examples=6)
@given(st.lists(steps, min_size=3, max_size=5), st.sampled_from([0, edits.TOKENS_TO_ABSORB]))
def test_edits_and_filters_apply_at_once(database, tmp_path_factory, steps, absorbed):
    folder = tmp_path_factory.mktemp("edited") / "db"
    edited = prepare(documents(8), folder, settings(), database.tokenizer)
    reader, tokens = Database.open(folder), database.tokenizer.encode(documents(3)[2].text)[:40]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(edits, "TOKENS_TO_ABSORB", absorbed)
        for step in steps:
            if step is None:
                edited.compact()
            elif isinstance(step, dict):
                edited.add(step)
            else:
                edited.remove(step & set(edited.ids()))
            for prefixes in (("",), ("a/", "03")):
                matches = reader.suffix_index(prefixes).look_up(suffixes_of(np.array(tokens)))[0]
                left = texts_of(edited._live_index().store, lambda x, p=prefixes: x.startswith(p))
                assert_counts(matches, left, tokens)
    edited.verify()


def test_pieces_and_shards_of_any_size_give_the_same(database, tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "POSITIONS_PER_PIECE", 300)
    monkeypatch.setattr(builder, "TOKENS_PER_SHARD", 3000)
    cut = prepare(documents(), tmp_path / "db", settings(), database.tokenizer, segment_bytes=3000)
    assert len(list(tmp_path.glob("db/suffixes/*"))) > 2
    tokens = database.tokenizer.encode(documents(50)[45].text)[:90]
    matches = cut.suffix_index().look_up(suffixes_of(np.array(tokens))).matches
    assert_counts(matches, texts_of(cut._live_index().store), tokens)


def first_window(table, document, config):
    dataset = PackedDataset(table, 32, config)
    batch = dataset.read_places(
        dataset.places(table.text.first_chunk[[[document]]] + np.arange(4)), "retrieval"
    )
    return batch["suffix_matches"][0], batch["input_ids"][0].tolist()


def test_a_text_reads_neither_itself_nor_its_near_duplicates_nor_held_out_text(database, tmp_path):
    opening = prose(99, words=6)
    texts = {f"{n}": f"{opening} {prose(n, 200)}" for n in range(8)}
    texts |= {f"{n} again": texts[f"{n}"] + " abc" for n in range(8)}
    corpus = starmap(Document, texts.items())
    built = prepare(corpus, tmp_path / "db", settings(validation_fraction=0.25), database.tokenizer)
    config = small_config(**built.model_settings(), suffix_head=True)
    tables, train = built.tables, built.tables.of_split("train").text
    name = train.document_id(0)
    others = tables.for_documents([Document("copy", texts[name])], tmp_path / "others")
    for table in (tables.of_split("train"), tables.of_split("validation"), others):
        for document in range(table.text.num_documents):
            own = (name if table is others else table.text.document_id(document))[0]
            matches, tokens = first_window(table, document, config)
            assert_counts(matches, texts_of(train, lambda x, own=own: x[0] != own), tokens)
    given_to_forward = built.model_inputs(texts[name], config).suffix_matches[0, :32]
    assert given_to_forward.tolist() == first_window(others, 0, config)[0].tolist()


def test_a_window_reads_only_its_own_tokens_of_one_document(database):
    config = small_config(**database.model_settings(), suffix_head=True)
    table = database.tables.of_split("validation")
    batch = PackedDataset(table, 256, config).read(np.array([1]))
    owners, train = batch["document_ids"][0], texts_of(table.source)
    assert len(set(owners)) > 1
    for document in set(owners):
        inside = (owners == document) & (batch["input_ids"][0] != config.pad_id)
        tokens = batch["input_ids"][0, inside].tolist()
        assert_counts(batch["suffix_matches"][0, inside], train, tokens)
    assert not batch["suffix_matches"][batch["input_ids"] == config.pad_id].any()


def test_random_neighbors_stand_in_for_the_database(database):
    config = small_config(**database.model_settings(), suffix_head=True, num_neighbors=5)
    dataset, numbers = PackedDataset(database.tables.of_split("train"), 32, config), np.array([0])
    real, unrelated = (dataset.read(numbers, x) for x in ("retrieval", "random"))
    tokens = real["input_ids"][0].tolist()
    for end, matches in enumerate(unrelated["suffix_matches"][0].tolist()):
        read = unrelated["neighbor_ids"][0, max(0, (end + 1) // 8 - 1)]
        assert matches == counted([x[x != config.pad_id].tolist() for x in read], tokens[: end + 1])
    mixed = dataset.read(numbers, "retrieval", np.array([[False, True, False, False]]))
    for name, start, stop in (("neighbor_ids", 1, 2), ("suffix_matches", 15, 23)):
        parts = real[name][0, :start], unrelated[name][0, start:stop], real[name][0, stop:]
        assert mixed[name][0].tolist() == np.concatenate(parts).tolist()
    assert "suffix_matches" not in dataset.read(numbers, "off")


def test_random_neighbors_are_never_the_texts_own(database, tmp_path):
    corpus = [Document(f"{number}", prose(number)) for number in range(3)]
    built = prepare(corpus, tmp_path / "db", settings(validation_fraction=0), database.tokenizer)
    config = small_config(**built.model_settings(), suffix_head=True, num_neighbors=10)
    dataset = PackedDataset(built.tables.of_split("train"), 32, config)
    lengths = dataset.read(np.arange(len(dataset)), "random")["suffix_matches"][..., 1]
    assert 0 < lengths.max() < 5


def test_a_stopped_run_finds_the_same_after_additions_are_merged(database, tmp_path):
    built = prepare(documents(12), tmp_path / "db", settings(), database.tokenizer)
    config = small_config(**built.model_settings(), suffix_head=True)
    built.add(dict(documents(20)[12:]))

    def matches(view):
        return PackedDataset(view.tables.of_split("train"), 256, config).read(np.arange(9))

    state, before = built.state, matches(built)["suffix_matches"]
    built.add({**dict(documents(30)[20:]), "copy": documents()[0].text + " abc"})
    assert (matches(built)["suffix_matches"] != before).any()
    assert (matches(built.pinned_at(state))["suffix_matches"] == before).all()
