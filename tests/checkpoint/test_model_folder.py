import pytest
import torch

from retro import RetroError, RetroModel
from retro.checkpoint import tensors
from tests.helpers import AIDS, edit_json, files_in, lively_model, random_inputs


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_saved_model_loads_the_same(tmp_path, database, dtype):
    model = lively_model(**AIDS, num_kv_heads=2, encoder_hidden_size=8).to(dtype)
    model.tokenizer = database.tokenizer
    model.save_pretrained(tmp_path / "new" / "model")
    loaded = RetroModel.from_pretrained(tmp_path / "new" / "model")
    inputs = random_inputs(model.config)
    assert loaded.config == model.config
    assert loaded.tokenizer.fingerprint == database.tokenizer.fingerprint
    assert torch.equal(loaded(*inputs).logits, model(*inputs).logits)


def test_a_large_model_is_split_and_saving_again_leaves_no_old_file(tmp_path, monkeypatch):
    (tmp_path / "model_best.safetensors").write_text("mine")
    with monkeypatch.context() as patch:
        patch.setattr(tensors, "MAX_FILE_BYTES", 20_000)
        lively_model().save_pretrained(tmp_path)
    assert len(list(tmp_path.glob("model-*.safetensors"))) > 1
    loaded = RetroModel.from_pretrained(tmp_path)
    torch.testing.assert_close(loaded.state_dict(), lively_model().state_dict())
    loaded.save_pretrained(tmp_path)
    assert sorted(files_in(tmp_path)) == [
        "README.md",
        "config.json",
        "model.safetensors",
        "model_best.safetensors",
    ]


def test_another_programs_config_is_not_overwritten(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    with pytest.raises(RetroError, match="not a retro model"):
        lively_model().save_pretrained(tmp_path)
    assert files_in(tmp_path) == {"config.json": b'{"model_type": "gpt2"}'}


def test_a_database_is_not_overwritten(database):
    with pytest.raises(RetroError, match="holds a database"):
        lively_model().save_pretrained(database.path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: edit_json(folder / "config.json", version=3), "model format 3"),
        (lambda folder: edit_json(folder / "config.json", hidden_size=32), "damaged"),
        (lambda folder: (folder / "config.json").write_text("[1"), "damaged"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"cut short"), "damaged"),
        (lambda folder: (folder / "model.safetensors").unlink(), "damaged"),
    ],
)
def test_a_folder_that_cannot_be_read_is_refused(tmp_path, damage, message):
    lively_model().save_pretrained(tmp_path)
    damage(tmp_path)
    with pytest.raises(RetroError, match=message):
        RetroModel.from_pretrained(tmp_path)
