"""Long texts, which no tokenizer may be given whole."""

import io
import random
import tracemalloc

import pytest
import sentencepiece
import tokenizers
from tokenizers import normalizers, pre_tokenizers

from retro.corpus.corpus import Document
from retro.retrieval.dedup import minhash
from retro.store.segments import tokenized
from retro.store.spool import spooled
from retro.tokenizer.huggingface import HuggingFaceTokenizer
from retro.tokenizer.sentencepiece import SentencePieceTokenizer
from tests.helpers import documents

WINDOW, LENGTH = 4001, 24_000


def drawn(parts, weights=None):
    return "".join(random.Random(0).choices(parts, weights, k=LENGTH))[:LENGTH]


TEXTS = {
    "prose": drawn([text for _, text in documents()]),
    "chinese": drawn("渡轮中午出发的东京。😀"),
    "minified": drawn(["var", "a=", "(b)", ";", "{}", "10", "</s>"]),
    "digits": drawn("0123456789"),
    "one letter": "a" * LENGTH,
    "runs": drawn(["ab", " ", "\n", " " * 900, "\n" * 300, "=" * 700], [50, 20, 5, 1, 1, 1]),
}
SAMPLES = [text[start : start + 12] for text in TEXTS.values() for start in range(0, 2400, 12)]


def hugging_face(pre_tokenizer=None, normalizer=None):
    model = tokenizers.Tokenizer(tokenizers.models.BPE())
    model.pre_tokenizer, model.normalizer = pre_tokenizer, normalizer
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=500, show_progress=False)
    model.train_from_iterator(SAMPLES, trainer)
    return HuggingFaceTokenizer(model.to_str().encode(), 0, -1), lambda x: model.encode(x).ids


def given_sentencepiece():
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(SAMPLES),
        model_writer=model,
        model_type="bpe",
        vocab_size=500,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    theirs = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    return SentencePieceTokenizer(model.getvalue()), theirs.encode


def with_digits_in_threes():
    words = tokenizers.Regex(r" ?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+|\s*\n+|\s+(?!\S)|\s+")
    steps = [pre_tokenizers.Split(words, "isolated"), pre_tokenizers.ByteLevel(use_regex=False)]
    return hugging_face(pre_tokenizers.Sequence(steps))


def with_marks_by_normalizer():
    steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    return hugging_face(normalizer=normalizers.Sequence(steps))


KINDS = {
    "gpt2": lambda: hugging_face(pre_tokenizers.ByteLevel(add_prefix_space=False)),
    "llama3": with_digits_in_threes,
    "llama2": with_marks_by_normalizer,
    "mistral": lambda: hugging_face(pre_tokenizers.Metaspace(prepend_scheme="first", split=False)),
    "sentencepiece": given_sentencepiece,
}


class Watched:
    """Stands in for a tokenizer's model, and notes how long its texts are."""

    def __init__(self, model):
        self.model, self.lengths = model, []

    def encode(self, text, **options):
        self.lengths.append(len(text))
        return self.model.encode(text, **options)


@pytest.mark.parametrize("kind", KINDS)
def test_windows_give_the_ids_of_the_whole(kind, monkeypatch):
    for module in ("huggingface", "sentencepiece"):
        monkeypatch.setattr(f"retro.tokenizer.{module}._WINDOW", WINDOW)
    tokenizer, encode_whole = KINDS[kind]()
    tokenizer._model = watched = Watched(tokenizer._model)
    for name, text in TEXTS.items():
        assert tokenizer.encode(text) == encode_whole(text), name
        assert max(watched.lengths) < LENGTH // 2, name


def test_preparing_a_long_text_holds_no_list_of_its_ids(tmp_path):
    tokenizer, _ = KINDS["mistral"]()
    text = "é " + TEXTS["prose"] * 80
    minhash.signatures_of(["which is compiled first"])
    with spooled([Document("a", text)], tmp_path) as spool:
        for step in (
            lambda: list(tokenized(spool, tokenizer, 1)),
            lambda: minhash.signatures_of([text]),
        ):
            tracemalloc.start()
            step()
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            assert peak < 5 * len(text)
