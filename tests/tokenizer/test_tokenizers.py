import io

import pytest
import sentencepiece
import tokenizers
import transformers
from hypothesis import example, given
from hypothesis import strategies as st

from retro import RetroError
from retro.tokenizer import load_tokenizer, train_tokenizer
from retro.tokenizer.sentencepiece import SentencePieceTokenizer
from tests.helpers import documents

TEXTS = [document.text for document in documents()]
AWKWARD = "\tdef  f():\n\n\n    😀 \u2581x </s> <pad><unk> <|end|> <0x41> ﬁ\u00a0\r\n\0 "


@pytest.fixture(scope="module")
def byte_level_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hugging-face")
    model = tokenizers.Tokenizer(tokenizers.models.BPE())
    model.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    model.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=300,
        special_tokens=["<|end|>"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
    )
    model.train_from_iterator(TEXTS, trainer)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=model, eos_token="<|end|>", pad_token="<|end|>"
    ).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module", params=["trained", "hugging_face"])
def tokenizer(request, byte_level_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    if request.param == "trained":
        train_tokenizer([*TEXTS, AWKWARD * 50], 400).save(folder)
    else:
        load_tokenizer(byte_level_folder).save(folder)
    return load_tokenizer(folder)


@given(text=st.text())
@example(text=AWKWARD)
@example(text="word " * 30_000)
def test_any_text_survives_as_text(tokenizer, text):
    ids = tokenizer.encode(text)
    assert tokenizer.decode(ids) == text
    assert not {tokenizer.eos_id, tokenizer.pad_id} & set(ids)
    lengths = tokenizer.byte_lengths()
    assert sum(lengths[token] for token in [*ids, tokenizer.eos_id]) == len(text.encode())


def test_end_of_text_is_never_taken_for_padding(byte_level_folder):
    tokenizer = load_tokenizer(byte_level_folder / "tokenizer.json")
    assert (tokenizer.eos_id, tokenizer.pad_id) == (0, -1)


@pytest.mark.parametrize("text", ["a", "\t\n.", "".join(map(chr, range(0x4E00, 0x5E00)))])
def test_tiny_texts_and_large_alphabets_train(text):
    tokenizer = train_tokenizer([text], 400)
    assert tokenizer.vocab_size <= 400
    assert tokenizer.decode(tokenizer.encode(text)) == text


def test_a_given_sentencepiece_model_encodes_as_it_always_has(tmp_path):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXTS), model_writer=model, vocab_size=60, minloglevel=2
    )
    (tmp_path / "theirs.model").write_bytes(model.getvalue())
    theirs, text = (
        sentencepiece.SentencePieceProcessor(model_proto=model.getvalue()),
        TEXTS[0] * 999,
    )
    assert load_tokenizer(tmp_path / "theirs.model").encode(text) == theirs.encode(text)


def test_what_is_no_tokenizer_is_refused(tmp_path):
    (tmp_path / "notes.model").write_text("no model")
    for name, message in [("notes.model", "not a SentencePiece"), ("absent", "does not exist")]:
        with pytest.raises(RetroError, match=message):
            load_tokenizer(tmp_path / name)


@pytest.mark.parametrize("split_by_whitespace", [True, False])
def test_a_long_text_has_the_tokens_that_sentencepiece_gives(split_by_whitespace):
    texts, model = [text.replace("a ", "a\n   ") for _, text in documents()], io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts),
        model_writer=model,
        model_type="bpe",
        vocab_size=600,
        byte_fallback=True,
        add_dummy_prefix=False,
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        split_by_whitespace=split_by_whitespace,
        minloglevel=2,
    )
    expected = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue()).encode(
        "".join(texts)
    )
    assert SentencePieceTokenizer(model.getvalue()).encode("".join(texts)) == expected
