import io

import pytest
import sentencepiece
from hypothesis import given
from hypothesis import strategies as st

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
