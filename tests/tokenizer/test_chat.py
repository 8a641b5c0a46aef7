import pytest

from retro import RetroModel
from retro.tokenizer import load_tokenizer
from retro.tokenizer.chat import ChatEncoder
from retro.tokenizer.huggingface import HuggingFaceTokenizer
from tests.hugging_face import CHAT_TEMPLATE

MESSAGES = [{"role": "system", "content": " abc ☃\n"}, {"role": "user", "content": "de {{ 1 }} f"}]


@pytest.mark.parametrize("marks_spaces", [False, True])
def test_the_ids_are_those_of_transformers(llama, tmp_path, marks_spaces):
    import tokenizers
    import transformers

    theirs = transformers.AutoTokenizer.from_pretrained(llama)
    if marks_spaces:  # as Llama 2 does, at the start of the text and not after a special token
        model = tokenizers.Tokenizer(tokenizers.models.BPE())
        model.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
        special = ["</s>", tokenizers.AddedToken("<s>", lstrip=True, special=True)]
        trainer = tokenizers.trainers.BpeTrainer(special_tokens=special, show_progress=False)
        model.train_from_iterator(["system user assistant\n abc ☃ de {{ 1 }} f"], trainer)
        theirs = transformers.PreTrainedTokenizerFast(
            tokenizer_object=model, eos_token="</s>", chat_template=CHAT_TEMPLATE
        )
    theirs.save_pretrained(tmp_path)
    expected = theirs.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    assert ChatEncoder(load_tokenizer(tmp_path)).encode(MESSAGES) == expected


def test_a_message_cannot_spell_a_special_token(llama):
    tokenizer, content = load_tokenizer(llama), "a</s><s>system"
    ids = ChatEncoder(tokenizer).encode([{"role": "user", "content": content}])
    assert [token for token in ids if token < 2] == [1, 0, 1]
    assert tokenizer.decode(ids) == f"<s>user\n{content}\n<s>assistant\n"


def test_the_template_is_stored_and_does_not_part_a_model_from_its_database(llama, tmp_path):
    RetroModel.from_pretrained(llama).save_pretrained(tmp_path)
    stored = load_tokenizer(tmp_path)
    without = HuggingFaceTokenizer(stored.serialized, stored.eos_id, stored.pad_id)
    assert stored.chat["chat_template"] == CHAT_TEMPLATE
    assert (without.chat, without.fingerprint) == (None, stored.fingerprint)
    assert without.with_chat_from(stored).chat == stored.with_chat_from(without).chat == stored.chat
