"""A blend's settings, its order, and the documents that it holds out."""

import itertools
from contextlib import ExitStack
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from retro import RetroError
from retro.config import DatabaseConfig, DataConfig
from retro.config.blend import names_of, quotas_of
from retro.corpus.corpus import Document
from retro.datasets.blend.order import corpora_at, counts_before
from retro.datasets.blend.splitting import split_corpora
from retro.retrieval.build.prepare import prepare
from retro.store.spool import spooled
from tests.helpers import documents


def entries(*weights, paths=None):
    paths = paths or map(str, range(len(weights)))
    blend = [{"data": x, "weight": weight} for x, weight in zip(paths, weights, strict=True)]
    return DataConfig(blend=blend).blend


def leads(quotas, length):
    """How far each corpus is ahead of its share after each position, times the period."""
    corpora, _ = corpora_at(quotas, np.arange(length))
    steps = (corpora[:, None] == np.arange(len(quotas))) * sum(quotas) - np.array(quotas)
    return np.concatenate([np.zeros((1, len(quotas)), int), steps.cumsum(axis=0)])


@pytest.mark.parametrize("weights", list(itertools.permutations((70, 20, 10))))
def test_70_20_10_is_exact_in_every_thousand_and_within_one_in_any_window(weights):
    ahead = leads(quotas_of(entries(*weights)), 3000)
    assert not (ahead[1000:] - ahead[:-1000]).any()
    assert np.ptp(ahead, axis=0).max() <= 10


@given(st.lists(st.integers(1, 9) | st.integers(1, 500), min_size=2, max_size=9).map(tuple))
@example((997, 2, 1))
@example((670, 150, 45, 45, 45, 25, 20))
def test_any_weights_keep_the_stated_bounds(quotas):
    period, count = sum(quotas), len(quotas)
    ahead = leads(quotas, 2 * period)
    assert Fraction(int(np.abs(ahead).max()), period) <= 1 - Fraction(1, 2 * count - 2)
    assert Fraction(int(np.ptp(ahead, axis=0).max()), period) <= 2 - Fraction(1, count - 1)
    corpora, turns = corpora_at(quotas, np.arange(2 * period))
    for number, quota in enumerate(quotas):
        assert turns[corpora == number].tolist() == list(range(2 * quota))
    position = period + period // 3
    expected = np.bincount(corpora[:position], minlength=count)
    assert counts_before(quotas, position) == expected.tolist()


def test_the_order_is_fixed_and_any_position_is_found_without_replaying():
    corpora, turns = corpora_at((7, 2, 1), 10**15 + np.arange(10))
    assert corpora.tolist() == [0, 0, 1, 0, 0, 2, 0, 0, 1, 0]
    assert turns[[0, 2, 5]].tolist() == [7 * 10**14, 2 * 10**14, 10**14]


@pytest.mark.parametrize(
    ("weights", "quotas"),
    [
        ((0.7, 0.2, 0.1), (7, 2, 1)),
        ((np.float32(0.7), np.int64(1), 0.3), (7, 10, 3)),
        ((1 / 3, 1 / 3, 1 / 3), (1, 1, 1)),
        ((1e308, 1e308), (1, 1)),
        ((123_456_789_012, 98_765_432_101, 300_007), (555_555, 444_444, 1)),
    ],
)
def test_weights_become_whole_numbers(weights, quotas):
    assert quotas_of(entries(*weights)) == quotas


