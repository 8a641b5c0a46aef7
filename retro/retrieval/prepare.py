"""Building a database from documents."""

import logging
from collections.abc import Iterable
from pathlib import Path

from retro.config import DatabaseConfig
from retro.data.corpus import Document
from retro.data.spool import Spool, spooled
from retro.data.store import SEGMENT_TOKENS, TokenStore, write_segments
from retro.errors import require
from retro.progress import progress
from retro.retrieval.database import DATABASE_FORMAT, SPLITS, Database, describe_stores
from retro.retrieval.lexical import LexicalIndex, build_index
from retro.retrieval.neighbors import NeighborTable
from retro.storage import StrPath, fingerprint, is_vacant, nearest_folder, staged_folder
from retro.tokenizer import Tokenizer, train_tokenizer

log = logging.getLogger(__name__)

_TOKENIZER_SAMPLE_BYTES = 1 << 24


def prepare(
    documents: Iterable[Document],
    out: StrPath,
    settings: DatabaseConfig | None = None,
    tokenizer: Tokenizer | None = None,
    segment_tokens: int = SEGMENT_TOKENS,
) -> Database:
    """Build a database at `out`, or open the one that the same inputs have already built there."""
    out, settings = Path(out), settings or DatabaseConfig()
    DATABASE_FORMAT.require_room(out)
    with spooled(documents, nearest_folder(out)) as spool:
        given = tokenizer.fingerprint if tokenizer else None
        inputs = fingerprint(spool.fingerprint, given, settings.to_dict())
        if is_vacant(out):
            with staged_folder(out) as folder:
                manifest = _build(folder, spool, settings, tokenizer, segment_tokens)
                DATABASE_FORMAT.write(folder, {**manifest, "inputs": inputs})
        else:
            require(
                DATABASE_FORMAT.read(out).get("inputs") == inputs,
                f"{out} was built from other text or settings; remove it, or choose another --out",
            )
            log.info("%s is up to date", out)
    return Database.open(out)


def _build(
    folder: Path,
    spool: Spool,
    settings: DatabaseConfig,
    tokenizer: Tokenizer | None,
    segment_tokens: int,
) -> dict[str, object]:
    splits = dict(zip(SPLITS, spool.split(settings.validation_fraction), strict=True))
    require(
        splits["validation"] or not settings.validation_fraction,
        "the corpus is too small: it has one distinct document, and both neighbours and validation "
        "need others; split it into several, or use retro prepare --validation-fraction 0 to "
        "search it only",
    )
    log.info("Tokenizing %s documents (%.1f MB)", f"{len(spool):,}", spool.size / 1e6)
    if tokenizer is None:
        sample = splits["train"].sample(_TOKENIZER_SAMPLE_BYTES)
        tokenizer = train_tokenizer(sample, settings.vocab_size)
        if tokenizer.vocab_size < settings.vocab_size:
            log.info("The corpus is small, so its vocabulary has %d ids", tokenizer.vocab_size)
    tokenizer.save(folder)

    stores = {}
    for split, documents in splits.items():
        shown = progress(f"Tokenizing ({split})", documents, unit=" documents")
        segments = write_segments(folder / "segments", shown, tokenizer, segment_tokens)
        stores[split] = TokenStore(segments, settings.chunk_size, tokenizer)
        build_index(stores[split])
    index = LexicalIndex(stores["train"])
    for split, store in stores.items():
        NeighborTable.build(folder / "neighbors" / split, store, index)
    return describe_stores(stores)
