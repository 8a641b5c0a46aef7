"""Ranks set up in NeMo's way."""

import pytest
import pytorch_lightning as pl
import torch
from einops import rearrange

from retro import RetroError
from retro.compat import nemo
from retro.compat.nemo import LayerType, distributed
from retro.parallel.collectives import all_gather
from retro.process import keep_freed_memory
from tests.helpers import ROOT, gather_state, gradients, run_python
from tests.nemo_cases import (
    AT_HAND,
    Case,
    assert_near,
    full_inputs,
    full_model,
    split_over_ranks,
    stepwise_logits,
)
from tests.ranks import on_ranks


def test_modules_at_nemos_sizes_run_in_fp32_and_half():
    result = run_python("-m", "tests.compat.nemo.test_distributed", cwd=ROOT)
    assert result.stdout.count("finite") == 2, result.stderr


def test_two_tensor_ranks_match_the_recorded_cases_and_train(tmp_path):
    assert on_ranks(2, compare_and_train, tmp_path) == [sorted(AT_HAND)] * 2
    assert {
        str(path.relative_to(tmp_path / "whole")) for path in tmp_path.glob("whole/**/*.ckpt")
    } == {
        folder + name
        for folder in ("", "mp_rank_00/", "mp_rank_01/")
        for name in ("epoch=1.ckpt", "last.ckpt")
    }
    with pytest.raises(RetroError, match="tensor_model_parallel_size=2"):
        nemo.NLPDDPStrategy().load_checkpoint(tmp_path / "whole/last.ckpt")


def test_modules_are_not_built_whole_before_their_groups_exist(monkeypatch):
    monkeypatch.setattr(distributed, "_layout", distributed._layout)
    nemo.initialize_model_parallel_for_nemo(2, 0, 0, tensor_model_parallel_size=2)
    assert not torch.distributed.is_initialized()
    with pytest.raises(RetroError, match="setup_environment"):
        full_model()


@pytest.mark.parametrize(
    "options",
    [
        {"tensor_model_parallel_size": 3},
        {"pipeline_model_parallel_size": 2},
        {"global_batch_size": 6, "micro_batch_size": 1},
        {"use_fp8": True},
    ],
)
def test_a_bad_layout_is_refused_by_name(options):
    with pytest.raises(RetroError, match=next(iter(options))):
        nemo.initialize_model_parallel_for_nemo(4, 0, 0, **options)


def make_trainer(devices, **options):
    return pl.Trainer(
        strategy=nemo.NLPDDPStrategy(), accelerator="cpu", devices=devices, logger=False, **options
    )


def set_up(devices):
    trainer = make_trainer(devices)
    nemo.initialize_model_parallel_for_nemo(
        trainer.world_size, trainer.global_rank, trainer.local_rank, devices, 1, 4, 8, 1234, 30
    )
    trainer.strategy.launcher.launch(lambda: None, trainer=trainer)
    trainer.strategy.setup_environment()


@torch.no_grad()
def run_at_nemos_sizes(dtype):
    inits = nemo.init_method_normal(0.02), nemo.scaled_init_method_normal(0.02, 4)
    tokens, neighbors = torch.randint(20000, (2, 2048)), torch.randint(20000, (2, 32, 2, 128))
    real, real_neighbors = tokens > 100, neighbors > 100
    states, embedded = (torch.rand(*x.shape, 128, dtype=dtype) for x in (tokens, neighbors))

    def stack(kind, crossing):
        layers = [LayerType.encoder, crossing] * 2
        return kind(*inits, 128, 512, 4, 8, precision=16, layer_type=layers).to(dtype)

    rotary = nemo.RotaryEmbedding(16).to(dtype)
    mask = nemo.build_attention_mask_3d(
        real.view(64, 64), real_neighbors.view(64, 256), nemo.AttnMaskType.padding
    )
    cross = nemo.ParallelChunkedCrossAttention(*inits, 1, 8, 128, precision=16).to(dtype)
    encoder = stack(nemo.MegatronRetrievalTransformerEncoderModule, LayerType.retrieval_encoder)
    decoder = stack(nemo.MegatronRetrievalTransformerDecoderModule, LayerType.retrieval_decoder)
    tokenizer = type("Tokenizer", (), {"eos_id": 19998})
    model = nemo.MegatronRetrievalTokenLevelEncoderDecoderModule(
        20000, 128, 2048, 8, 512, precision=16, tokenizer=tokenizer
    ).to(dtype)
    outputs = [
        *cross(
            states.transpose(0, 1),
            mask[:, None],
            rearrange(embedded, "b k r l d -> k r l b d"),
            rotary_pos_emb=(rotary(127), rotary(128)),
        ),
        encoder.eval()(embedded, real_neighbors, real, states),
        decoder.eval()(states, real, real_neighbors, embedded),
        model.eval()(tokens, real, neighbors, real_neighbors, labels=tokens),
    ]
    shapes = [(2048, 2, 128), (128,), (2, 32, 2, 128, 128), (2048, 2, 128), (2, 2048)]
    assert [x.shape for x in outputs] == shapes
    assert [x.dtype for x in outputs] == [*[dtype] * 4, torch.float32]
    assert all(x.isfinite().all() for x in outputs)
    print("finite")


