"""How a database is built."""

from dataclasses import dataclass
from typing import Literal

from retro.config.settings import Settings
from retro.errors import require

_MAX_CHUNK_SIZE = 4096
_MIN_VOCAB_SIZE = 300  # 259 ids stand for bytes and special tokens
MAX_VOCAB_SIZE = 1 << 22
MAX_NEIGHBORS = 4096  # that one search returns
MIN_PASSAGE_WORDS, _MAX_PASSAGE_WORDS = 20, 4000
DEFAULT_RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
DEFAULT_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
_FOR_DENSE_SEARCH = ("embedder", "query_prefix", "passage_prefix", "faiss_index")

RetrieverName = Literal["lexical", "dense", "hybrid"]
DataKind = Literal["text", "pairs", "questions"]
NearDuplicates = Literal["apart", "ignore"]


@dataclass(frozen=True, kw_only=True)
class DatabaseConfig(Settings):
    """The settings of `retro.prepare`."""

    vocab_size: int = 4096  # of a tokenizer trained on the corpus
    chunk_size: int = 16
    passage_words: int = 250  # at most, in a passage that a search returns
    validation_fraction: float = 0.05  # of the documents
    num_neighbors: int = 10  # stored for each chunk
    near_duplicates: NearDuplicates = "apart"
    retriever: RetrieverName = "lexical"
    embedder: str | None = None  # None is `DEFAULT_EMBEDDER`
    query_prefix: str | None = None  # None is the embedder's own
    passage_prefix: str | None = None
    faiss_index: str | None = None  # a factory string; None chooses by size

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
        self._check(
            "num_neighbors", 1 <= self.num_neighbors <= MAX_NEIGHBORS, f"from 1 to {MAX_NEIGHBORS}"
        )
        self._check(
            "passage_words",
            MIN_PASSAGE_WORDS <= self.passage_words <= _MAX_PASSAGE_WORDS,
            f"from {MIN_PASSAGE_WORDS} to {_MAX_PASSAGE_WORDS}",
        )
        self._check_fraction("validation_fraction")
        for name in _FOR_DENSE_SEARCH:
            require(
                getattr(self, name) is None or self.retriever != "lexical",
                f"{self._option(name)} is for dense search; add `retriever='dense'` or "
                "`retriever='hybrid'`",
            )