@pytest.mark.parametrize(
    ("blend", "message"),
    [
        *(
            ([{"data": "a", "weight": x}], r"blend\[0\].weight is .*; give a number above 0")
            for x in (0, -1, "70", None, True, float("nan"), float("inf"))
        ),
        *(
            ([{"data": x, "weight": 1}], r"blend\[0\].data is .*; it must be a path")
            for x in (2024, "", [], None, [{"text": "a"}])
        ),
        ([{"data": "a"}], "has no weight"),
        ([{"weight": 1}], "has no data"),
        ([{"data": "a", "wieght": 1}], r"did you mean data.blend\[0\].weight"),
        ([70, "wiki"], "give each corpus with its weight"),
        *((x, "must be null, or a list") for x in ([], "wiki", {"data": "a", "weight": 1})),
        ([{"data": "a", "weight": 1e7}, {"data": "b", "weight": 1}], "b less than one sequence"),
    ],
)
def test_a_bad_blend_is_refused_by_name(blend, message):
    with pytest.raises(RetroError, match=message):
        DataConfig(blend=blend)


def test_corpora_get_short_distinct_names():
    paths = [
        Path("/data/wiki"),
        "en/news/",
        "de/news",
        "/data/code/**/*.py",
        ["x/a", "b"],
        "c\x1bd",
    ]
    blend = entries(*[1] * 6, paths=paths)
    assert names_of(blend) == ["wiki", "en/news/", "de/news", "code/**/*.py", "a+b", "c\ufffdd"]
    assert names_of(entries(1, 1, paths=["a\nb", "a b"])) == ["a b#0", "a b#1"]
    assert DataConfig.from_dict(DataConfig(blend=blend).to_dict()).blend == blend


def split(database, corpora, trains_on_database=False):
    """Each corpus's texts to train on, and those that it holds out."""
    with ExitStack() as stack:
        named = ([Document(str(n), x) for n, x in enumerate(texts)] for texts in corpora)
        spools = [stack.enter_context(spooled(x, database.path.parent)) for x in named]
        splits = split_corpora(
            dict(enumerate(spools)), database.tables.snapshot, trains_on_database
        )
    return [
        tuple({texts[row] for row in splits[n][name]} for name in ("train", "validation"))
        for n, texts in enumerate(corpora)
    ]


def texts_in(database, name):
    return [database.text(x) for x in database.tables.snapshot.stores[name].ids()]


NEW = [f"Note {number} is about nothing else." for number in range(60)]


def test_a_corpus_is_split_as_prepare_splits_it_in_any_order(database, tmp_path):
    named = [Document(str(n), x) for n, x in enumerate(NEW)]
    prepared = prepare(named, tmp_path / "db", DatabaseConfig(), database.tokenizer)
    expected = tuple(set(texts_in(prepared, name)) for name in ("train", "validation"))
    assert split(database, [NEW]) == split(database, [NEW[::-1]]) == [expected]


@pytest.mark.parametrize("near_duplicates", ["apart", "ignore"])
def test_the_databases_splits_are_respected(near_duplicates, database, tmp_path):
    if near_duplicates == "ignore":
        settings = DatabaseConfig(validation_fraction=0.15, near_duplicates="ignore")
        database = prepare(documents(), tmp_path / "db", settings, database.tokenizer)
    trained, held_out = texts_in(database, "train"), texts_in(database, "validation")
    assert split(database, [trained + held_out]) == [(set(trained), set(held_out))]
    # A part of the training split has documents to spare only if the split is not trained on.
    assert split(database, [trained], trains_on_database=True) == [(set(trained), set())]
    ((_, own),) = split(database, [trained])
    assert len(own) == 2
    edited = max(held_out, key=len) + "The end."
    ((_, own),) = split(database, [[edited, *trained]], trains_on_database=True)
    assert own == ({edited} if near_duplicates == "apart" else set())


def test_no_corpus_trains_on_what_another_holds_out(database):
    ((_, usually),) = split(database, [NEW])
    lone = min(usually)
    found = split(database, [NEW, NEW[:10], NEW[5:30], [lone]])
    trained, held_out = (set().union(*sets) for sets in zip(*found, strict=True))
    assert not trained & held_out
    assert trained | held_out == set(NEW)
    assert all(own and rest for rest, own in found[:3])
    assert found[3] == ({lone}, set())
