"""`model.mup_base_width`: its exact scales, and that they hold activations steady."""

import dataclasses

import numpy as np
import pytest
import torch

from benchmarks.mup import CHECK_STEPS, activation_sizes, spreads
from retro import RetroConfig, RetroError, RetroModel
from retro.config import OptimizerConfig
from retro.config.mup import Growth
from retro.datasets.packed import PackedDataset
from retro.model.drawn import Drawn
from retro.model.loading import meta_model
from retro.model.weights import is_matrix
from retro.parallel.groups import Group, Groups
from retro.training.optimizer import make_optimizer, set_learning_rates
from tests.helpers import AIDS, MATCHES, awkward_inputs, lively_model, matches_for, small_config
from tests.options import MUP
from tests.training.runs import assert_same_outcome, train

# Each size has a growth of its own: the width 4, the feed-forward 3, all heads 8 and the encoder 2.
WIDER = {"mup_base_width": 4, "mup_base_ffn_hidden_size": 8, "mup_base_encoder_hidden_size": 4}
WIDER |= {"head_size": 8, "mup_base_head_size": 2, "mup_base_num_heads": 2}
WIDER |= {"encoder_hidden_size": 8, "activation": "swiglu", "tied_head": False}
WIDER |= {"learned_positions": 2048, "copy_head": True, "neighbor_ranks": 2, "suffix_head": True}
# The growth of each matrix's fan-in, by its name without the layer. All other parameters have none.
FAN_INS = {
    "attention.query_key_value": 4,
    "attention.output": 8,
    "cross_attention.query": 4,
    "cross_attention.key_value": 2,
    "cross_attention.value": 2,
    "cross_attention.output": 8,
    "feed_forward.gate": 4,
    "feed_forward.up": 4,
    "feed_forward.output": 3,
}
ENCODER_FAN_INS = dict.fromkeys(FAN_INS, 2)
ENCODER_FAN_INS |= {"cross_attention.key_value": 4, "feed_forward.output": 1.5}


def fan_in(config, name):
    if name == "encoder.projection":
        return 4
    if not name.endswith((".weight", ".lora_a")):
        return 1
    linear = ".".join(name.split(".")[-3:-1])
    if name.startswith("encoder"):
        return ENCODER_FAN_INS.get(linear, 1)
    is_readout = config.match_attention and linear == "cross_attention.query"
    return 1 if is_readout else FAN_INS.get(linear, 1)


def plain(config):
    return dataclasses.replace(config, **{x: None for x in vars(config) if x.startswith("mup_")})


def options_by_name(config, settings):
    """Each parameter's rate at half of the peak, its decay in one step, and its epsilon."""
    optimizer = make_optimizer(RetroModel(config), config, settings, Group(), fused=False)
    set_learning_rates(optimizer, settings, 0.5)
    return {
        name: (group["lr"], group["lr"] * group["weight_decay"], group["eps"])
        for group in optimizer.param_groups
        for name in group["param_names"]
    }


@pytest.mark.parametrize(
    ("changes", "decoder", "encoder"),
    [
        ({}, (4, 4, 4, 4, 4), (4, 4, 4, 4, 4)),
        ({"head_size": 4}, (4, 4, 1, 4, 4), (4, 4, 1, 4, 4)),
        ({"mup_base_num_heads": 2}, (4, 4, 2, 4, 4), (4, 4, 2, 4, 4)),
        ({"head_size": 4, "mup_base_num_heads": 4}, (4, 4, 1, 1, 4), (4, 4, 1, 1, 4)),
        ({"head_size": 4, "mup_base_head_size": 2}, (4, 4, 2, 4, 4), (4, 4, 2, 4, 4)),
        ({"mup_base_ffn_hidden_size": 24}, (4, 1, 4, 4, 4), (4, 1, 4, 4, 4)),
        ({"encoder_hidden_size": 16}, (4, 4, 4, 4, 1), (1, 1, 1, 1, 4)),
        ({"encoder_num_heads": 2, "head_size": 4}, (4, 4, 1, 4, 4), (4, 4, 4, 4, 4)),
        (
            {"encoder_hidden_size": 8, "encoder_ffn_hidden_size": 9},
            (4, 4, 4, 4, 1),
            (1, 1, 1, 1, 4),
        ),
    ],
)
def test_the_base_model_s_other_sizes_are_inferred(changes, decoder, encoder):
    config = small_config(mup_base_width=4, **changes)
    assert (config.layer(0).growth, config.encoder_layer(0).growth) == (decoder, encoder)


@pytest.mark.parametrize(
    "changes", [{}, {"hidden_size": 24, "head_size": 10, "encoder_hidden_size": 8, "lora_rank": 2}]
)
def test_the_base_model_is_the_one_without_the_key(changes):
    config = small_config(**changes)
    base = dataclasses.replace(config, mup_base_width=config.hidden_size)
    assert (base.layer(1), base.encoder_layer(0)) == (config.layer(1), config.encoder_layer(0))
    assert base.growth == Growth()


def test_the_base_model_trains_as_it_does_without_the_key(database, tmp_path):
    for name, value in (("with", 32), ("without", "null")):
        words = f"model.mup_base_width={value}", "trainer.max_steps=3"
        train(database.path, tmp_path / name, *words)
    assert_same_outcome(tmp_path / "with", tmp_path / "without", tolerance=0)


def test_a_run_says_what_it_takes_the_base_model_to_be(database, tmp_path):
    result = train(database.path, tmp_path / "run", "model.mup_base_width=8", "trainer.max_steps=1")
    assert "mup_base_head_size=2 model.mup_base_ffn_hidden_size=12 " in result.stderr


