"""SentencePiece tokenizers, and the training of a lossless one."""

import io
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cached_property

import sentencepiece

from retro.tokenizer.base import SPACE_MARK, Tokenizer
from retro.tokenizer.windows import encode_in_windows

_RESERVED_TOKENS = 256 + 3  # every byte, then padding, end-of-text and unknown
_RARE_CHARACTER_SHARE = 1e-5
_TRAINING_BLOCK = 2048  # characters; the trainer skips longer "sentences"
_ENCODING_BLOCK = 1 << 16  # characters; the encoder needs about 100 bytes for each
_WINDOW = 1 << 18  # characters, for a model whose text cannot be cut
# Runs of about 512 characters that end with a word. Merging within one stays in the CPU's cache.
_WORD_RUNS = re.compile(r"(?s).{1,512}.*?(?:(?<=[!-~])(?= )|\Z)")


class SentencePieceTokenizer(Tokenizer):
    """A tokenizer that is defined by a SentencePiece model."""

    file_name = "tokenizer.model"

    def __init__(self, serialized: bytes, eos_id: int | None = None, pad_id: int | None = None):
        self._model = model = sentencepiece.SentencePieceProcessor(model_proto=serialized)
        super().__init__(
            serialized,
            model.vocab_size(),
            model.eos_id() if eos_id is None else eos_id,
            model.pad_id() if pad_id is None else pad_id,
        )
        self._mark_ids = [model.piece_to_id(f"<0x{byte:02X}>") for byte in SPACE_MARK.encode()]
        # A model that adds or strips spaces would do so at every cut.
        keeps_spaces = "".join(model.encode("a  ", out_type=str)) == "a" + 2 * SPACE_MARK
        self._can_cut_text = keeps_spaces and model.is_byte(self._mark_ids[0])

    def encode_lazily(self, text: str) -> Iterable[int]:
        if not self._can_cut_text:
            return encode_in_windows(self._model.encode, text, _WINDOW)
        ids: list[int] = []
        for block in self.split_text(text):
            if block == SPACE_MARK:  # it would come back as a space, so it is spelt in bytes
                ids += self._mark_ids
            elif self._keeps_words_apart:
                for run in _WORD_RUNS.findall(block):
                    ids += self._model.encode(run)
            else:
                ids += self._model.encode(block)
        return ids

    @cached_property
    def _keeps_words_apart(self) -> bool:
        """Whether no token reaches from a word into the space after it."""
        spellings = self._model.id_to_piece(list(range(self.vocab_size)))
        return not any(SPACE_MARK in spelling.lstrip(SPACE_MARK) for spelling in spellings)

    def split_text(self, text: str) -> Iterable[str]:
        if not self._can_cut_text:
            return [text]
        parts = re.split(f"({SPACE_MARK})", text)
        return (block for part in parts for block in _blocks(part, _ENCODING_BLOCK))

    def decode_plain(self, ids: list[int]) -> str:
        return str(self._model.decode(ids)) if ids else ""

    def byte_lengths(self) -> list[int]:
        def length(token: int) -> int:
            if self._model.is_control(token):
                return 0
            if self._model.is_byte(token) or self._model.is_unknown(token):
                return 1
            return len(self._model.id_to_piece(token).replace(SPACE_MARK, " ").encode())

        return [length(token) for token in range(self.vocab_size)]


def _blocks(text: str, size: int) -> Iterator[str]:
    """Cut `text` into blocks of at most `size` characters, at line ends where it has them."""
    start = 0
    while start < len(text):
        end = start + size
        if end < len(text):
            newline = text.rfind("\n", start, end)
            if newline >= 0:
                end = newline + 1
        yield text[start:end]
        start = end


def train_tokenizer(texts: Iterable[str], vocab_size: int) -> SentencePieceTokenizer:
    """Train a byte-pair tokenizer. A text with too few merges gets a smaller vocabulary."""
    blocks = [block for text in texts for block in _blocks(text, _TRAINING_BLOCK)]
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(_with_common_characters(blocks, vocab_size - _RESERVED_TOKENS)),
        model_writer=model,
        model_type="bpe",
        vocab_size=vocab_size,
        hard_vocab_limit=False,
        max_sentence_length=4 * _TRAINING_BLOCK,
        character_coverage=1.0,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        add_dummy_prefix=False,
        allow_whitespace_only_pieces=True,
        pad_id=0,
        eos_id=1,
        unk_id=2,
        bos_id=-1,
        num_threads=1,  # the count is stored in the model, which must not depend on the machine
        minloglevel=2,
    )
    return SentencePieceTokenizer(model.getvalue())


def _with_common_characters(blocks: list[str], free_tokens: int) -> list[str]:
    """Cut rare characters out, so that the alphabet fits. They are encoded as bytes."""
    counts = Counter(itertools.chain.from_iterable(blocks))
    threshold = counts.total() * _RARE_CHARACTER_SHARE
    common = [char for char, count in counts.most_common(free_tokens * 3 // 4) if count > threshold]
    runs = re.compile(f"[{re.escape(''.join(common))}]+")
    return [run for block in blocks for run in runs.findall(block)]
