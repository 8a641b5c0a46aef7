"""Tensors recorded from NeMo 1.18.1's RETRO, and archives like those that it writes.

Some cases are kept in `nemo/`. `RETRO_NEMO_REFERENCE` may name a folder with the others.
"""

import io
import json
import os
import tarfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import yaml
from safetensors.torch import load_file

from retro.compat import nemo

FOLDERS = [Path(__file__).parent / "nemo", Path(os.environ.get("RETRO_NEMO_REFERENCE", "absent"))]
FORMATS = FOLDERS[0] / "formats"
PAD, EOS = 63, 62
_RECORDED = (
    "plain pad_eos ragged ragged_almost wide_head no_neighbours no_neighbours_short incremental "
    "position_embedding shipped_config rmsnorm_swiglu version2 no_bias_geglu post_ln normformer "
    "megatron_lm_compatible"
)
AT_HAND = {path.stem for folder in FOLDERS for path in folder.glob("full_*.json")}
FULL_CASES = sorted({f"full_{name}" for name in _RECORDED.split()} | AT_HAND)
SMALL = {
    "vocab_size": 64,
    "hidden_size": 16,
    "max_position_embeddings": 32,
    "num_attention_heads": 4,
    "ffn_hidden_size": 24,
    "chunk_size": 4,
    "enc_num_layers": 2,
    "dec_num_layers": 3,
    "enc_cross_attention": [1],
    "dec_cross_attention": [1, 2],
}


class Case:
    def __init__(self, name):
        found = [folder for folder in FOLDERS if (folder / f"{name}.json").exists()]
        if not found:
            pytest.skip("set RETRO_NEMO_REFERENCE to the folder of NeMo's recorded cases")
        self.path = found[0] / f"{name}.json"
        description = json.loads(self.path.read_text())
        self.tensors = load_file(self.path.with_suffix(".safetensors"))
        self.target, self.options = description["target"], description["constructor"]
        self.call = {name: self._filled(value) for name, value in description["call"].items()}
        self.compare = self.tensors["compare"]

    def _filled(self, value):
        if isinstance(value, list):
            return tuple(map(self._filled, value))
        return self.tensors[value["tensor"]] if isinstance(value, dict) else value

    def section(self, prefix):
        items = self.tensors.items()
        return {name.removeprefix(prefix): x for name, x in items if name.startswith(prefix)}

    @property
    def gradients(self):
        """Of the mean loss where `compare` is true, for some of the parameters."""
        return self.section("grad." if self.compare.all() else "grad_compare.")

    def module(self):
        options = dict(self.options)
        if "tokenizer" in options:
            options["tokenizer"] = SimpleNamespace(**options["tokenizer"])
        else:
            options["init_method"] = options["output_layer_init_method"] = torch.nn.init.zeros_
        if "layer_type" in options:
            options["layer_type"] = [nemo.LayerType[name] for name in options["layer_type"]]
        module = getattr(nemo, self.target)(**options)
        module.load_state_dict(self.section("weight."), strict=True)
        return module.eval()

    def assert_matches(self, name, actual):
        expected = self.tensors[name]
        assert actual.shape == expected.shape
        assert_near(actual[self.compare], expected[self.compare])


def assert_near(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def full_model(**changes):
    """A small model whose every weight has a visible effect."""
    options = SMALL | {"tokenizer": SimpleNamespace(eos_id=EOS)} | changes
    model = nemo.MegatronRetrievalTokenLevelEncoderDecoderModule(**options)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.2 * torch.randn_like(parameter)
    return model.eval()


def full_inputs(length=18):
    """Rows with several documents, with padding, and with a whole chunk of it."""
    tokens, neighbors = torch.randint(EOS, (3, 18)), torch.randint(EOS, (3, 4, 2, 8))
    tokens[0, 5] = tokens[0, 11] = EOS
    tokens[1, :5] = tokens[1, 7] = tokens[1, -2:] = PAD
    neighbors[2, 1] = neighbors[2, :, 1, 5:] = PAD
    tokens, neighbors = tokens[:, :length], neighbors[:, : length // 4]
    return {
        "input_ids": tokens,
        "input_attn_mask": tokens != PAD,
        "retrieved_ids": neighbors,
        "retrieved_attn_mask": neighbors != PAD,
    }


def stepwise_logits(model, call, prompt_length):
    """The logits of a prefill and then of one step for each further token, joined."""
    total, size = call["input_ids"].shape[1], model.encoder.chunk_size
    starts = [0, *range(prompt_length, total)]
    pieces = []
    for start, end in zip(starts, [*starts[1:], total], strict=True):
        neighbors = (call[name] for name in ("retrieved_ids", "retrieved_attn_mask"))
        pieces.append(
            model(
                call["input_ids"][:, start:end],
                call["input_attn_mask"][:, :end],
                *(x[:, : end // size] if end >= size else None for x in neighbors),
                set_inference_key_value_memory=start == 0,
                inference_max_sequence_len=total,
                position_ids=call["position_ids"][:, start:end] if "position_ids" in call else None,
            )
        )
    return torch.cat(pieces, dim=1)


def native_inputs(call, pad_id=-1):
    pairs = ("input_ids", "input_attn_mask"), ("retrieved_ids", "retrieved_attn_mask")
    return [
        None if call[ids] is None else call[ids].masked_fill(~call[mask], pad_id)
        for ids, mask in pairs
    ]


def split_over_ranks(state, ranks, joins_gate=False):
    """Cut a whole state dict as NeMo's tensor ranks hold it."""

    def shard(name, x, rank):
        module, kind = name.split(".")[-2:]
        if module == "dense_h_to_4h" and joins_gate:
            return torch.cat([half.chunk(ranks)[rank] for half in x.chunk(2)])
        if module in ("dense", "dense_4h_to_h"):
            return x.chunk(ranks, dim=1)[rank].clone() if kind == "weight" else x
        is_whole = module.endswith(("norm", "position_embeddings", "rotary_pos_emb"))
        return x if is_whole or ranks == 1 else x.chunk(ranks)[rank].clone()

    return [{name: shard(name, x, rank) for name, x in state.items()} for rank in range(ranks)]


def archive_members(options, state, ranks=1, prefix="model."):
    config = {name: x for name, x in options.items() if name != "vocab_size"}
    config["tensor_model_parallel_size"] = ranks
    members = {"model_config.yaml": yaml.safe_dump(config).encode()}
    joins_gate = options.get("activation", "").startswith("fast-")
    for rank, shards in enumerate(split_over_ranks(state, ranks, joins_gate)):
        folder = f"mp_rank_{rank:02d}/" if ranks > 1 else ""
        members[f"{folder}model_weights.ckpt"] = saved({prefix + k: x for k, x in shards.items()})
    return members


def saved(value):
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()


def pack(path, members, mode="w", prefix="./"):
    with tarfile.open(path, mode) as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(prefix + name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return path
