import functools
import io

import pytest
import sentencepiece
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from retro.tokenizer.base import NO_EOS_ID, NO_PAD_ID
from retro.tokenizer.huggingface import HuggingFaceTokenizer
from retro.tokenizer.sentencepiece import SentencePieceTokenizer
from retro.tokenizer.streaming import Detokenizer
from tests.helpers import documents


@pytest.fixture(scope="module")
def tokenizer():
    """It drops the space before a text's first word, as Llama's does."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(text for _, text in documents()),
        model_writer=model,
        vocab_size=300,
        byte_fallback=True,
        minloglevel=2,
    )
    return SentencePieceTokenizer(model.getvalue())


@given(words=st.lists(st.sampled_from(["abc", "☃", "j", "<s>"]), max_size=6), cut=st.integers(0, 6))
def test_pieces_of_text_add_up_to_the_whole(tokenizer, words, cut):
    each = [[1] if word == "<s>" else tokenizer.encode(word) for word in ("a", *words)]
    before, after = ([x for ids in part for x in ids] for part in (each[:cut], each[cut:]))
    detokenizer = Detokenizer(tokenizer, before)
    said = "".join(detokenizer.add([token]) for token in after)
    assert tokenizer.decode(before) + said == tokenizer.decode(before + after)


@functools.cache
def byte_tokenizer(kind):
    """Tokens that reach from inside one character into the next, or one for each byte."""
    if kind == "straddling":
        model = tokenizers.ByteLevelBPETokenizer()
        model.train_from_iterator(["a€я日" * 9, "€€", "яя日日a"], 262, show_progress=False)
    else:
        pieces = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"a": 256}
        model = tokenizers.Tokenizer(tokenizers.models.BPE(pieces, [], byte_fallback=True))
        model.decoder = tokenizers.decoders.ByteFallback()
    return HuggingFaceTokenizer(model.to_str().encode(), NO_EOS_ID, NO_PAD_ID)


@pytest.mark.parametrize("kind", ["straddling", "bytes"])
@given(text=st.text("a€я日😀", max_size=60), size=st.sampled_from([1, 3, 8, 70]))
def test_a_character_comes_out_with_the_tokens_that_complete_it(kind, text, size):
    tokenizer = byte_tokenizer(kind)
    ids, lengths = tokenizer.encode(text), tokenizer.byte_lengths()
    detokenizer, said = Detokenizer(tokenizer), ""
    for end in range(size, len(ids) + size, size):
        said += detokenizer.add(ids[end - size : end])
        arrived = sum(lengths[token] for token in ids[:end])
        assert said == text.encode()[:arrived].decode(errors="ignore")
    assert (said, detokenizer.add([], is_last=True)) == (text, "")
