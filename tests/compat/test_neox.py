import os

import pytest
import torch

from retro import RetroError
from retro.compat import neox
from retro.compat.neox import FusedScaleMaskSoftmax, SoftmaxFusionTypes, gpt2_attention_mask_func
from retro.ops import reference
from retro.ops.rotary import rotary_angles
from tests.ops.comparing import DTYPES, assert_matches


def softmax_of(kind, dtype, scale=None):
    halves = dtype == torch.float16, dtype == torch.bfloat16
    kind = SoftmaxFusionTypes[kind]
    return FusedScaleMaskSoftmax(*halves, kind, gpt2_attention_mask_func, True, scale)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("kind", ["general", "upper_triang", "none"])
def test_softmax_is_scaled_then_masked(kind, dtype):
    neox.load()
    given = (torch.rand(2, 1, 9, 9) < 0.4) & ~torch.eye(9, dtype=torch.bool)
    mask = torch.ones(9, 9, dtype=torch.bool).triu(1) if kind == "upper_triang" else given
    assert_matches(
        lambda x: softmax_of(kind, dtype, 2.0)(x, given),
        lambda x: (2 * x).masked_fill(mask, -torch.inf).softmax(-1),
        torch.randn(2, 3, 9, 9, dtype=dtype),
    )


@pytest.mark.parametrize("width", [8, 4])
def test_rotary_takes_positions_first(width):
    angles = rotary_angles(torch.arange(9), width, 1e4).repeat(1, 2)[:, None, None]
    assert_matches(
        lambda t: neox.fused_apply_rotary_pos_emb(t, angles),
        lambda t: reference.rotate(t.transpose(0, 1), torch.arange(5), width, 1e4).transpose(0, 1),
        torch.randn(5, 2, 3, 8),
    )


def test_mistakes_are_named():
    with pytest.raises(RetroError, match="not both"):
        FusedScaleMaskSoftmax(True, True, SoftmaxFusionTypes.none, None, True, None)
    with pytest.raises(RetroError, match="needs `softmax_in_fp32`"):
        FusedScaleMaskSoftmax(True, False, SoftmaxFusionTypes.none, None, False, 2.0)
    with pytest.raises(RetroError, match="`freqs` has shape"):
        neox.fused_apply_rotary_pos_emb(torch.zeros(5, 1, 1, 4), torch.zeros(4, 1, 1, 4))


@pytest.mark.skipif(not os.environ.get("RETRO_DOWNLOAD"), reason="set RETRO_DOWNLOAD=1")
@pytest.mark.parametrize(
    ("name", "kind"),
    [("google-bert/bert-base-cased", "general"), ("openai-community/gpt2", "upper_triang")],
)
@torch.no_grad()
def test_real_scores_in_fp16(name, kind):
    import transformers
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    scores = []

    def recording(module, query, key, value, _mask, **options):
        scores.append((query @ key.mT).half())
        return sdpa_attention_forward(module, query, key, value, ~mask, **options)

    texts = [
        "A model that reads its sources can be corrected by editing them. " * n for n in (9, 2)
    ]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    batch = tokenizer(texts, padding=True, return_tensors="pt")
    mask = batch["attention_mask"][:, None, None] == 0
    if kind == "upper_triang":
        mask = torch.ones(1, 1, mask.shape[-1], mask.shape[-1], dtype=torch.bool).triu(1)
    transformers.AttentionInterface.register("recording", recording)
    transformers.AutoModel.from_pretrained(name, attn_implementation="recording")(**batch)
    fused, unfused = (softmax_of(x, torch.float16, 0.125) for x in (kind, "none"))
    largest = max((fused(x, mask) - unfused(x, mask)).abs().max().item() for x in scores)
    print(f"{name}: {largest:.1e} over {len(scores)} layers")
    assert len(scores) == 12
    assert largest < 1e-3
