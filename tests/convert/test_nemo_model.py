import gzip
import json
import lzma
import os
import tarfile
from functools import partial

import pytest
import torch
import yaml

from retro import Database, Engine, RetroModel, SamplingParams
from retro.convert import archive as archive_module
from tests.helpers import gradients, run_command
from tests.nemo_cases import (
    EOS,
    FORMATS,
    FULL_CASES,
    PAD,
    SMALL,
    Case,
    archive_members,
    assert_near,
    full_inputs,
    full_model,
    native_inputs,
    pack,
    saved,
)

IDS = ("--pad-id", PAD, "--eos-id", EOS)
TRAINING = ("trainer.accelerator=cpu", "trainer.precision=32", "trainer.log_every_n_steps=1")


@pytest.fixture
def convert(tmp_path):
    """Convert an archive, or members packed into one, and load the result."""

    def run(source, *options, **packing):
        if isinstance(source, dict):
            source = pack(tmp_path / "model.nemo", source, **packing)
        result = run_command("convert", source, "--out", tmp_path / "model", *options)
        assert result.status == 0, result.stderr
        return RetroModel.from_pretrained(tmp_path / "model")

    return run


def members_of(model, ranks=1, **config):
    return archive_members(SMALL | config, model.state_dict(), ranks)


def assert_same_logits(converted, original):
    call = full_inputs()
    real = call["input_attn_mask"]
    assert_near(converted(*native_inputs(call, PAD)).logits[real], original(**call)[real])


@pytest.mark.parametrize("name", ["model_tp1", "model_tp2"])
def test_nemos_own_archives_give_its_logits(name, convert):
    case = Case(f"formats/{name}")
    model = convert(case.path.with_suffix(".nemo"), *IDS)
    logits = model(case.call["input_ids"], case.call["retrieved_ids"]).logits
    case.assert_matches("output.logits", logits)


@pytest.mark.parametrize("name", FULL_CASES)
def test_the_native_model_matches_every_recorded_case(name, convert):
    case = Case(name)
    options = dict(case.options)
    eos_id = options.pop("tokenizer")["eos_id"]
    model = convert(archive_members(options, case.section("weight.")), "--eos-id", eos_id)
    if "position_ids" in case.call:  # which some cases start above 0
        model.positions.register_forward_pre_hook(
            lambda _, x: x if x[0].ndim == 4 else (x[0], case.call["position_ids"])
        )
    output = model(*native_inputs(case.call), case.tensors["input.labels"])
    case.assert_matches("output.logits", output.logits)
    case.assert_matches("output.loss", output.token_losses)
    if case.gradients:  # the word table's has passed through every layer
        actual = gradients(output.token_losses[case.compare].mean(), model)["embedding.weight"]
        assert_near(actual, case.gradients["encoder_embedding.word_embeddings.weight"])


@pytest.mark.parametrize("ranks", [1, 2, 4])
@pytest.mark.parametrize(
    "options",
    [
        {"activation": "fast-swiglu", "bias_gelu_fusion": False, "add_position_embedding": True},
        {"activation": "geglu", "transformer_block_type": "post_ln", "kv_channels": 6},
    ],
)
def test_any_tensor_size_gives_the_same_model(options, ranks, convert):
    original = full_model(**options)
    assert_same_logits(convert(members_of(original, ranks, **options), *IDS), original)


def test_normformer_keeps_each_ranks_own_norm(convert):
    options = {"transformer_block_type": "normformer"}
    original = full_model(**options)
    converted = convert(members_of(original, 2, **options), *IDS)

    def by_halves(norm, inputs, output):
        halves = torch.nn.functional.layer_norm(inputs[0].unflatten(-1, (2, 12)), (12,))
        return halves.flatten(-2) * norm.weight + norm.bias

    for name, module in original.named_modules():
        if name.endswith("mlp.normalization"):
            module.register_forward_hook(by_halves)
    assert_same_logits(converted, original)


