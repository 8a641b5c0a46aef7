"""The README that is saved with a model."""

import yaml

from retro import RetroModel
from tests.helpers import lively_model


def card_of(model, folder):
    model.save_pretrained(folder)
    return (folder / "README.md").read_text()


def test_it_gives_the_base_the_tokenizer_the_chunk_size_and_the_recipe(trained, tmp_path):
    card = (trained / "model" / "README.md").read_text()
    for words in ("`tokenizer.model`, with 401", "--chunk-size 8", "steps: 80", "lr: 0.003"):
        assert words in card
    assert card_of(RetroModel.from_pretrained(trained), tmp_path / "again") == card
    card = card_of(lively_model(original_name="someone/tiny@v1"), tmp_path / "imported")
    assert yaml.safe_load(card.split("---")[1])["base_model"] == "someone/tiny"
    assert "`someone/tiny@v1`" in card


def test_nothing_that_is_shared_names_a_local_path(trained, llama, tmp_path):
    RetroModel.from_pretrained(llama).save_pretrained(tmp_path)
    for path in (*tmp_path.iterdir(), *(trained / "model").iterdir()):
        assert bytes(llama.parent) not in path.read_bytes(), path


def test_it_is_rewritten_until_someone_edits_it(tmp_path):
    card_of(lively_model(), tmp_path)
    card = card_of(lively_model(chunk_size=6), tmp_path)
    assert "--chunk-size 6" in card
    for edited in (card.replace("# A RETRO", "# My RETRO"), card + "More.\n", "Mine"):
        (tmp_path / "README.md").write_text(edited)
        assert card_of(lively_model(), tmp_path) == edited
