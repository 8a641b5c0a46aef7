"""How a database is built."""

from dataclasses import dataclass

from retro.config.settings import Settings

_MAX_CHUNK_SIZE = 4096
_MIN_VOCAB_SIZE = 300  # 259 ids stand for bytes and special tokens
MAX_VOCAB_SIZE = 1 << 22


@dataclass(frozen=True, kw_only=True)
class DatabaseConfig(Settings):
    prefix = "--"

    vocab_size: int = 4096  # of a tokenizer trained on the corpus
    chunk_size: int = 16
    validation_fraction: float = 0.05  # of the documents

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check(
            "vocab_size",
            _MIN_VOCAB_SIZE <= self.vocab_size <= MAX_VOCAB_SIZE,
            f"from {_MIN_VOCAB_SIZE} to {MAX_VOCAB_SIZE}",
        )
        self._check(
            "chunk_size", 2 <= self.chunk_size <= _MAX_CHUNK_SIZE, f"from 2 to {_MAX_CHUNK_SIZE}"
        )
        self._check_fraction("validation_fraction")