@pytest.mark.parametrize(
    ("block_type", "shape_file"),
    [("pre_ln", "nemo:0f_base.yaml"), ("post_ln", "nemo:0f_base.yaml"), ("pre_ln", None)],
)
def test_mu_transfer_scaling_is_kept(block_type, shape_file, convert):
    options = {"transformer_block_type": block_type, "apply_query_key_layer_scaling": False}
    original = full_model(**options)
    members = members_of(original, shape_file=shape_file, **options)
    shapes = {"model.encoder_embedding.word_embeddings.weight": [None, 4]}
    converted = convert(members | {"0f_base.yaml": yaml.safe_dump(shapes).encode()}, *IDS)

    factor = (8 / 4) / 4**-0.5  # of 8 / e over 1 / sqrt(e)
    for name, module in original.named_modules():
        if name.endswith(".query"):
            module.register_forward_hook(lambda _, x, y: y * factor)
        elif name.endswith(".query_key_value"):
            scales = torch.tensor([factor, 1, 1]).repeat_interleave(4).repeat(4)
            module.register_forward_hook(lambda _, x, y, scales=scales: y * scales)
    if shape_file:
        original.tokens_head.register_forward_pre_hook(lambda _, x: (x[0] / (16 / 4), x[1]))
    assert_same_logits(converted, original)


@pytest.mark.parametrize(
    "packing", [{"mode": "w:gz"}, {"prefix": ""}, {"prefix": "my model/"}, {"prefix": "../../"}]
)
def test_how_it_was_packed_changes_nothing(packing, convert, tmp_path):
    original = full_model()
    assert_same_logits(convert(members_of(original, 2), *IDS, **packing), original)
    assert sorted(os.listdir(tmp_path)) == ["model", "model.nemo"]
    assert not (tmp_path / "../../model_config.yaml").exists()


def test_an_unpacked_folder_converts_too(convert, tmp_path):
    case = Case("formats/model_tp2")
    with tarfile.open(FORMATS / "model_tp2.nemo") as archive:
        archive.extractall(tmp_path / "unpacked", filter="data")
    model = convert(tmp_path / "unpacked", *IDS)
    case.assert_matches("output.logits", model(*native_inputs(case.call, PAD)).logits)


def test_half_precision_weights_under_the_o2_wrapper_become_fp32(convert):
    original = full_model().bfloat16()
    state = {name: x.bfloat16() for name, x in original.state_dict().items()}
    converted = convert(archive_members(SMALL, state, prefix="model.module."), *IDS)
    assert_same_logits(converted, original.float())


def test_the_config_is_read_as_nemo_reads_it(convert):
    original = full_model(bias_gelu_fusion=False, layernorm_epsilon=0.01)
    unread = {
        "openai_gelu": True,
        "bias_activation_fusion": True,
        "headscale": True,
        "shape_file": None,
    }
    training = {"data": {"neighbors": 3}, "encoder_seq_length": 24, "kv_channels": None}
    members = members_of(original, bias_gelu_fusion=False, **unread, **training)
    typed = b"\xef\xbb\xbf" + members["model_config.yaml"] + b"layernorm_epsilon: 1e-2\n"
    converted = convert(members | {"model_config.yaml": typed.replace(b"\n", b"\r\n")}, *IDS)
    assert_same_logits(converted, original)
    assert (converted.config.num_neighbors, converted.config.sequence_length) == (3, 24)


def test_missing_ids_are_pointed_out(tmp_path):
    result = run_command("convert", FORMATS / "model_tp2.nemo", "--out", tmp_path / "m", "--json")
    assert (result.json()["pad_id"], result.json()["vocab_size"]) == (-1, 64)
    assert "--eos-id" in result.stderr
    assert "--pad-id" in result.stderr


def test_gpt2s_files_become_a_tokenizer_with_nemos_added_pad_token(convert):
    vocabulary = {piece: n for n, piece in enumerate(["a", "b", "\u0120", "ab", "\u0120ab"])}
    files = {
        "01_vocab.json": json.dumps(vocabulary | {"<|endoftext|>": 5}).encode(),
        "02_merges.txt": "#version: 0.2\na b\n\u0120 ab\n".encode(),
    }
    section = {"library": "megatron", "type": "GPT2BPETokenizer", "model": None}
    section |= {"vocab_file": "nemo:01_vocab.json", "merge_file": "nemo:02_merges.txt"}
    model = convert(members_of(full_model(), tokenizer=section) | files)
    assert model.tokenizer.encode("ab ab a") == [3, 4, 2, 0]
    assert model.tokenizer.decode([3, 4, 2, 0, 5, 6]) == "ab ab a"
    assert (model.config.eos_id, model.config.pad_id) == (5, 6)


