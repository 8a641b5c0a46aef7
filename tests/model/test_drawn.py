"""Starting weights that are made one at a time."""

import dataclasses
import weakref

import pytest
import torch
from torch import nn

from retro import RetroError, RetroModel
from retro.model import cross_attention
from retro.model.drawn import Drawn
from retro.model.lora import is_lora, with_lora
from retro.model.retrofit import Retrofitted, serves_retrieval
from retro.model.weights import input_weight, is_matrix, seeded_init
from retro.ops import deferred
from retro.parallel.groups import Groups
from tests.helpers import AIDS, MATCHES, small_config
from tests.options import every_option

EVERYTHING = {**AIDS, "suffix_head": True, "neighbor_ranks": 2, "encoder_hidden_size": 8}
EVERYTHING |= {"num_kv_heads": 2, "tied_head": False, "learned_positions": 2048}
BASE = Drawn.of(small_config(cross_attention_layers=()), seed=1)
STREAMS = {
    "new": Drawn.of(small_config(**EVERYTHING), seed=3),
    "match": Drawn.of(small_config(**MATCHES), seed=3),
    "retrofit": Retrofitted("", small_config(**AIDS, suffix_head=True), None, BASE, 3),
    "lora": with_lora(BASE, 4, seed=3),
}
each_stream = pytest.mark.parametrize("stored", STREAMS.values(), ids=STREAMS)


def assert_as_built(config):
    with seeded_init(3):
        built = RetroModel(config, Groups()).state_dict()
    streamed = list(Drawn.of(config, 3).tensors(None))
    assert len(streamed) == len(built)
    torch.testing.assert_close(dict(streamed), built, rtol=0, atol=0)


@pytest.fixture
def draws(monkeypatch):
    """Weak references to the memory of each draw that has been made."""
    made, replay = [], deferred._Draw.replay

    def noting(draw, generator):
        assert not any(x() is not None for x in made), "an earlier draw is still held"
        values = replay(draw, generator)
        made.append(weakref.ref(values.untyped_storage()))
        return values

    monkeypatch.setattr(deferred._Draw, "replay", noting)
    return made


@pytest.fixture
def with_extra(monkeypatch):
    """Returns the config of a user's cross-attention, which has the weight that `make` gives."""
    monkeypatch.setattr(cross_attention, "_KINDS", dict(cross_attention._KINDS))

    def register(make):
        @cross_attention.register("own")
        class Own(cross_attention.ChunkedCrossAttention):
            def __init__(self, config, spec, groups):
                super().__init__(config, spec, groups)
                self.extra = nn.Parameter(make(input_weight(config, spec, spec.hidden_size)))

        return small_config(cross_attention="own")

    return register


def test_the_values_are_those_of_a_model_that_is_built_whole():
    for changes in (*every_option(), EVERYTHING, MATCHES, MATCHES | {"encoder_hidden_size": 24}):
        assert_as_built(small_config(**changes))


@pytest.mark.parametrize(
    ("kind", "expected"),
    [("new", 32.89082), ("match", 3.38724), ("retrofit", 43.69463), ("lora", 13.59711)],
)
def test_a_seed_gives_the_weights_that_published_figures_rest_on(kind, expected):
    tensors = [x.flatten().double() for _, x in STREAMS[kind].tensors(None)]
    assert sum(x @ torch.arange(len(x)).double().sin() for x in tensors) == pytest.approx(
        expected, abs=1e-4
    )


@each_stream
def test_one_matrix_is_held_at_a_time(stored, draws):
    yielded, state = [], torch.get_rng_state()
    for name, tensor in stored.tensors(None):
        assert torch.equal(torch.get_rng_state(), state)
        assert all(x() is None or x() is draws[-1]() for x in yielded), name
        if is_matrix(name, tensor) or is_lora(name):
            yielded.append(weakref.ref(tensor.untyped_storage()))
        del tensor
    assert len(yielded) > 10


@each_stream
def test_a_part_has_the_values_of_the_whole(stored):
    whole = {name: x.clone() for name, x in stored.tensors(None)}
    wanted, part = set(sorted(whole)[::3]), {}
    with torch.device("meta"), torch.inference_mode():
        for name, tensor in stored.tensors(wanted):
            part[name] = tensor.clone()
            tensor.zero_()  # neither this
            torch.rand(1, device="cpu")  # nor this may change what follows
    torch.testing.assert_close(part, {name: whole[name] for name in wanted}, rtol=0, atol=0)


@each_stream
def test_nothing_is_drawn_unless_something_random_is_wanted(stored, draws):
    stored = dataclasses.replace(stored)
    assert not list(stored.tensors(set()))
    assert stored.tensor("norm.weight").eq(1).all()
    assert not draws
    assert [name for name, _ in stored.tensors({"embedding.weight"})] == ["embedding.weight"]
    assert len(draws) == 1


def test_a_retrofit_adds_only_what_serves_retrieval():
    added = dict(STREAMS["retrofit"].tensors(None)).keys() - dict(BASE.tensors(None)).keys()
    built = RetroModel(STREAMS["retrofit"].config).state_dict()
    assert added == set(filter(serves_retrieval, built))


@pytest.mark.parametrize(
    "make",
    [lambda x: x, lambda x: deferred.deferred(lambda y: 0.1 * y.T, x), lambda _: torch.eye(3)],
)
def test_a_users_cross_attention_has_its_values(with_extra, make):
    assert_as_built(with_extra(make))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda x: 0.1 * x, "cross_attention.extra is computed from"),
        (lambda x: x.T, "cross_attention.extra is computed from"),
        (lambda x: x.zero_(), "cross_attention.extra is computed from"),
        (lambda x: deferred.deferred(torch.neg, deferred.deferred(torch.abs, x)), "join the two"),
        (lambda _: nn.Linear(3, 3).weight, "take them from input_weight"),
    ],
)
def test_a_weight_that_would_get_other_values_is_refused(with_extra, make, message):
    with pytest.raises(RetroError, match=message):
        dict(Drawn.of(with_extra(make), 0).tensors(None))