@pytest.mark.parametrize("changes", [{}, {"match_attention": True}])
def test_a_hidden_matrix_starts_smaller_by_the_root_of_its_fan_in(changes):
    config = small_config(**WIDER, **changes)
    wider, expected = (dict(Drawn.of(x, 0).tensors(None)) for x in (config, plain(config)))
    for name in expected.keys() - {"encoder.projection"}:  # which only picks channels
        expected[name] = expected[name] / fan_in(config, name) ** 0.5
    torch.testing.assert_close(wider, expected)


def test_copying_starts_as_small_as_random_weights_would():
    config = small_config(**WIDER, copy_init=True)
    wider, usual = (dict(Drawn.of(x, 0).tensors(None)) for x in (config, plain(config)))
    for linear, growth in (("query", 2), ("output", 8)):  # the query reads the encoder's channels
        name = f"layers.1.cross_attention.{linear}.weight"
        torch.testing.assert_close(wider[name], usual[name] / growth**0.5)


@pytest.mark.parametrize(
    ("changes", "base_lr"),
    [({}, None), ({"match_attention": True}, 1e-4), ({"lora_rank": 2}, None), (AIDS, 0)],
)
def test_a_hidden_matrix_learns_slower_by_its_fan_in_and_decays_as_fast(changes, base_lr):
    config, settings = small_config(**WIDER | changes), OptimizerConfig(base_lr=base_lr)
    wider, usual = (options_by_name(x, settings) for x in (config, plain(config)))
    assert wider.keys() == usual.keys()
    for name, (rate, decay, epsilon) in usual.items():
        expected = rate / fan_in(config, name), decay, epsilon / 4
        assert wider[name] == pytest.approx(expected, rel=1e-9, abs=0), name


@pytest.mark.parametrize(("stated", "expected"), [(None, 2**-0.5 / 4), (0.6, 0.15)])
def test_attention_s_scale_is_the_base_model_s_over_the_growth_of_a_head(stated, expected):
    config = small_config(**WIDER, attention_scale=stated, encoder_num_heads=2)
    assert config.layer(0).attention_scale == pytest.approx(expected)
    assert config.encoder_layer(0).attention_scale == pytest.approx(2**-0.5 / 2)


def test_every_readout_is_divided_by_the_growth(tmp_path):
    changes = MUP | {"mup_base_width": 4, "head_size": 4, "tied_head": False, "output_bias": True}
    lively_model(**changes).save_pretrained(tmp_path)
    wider = RetroModel.from_pretrained(tmp_path)
    weights = wider.state_dict()
    for name in weights:
        if name.endswith(("head.weight", "head.rank_weight", "cross_attention.query.weight")):
            weights[name] = weights[name] / 4
    weights["suffix_head.state_weight"] = weights["suffix_head.state_weight"] / 2  # it had the rest
    usual = RetroModel(plain(wider.config)).eval()
    usual.load_state_dict(weights)
    inputs = awkward_inputs(wider.config)
    matches = matches_for(wider.config, inputs[0])
    torch.testing.assert_close(*(x(*inputs, suffix_matches=matches) for x in (wider, usual)))


@pytest.mark.parametrize(("lora_rank", "base_lr"), [(0, None), (0, 1e-4), (2, None)])
def test_all_stages_have_the_same_groups_and_none_mixes_matrices_with_others(lora_rank, base_lr):
    config, settings = small_config(**WIDER, lora_rank=lora_rank), OptimizerConfig(base_lr=base_lr)
    options = []
    for stage in range(3):
        pipeline, counts = Group(size=3, rank=stage), (1, 1, config.num_layers - 2)
        model = meta_model(config, Groups(pipeline=pipeline, stage_layers=counts))
        groups = make_optimizer(model, config, settings, Group(), fused=False).param_groups
        for group in groups:
            assert len(set(map(is_matrix, group.pop("param_names"), group.pop("params")))) <= 1
        options.append(groups)
    assert options[0] == options[1] == options[2]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"mup_base_width": 0}, "mup_base_width is 0; it must be at least 1"),
        ({"mup_base_width": 8, "mup_base_head_size": 0}, "mup_base_head_size is 0"),
        ({"mup_base_num_heads": 2}, "left out without model.mup_base_width"),
    ],
)
def test_a_base_model_that_cannot_be_is_refused(changes, message):
    with pytest.raises(RetroError, match=message):
        small_config(**changes)


@pytest.mark.parametrize(
    "architecture",
    [MATCHES | {"suffix_head": True, "init_std": 0.05}, {"encoder_num_layers": 1}],
    ids=["tiny", "paper"],
)
def test_activations_keep_their_size_only_with_the_key(database, architecture):
    shape = {"num_layers": 1, "cross_attention_layers": (0,), **database.model_settings()}
    config = RetroConfig(**shape, **architecture)
    text = PackedDataset(database.tables.of_split("train"), 32, config)
    batches = [
        {name: torch.from_numpy(x) for name, x in text.read(numbers).items()}
        for numbers in np.arange(2 * CHECK_STEPS + 2).reshape(-1, 2)
    ]

    def sizes(width, base):
        sized = dataclasses.replace(config, hidden_size=width, mup_base_width=base)
        return activation_sizes(sized, OptimizerConfig(lr=1e-2), batches)

    narrow = sizes(64, None)
    assert max(spreads([narrow, sizes(512, 64)]).values()) < 2
    assert max(spreads([narrow, sizes(512, None)]).values()) > 10