def test_a_converted_model_trains_evaluates_and_generates(convert, database, corpus, tmp_path):
    section = {"library": "sentencepiece", "model": "nemo:0a_text.model"}
    members = members_of(full_model(vocab_size=448), 2, tokenizer=section)
    model = convert(members | {"0a_text.model": database.tokenizer.serialized})
    assert model.tokenizer.fingerprint == database.tokenizer.fingerprint

    folder, db, run = tmp_path / "model", tmp_path / "db", tmp_path / "run"
    run_command(
        "prepare", corpus, "--out", db, "--tokenizer", folder, "--chunk-size", 4, "--json"
    ).json()
    steps = ("trainer.max_steps=20", "optimizer.lr=1e-2", "optimizer.warmup_steps=1")
    trained = run_command("train", "--db", db, "--out", run, "--init", folder, *TRAINING, *steps)
    assert trained.status == 0, trained.stderr
    before, after = (run_command("eval", x, "--db", db, "--json").json() for x in (folder, run))
    assert after["retrieval"]["loss"] < before["retrieval"]["loss"] - 0.5
    params = SamplingParams(max_new_tokens=9, ignore_eos=True)
    (completion,) = Engine(folder, Database.open(db)).generate(
        [(corpus / "01.txt").read_text()[:40]], params
    )
    assert len(completion.token_ids) == 9
    assert completion.sources[0]


class RunsCode:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def assert_refused(source, tmp_path, *fragments, options=IDS):
    if isinstance(source, dict):
        source = pack(tmp_path / "bad.nemo", source)
    before = sorted(tmp_path.rglob("*"))
    result = run_command("convert", source, "--out", tmp_path / "new/model", *options)
    result.assert_refused(*fragments)
    assert len(result.stderr.splitlines()) == 1
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize("kept", [0, 100, 1000, 0.3, 0.49, 0.9])
def test_a_truncated_archive_is_refused(kept, compressed, tmp_path):
    content = (FORMATS / "model_tp2.nemo").read_bytes()
    content = gzip.compress(content) if compressed else content
    (tmp_path / "cut.nemo").write_bytes(content[: int(kept * len(content)) if kept < 1 else kept])
    assert_refused(tmp_path / "cut.nemo", tmp_path, "cut.nemo", "truncated")


@pytest.mark.parametrize("compress", [partial(gzip.compress, compresslevel=0), lzma.compress])
def test_a_changed_byte_in_a_compressed_archive_is_refused(compress, tmp_path):
    content = bytearray(compress((FORMATS / "model_tp2.nemo").read_bytes()))
    content[len(content) // 3] ^= 1
    (tmp_path / "bad.nemo").write_bytes(content)
    assert_refused(tmp_path / "bad.nemo", tmp_path, "bad.nemo")


@pytest.mark.parametrize(
    "name", ["mp_rank_00/model_weights.ckpt", "mp_rank_01/model_weights.ckpt", "model_config.yaml"]
)
def test_a_missing_member_is_named(name, tmp_path):
    members = members_of(full_model(), 2)
    del members[name]
    assert_refused(members, tmp_path, "bad.nemo", f"has no {name}")


def test_a_link_is_not_followed(tmp_path):
    members = members_of(full_model())
    (tmp_path / "weights").write_bytes(members.pop("model_weights.ckpt"))
    with tarfile.open(pack(tmp_path / "bad.nemo", members), "a") as archive:
        link = tarfile.TarInfo("./model_weights.ckpt")
        link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path / "weights")
        archive.addfile(link)
    assert_refused(tmp_path / "bad.nemo", tmp_path, "has no model_weights.ckpt")


def test_nothing_in_an_archive_is_run(tmp_path):
    members, marker = members_of(full_model()), tmp_path / "ran"
    weights = {"model_weights.ckpt": saved({"x": RunsCode(marker)})}
    assert_refused(members | weights, tmp_path, "is not run")
    config = f"x: !!python/object/apply:os.mkdir ['{marker}']".encode()
    assert_refused(members | {"model_config.yaml": config}, tmp_path, "cannot be read")


