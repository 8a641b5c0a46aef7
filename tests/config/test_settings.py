import numpy as np
import pytest

from retro import RetroConfig, RetroError
from retro.config import OptimizerConfig


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("hidden_size", 250),
        ("hidden_size", "wide"),
        ("hidden_size", 256.5),
        ("num_layers", True),
        ("num_heads", 0),
        ("num_kv_heads", 3),
        ("head_size", 5),
        ("rotary_size", 128),
        ("norm", "batchnorm"),
        ("dropout", 1.0),
        ("dropout", float("nan")),
        ("bias", "no"),
        ("pad_id", 1),
        ("cross_attention_layers", (6,)),
        ("cross_attention_layers", (2, 2)),
        ("cross_attention_layers", 2),
        ("encoder_cross_attention_layers", (2,)),
        ("encoder_hidden_size", 30),
    ],
)
def test_a_bad_value_is_refused_by_name(name, value):
    with pytest.raises(RetroError, match=f"^model.{name} is .*; it must be"):
        RetroConfig(**{name: value})


def test_values_are_stored_in_one_form():
    config = RetroConfig(cross_attention_layers=[1], vocab_size=np.int64(9), dropout=0)
    assert config == RetroConfig.from_dict(config.to_dict())
    assert (config.cross_attention_layers, type(config.vocab_size)) == ((1,), int)


def test_a_misspelt_field_gets_a_suggestion():
    with pytest.raises(RetroError, match=r"model.hiden_size; did you mean model.hidden_size\?"):
        RetroConfig.from_dict({"hiden_size": 8})


@pytest.mark.parametrize(
    ("decay", "expected"),
    [
        ("linear", [0.5, 1, 1, 0.7, 0.4, 0.1]),
        ("cosine", [0.5, 1, 1, 0.775, 0.325, 0.1]),
        ("constant", [0.5, 1, 1, 1, 1, 1]),
    ],
)
def test_the_schedule(decay, expected):
    config = OptimizerConfig(warmup_steps=2, decay=decay, final_lr_ratio=0.1)
    assert [config.lr_factor(step, 6) for step in range(6)] == pytest.approx(expected)
