"""Text to ids and back."""

from retro.tokenizer.base import TOKENIZER_FORMAT, Tokenizer
from retro.tokenizer.loading import load_tokenizer, open_tokenizer
from retro.tokenizer.sentencepiece import train_tokenizer

__all__ = ["TOKENIZER_FORMAT", "Tokenizer", "load_tokenizer", "open_tokenizer", "train_tokenizer"]