@pytest.mark.parametrize(
    ("config", "fragment"),
    [
        ({"dec_num_layers": 4}, "which the weights lack"),
        ({"dec_num_layers": 10**9}, "more layers than"),
        ({"hidden_size": 10**19}, "far above"),
        ({"enc_cross_attention": []}, "does not call for"),
        ({"ffn_hidden_size": 32}, "where the config calls for [32, 16]"),
        ({"num_attention_heads": 2}, "rotary frequencies"),
        ({"hidden_size": "${model.width}"}, "hidden_size is '${model.width}'"),
        ({"hidden_size": None}, "has no hidden_size"),
        ({"normalization": "layernorm1p"}, "normalization"),
        ({"activation": "squared-relu"}, "without any activation"),
        ({"shape_file": "/elsewhere/base.yaml"}, "without its shape_file"),
        ({"tokenizer": {"library": "sentencepiece", "model": "model_config.yaml"}}, "--tokenizer"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(config, fragment, tmp_path):
    assert_refused(members_of(full_model(), **config), tmp_path, "bad.nemo", fragment)


@pytest.mark.parametrize(
    ("members", "fragment"),
    [
        ({"model_weights.ckpt": saved({"x": torch.ones(9)})[:200]}, "is damaged"),
        ({"model_weights.ckpt": saved([1])}, "not a state dict"),
        ({"model_weights.ckpt": saved({"x": torch.ones(9)})}, "MegatronRetrievalModel"),
        ({"model_config.yaml": b"target: nemo.MegatronGPTModel"}, "is a MegatronGPTModel"),
        ({"model_config.yaml": b"a: &a [1]\nb: [*a, *a]"}, "alias"),
        ({"model_config.yaml": b"[" * 5000}, "cannot be read"),
        ({"model_config.yaml": b" " * (archive_module.MAX_CONFIG_BYTES + 1)}, "is over"),
        ({"model_weights/common.pt": b""}, "distributed checkpoint"),
    ],
    ids=range(8),
)
def test_members_that_are_not_a_retro_are_refused(members, fragment, tmp_path):
    assert_refused(members_of(full_model()) | members, tmp_path, "bad.nemo", fragment)


@pytest.mark.parametrize(
    "spoil", [torch.Tensor.to_sparse, torch.Tensor.long, lambda x: x.to("meta")]
)
def test_tensors_without_dense_floats_are_refused(spoil, tmp_path):
    state = full_model().state_dict()
    state["tokens_head.bias"] = spoil(state["tokens_head.bias"])
    assert_refused(archive_members(SMALL, state), tmp_path, "not a dense tensor")


def test_a_tokenizer_far_smaller_than_the_model_is_pointed_out(database, tmp_path):
    source = pack(tmp_path / "x.nemo", members_of(full_model(vocab_size=640)))
    result = run_command("convert", source, "--out", tmp_path / "m", "--tokenizer", database.path)
    assert "640 ids and the tokenizer only 401" in result.stderr


def test_the_next_steps_say_what_is_missing(convert, corpus, database, tmp_path):
    archive = FORMATS / "model_tp2.nemo"
    run_command("eval", archive, "--db", database.path).assert_refused("retro convert")
    convert(archive, *IDS)
    words = "prepare", corpus, "--out", tmp_path / "db", "--tokenizer", tmp_path / "model"
    run_command(*words).assert_refused("holds no tokenizer")


def test_a_tokenizer_that_is_only_named_is_asked_for(tmp_path):
    section = {"library": "megatron", "type": "GPT2BPETokenizer", "vocab_file": None}
    members = members_of(full_model(), tokenizer=section)
    assert_refused(members, tmp_path, "--tokenizer openai-community/gpt2", options=())


def test_options_that_do_not_fit_are_refused(tmp_path, database):
    for options in (
        ("--eos-id", 64),
        ("--vocab-size", 100),
        ("--tokenizer", database.path),
        ("--chunk-size", 4),
    ):
        assert_refused(FORMATS / "model_tp2.nemo", tmp_path, options[0], options=options)
    assert_refused(tmp_path / "absent.nemo", tmp_path, "absent.nemo does not exist")
    run_command("convert", FORMATS / "model_tp2.nemo", "--out", database.path).assert_refused(
        "exists already"
    )