def compare_case(case):
    model = case.module()
    group, joins_gate = model.groups.tensor, "fast-" in case.options.get("activation", "")
    if case.options["num_attention_heads"] % 2 == 0:  # NeMo cannot split the others
        shards = split_over_ranks(case.section("weight."), 2, joins_gate)[group.rank]
        assert_near(dict(model.state_dict()), shards)
        model.load_state_dict(shards)
    case.assert_matches("output.logits", model(**case.call))
    case.assert_matches("output.logits", stepwise_logits(model, case.call, 2))
    loss = model(**case.call, labels=case.tensors["input.labels"])
    case.assert_matches("output.loss", loss)
    if case.gradients:
        actual = gather_state(model, gradients(loss[case.compare].mean(), model).items())
        assert_near({name: actual[name] for name in case.gradients}, case.gradients)
    model.parallel_output = True
    case.assert_matches("output.logits", all_gather(model(**case.call), group))


def compare_joined_gate():
    """A joined gate, cut unevenly, equals the two matrices that it is made of."""
    options = {"ffn_hidden_size": 7, "bias_gelu_fusion": False}
    apart, joined = (full_model(activation=name, **options) for name in ("swiglu", "fast-swiglu"))
    state = gather_state(apart, apart.state_dict().items())
    apart.load_state_dict(state)  # which clears the channels that pad a shard
    for name in [name for name in state if "4h_2" in name]:
        gate = name.replace("4h_2", "4h")
        state[gate] = torch.cat([state[gate], state.pop(name)])
    joined.load_state_dict(state)
    call = full_inputs()
    assert_near(joined(**call), apart(**call))
    assert_near(gather_state(joined, joined.state_dict().items()), state)


class Learner(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = full_model(hidden_dropout=0, attention_dropout=0).train()

    def training_step(self, batch):
        return self.model(**batch, labels=batch["input_ids"]).mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


def train_and_resume(folder):
    """Two epochs equal one and then another, with each rank's weights and optimizer restored."""
    batches = torch.utils.data.DataLoader([full_inputs()] * 2, batch_size=None)

    def fit(epochs, name, ckpt_path=None, **options):
        torch.manual_seed(1 if ckpt_path else 0)
        learner = Learner()
        saver = pl.callbacks.ModelCheckpoint(folder / name, "{epoch}", save_last=True)
        quiet = {"enable_progress_bar": False, "enable_model_summary": False}
        trainer = make_trainer(2, max_epochs=epochs, callbacks=[saver], **quiet, **options)
        trainer.fit(learner, batches, ckpt_path=ckpt_path)
        return learner.model

    with pytest.raises(RetroError, match="gradient_clip_val"):
        fit(1, "clipped", gradient_clip_val=1)
    whole = fit(2, "whole")
    replicas = whole.encoder.model.final_layernorm.weight[None]
    assert torch.equal(*all_gather(replicas, whole.groups.tensor, 0))
    fit(1, "cut")
    for name, path in (("other", folder / "cut/mp_rank_00/last.ckpt"), ("cut", "last")):
        assert_near(fit(2, name, path).state_dict(), whole.state_dict())


def compare_and_train(folder):
    set_up(devices=2)
    agreed = []
    for name in sorted(AT_HAND):
        compare_case(Case(name))
        agreed.append(name)
    compare_joined_gate()
    train_and_resume(folder)
    return agreed


if __name__ == "__main__":  # a process that no launcher has started
    keep_freed_memory()
    set_up(devices=1)
    run_at_nemos_sizes(torch.float32)
    run_at_nemos_sizes(torch.float16)
    torch.distributed.destroy_process_group()
