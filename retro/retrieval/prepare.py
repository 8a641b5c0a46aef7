"""Building a database from documents."""

import logging
from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np

from retro.config import DatabaseConfig
from retro.data.arrays import Array, map_array, save_array
from retro.data.corpus import Document
from retro.data.segments import SEGMENT_BYTES
from retro.data.spool import Spool, spooled
from retro.data.team import Team
from retro.errors import require
from retro.retrieval import duplicates, minhash
from retro.retrieval.building import Builder
from retro.retrieval.database import Database
from retro.retrieval.embedder import Embedder
from retro.retrieval.manifest import DATABASE_FORMAT, EMBEDDER, EXCLUDED, SPLITS, Manifest
from retro.retrieval.workplace import Workplace
from retro.storage import StrPath, delete, fingerprint, nearest_folder
from retro.tokenizer import TOKENIZER_FORMAT, Tokenizer, open_tokenizer, train_tokenizer
from retro.version import VERSION

log = logging.getLogger(__name__)

_TOKENIZER_SAMPLE_BYTES = 1 << 24
# Other settings count among the inputs only if they are changed, so that more can be added.
_FIRST_SETTINGS = ("vocab_size", "chunk_size", "validation_fraction")


def prepare(
    documents: Iterable[Document],
    out: StrPath,
    settings: DatabaseConfig | None = None,
    tokenizer: Tokenizer | None = None,
    *,
    exclude: Iterable[Document] | None = None,
    team: Team | None = None,
    segment_bytes: int = SEGMENT_BYTES,
) -> Database:
    """Build a database at `out`, or open the one that the same inputs have already built there."""
    settings, team = settings or DatabaseConfig(), team or Team()
    build(documents, Path(out), settings, tokenizer, exclude, team, segment_bytes)
    return Database.open(out)


def build(
    documents: Iterable[Document],
    out: Path,
    settings: DatabaseConfig,
    tokenizer: Tokenizer | None,
    exclude: Iterable[Document] | None,
    team: Team,
    segment_bytes: int = SEGMENT_BYTES,
) -> None:
    """Do this rank's share of `prepare`. Only the first reads `documents` and `exclude`."""
    # The others do not look, as what their hosts saw now would be stale later.
    place, is_built = team.from_leader(
        (Workplace(out), DATABASE_FORMAT.is_in(out)) if team.leads else None
    )
    with ExitStack() as stack:
        inputs = None
        if team.leads and not is_built:
            stack.enter_context(place.claimed())
        if team.leads:
            excluded = None if exclude is None else minhash.signatures_of(x for _, x in exclude)
            if is_built:
                spool = stack.enter_context(spooled(documents, nearest_folder(out.parent)))
                _require_same(place, _inputs(spool, settings, tokenizer, excluded))
            else:
                inputs = _begin(place, documents, settings, tokenizer, excluded)
        team.wait()
        if not is_built:
            text = stack.enter_context((place.scratch / "text").open("rb"))
            spool = Spool(text, map_array(place.scratch / "entries.npy"))
            manifest = _build(place, spool, settings, tokenizer, team, segment_bytes, inputs)
            del spool  # with its mapping, so that NFS can delete the scratch folder
            text.close()
            team.wait()
            if team.leads:
                place.publish(manifest)
    team.wait()


def _inputs(
    spool: Spool, settings: DatabaseConfig, tokenizer: Tokenizer | None, excluded: Array | None
) -> str:
    defaults = DatabaseConfig().to_dict()
    chosen = {
        k: v for k, v in settings.to_dict().items() if k in _FIRST_SETTINGS or v != defaults[k]
    }
    further = [] if excluded is None else [excluded.tobytes()]
    return fingerprint(spool.fingerprint, tokenizer and tokenizer.fingerprint, chosen, *further)


def _require_same(place: Workplace, inputs: str) -> None:
    require(
        Manifest.read(place.out).inputs == inputs,
        f"{place.out} was built from other text or settings, or edited since; choose another "
        "--out, or use retro db add",
    )
    place.tidy()
    log.info("%s is up to date", place.out)


def _begin(
    place: Workplace,
    documents: Iterable[Document],
    settings: DatabaseConfig,
    tokenizer: Tokenizer | None,
    excluded: Array | None,
) -> str:
    """Leave the text where all ranks can read it, and return the fingerprint of the inputs."""
    delete(*place.scratch.iterdir())
    with (place.scratch / "text").open("wb") as file, (place.scratch / "text").open("rb") as text:
        entries = Spool.write(documents, file).entries
        save_array(place.scratch / "entries.npy", entries)
        inputs = _inputs(Spool(text, entries), settings, tokenizer, excluded)
    # Another release may cut the work into other steps.
    place.begin(fingerprint(inputs, VERSION))
    if excluded is not None:
        Team().once(place.folder / EXCLUDED, partial(save_array, array=excluded))
    return inputs


def _build(
    place: Workplace,
    spool: Spool,
    settings: DatabaseConfig,
    tokenizer: Tokenizer | None,
    team: Team,
    segment_bytes: int,
    inputs: str | None,
) -> Manifest:
    folder = place.folder
    embedder = None if settings.retriever == "lexical" else _embedder(folder, settings, team)
    signatures = None
    if settings.near_duplicates == "apart" or (folder / EXCLUDED).exists():
        signatures = duplicates.sign(spool, place.scratch / "signatures.npy", team)
    splits = _split(folder, spool, signatures, settings)

    size = sum(int(spool.sizes[documents].sum()) for documents in splits)
    log.info("Tokenizing %s documents (%.1f MB)", f"{sum(map(len, splits)):,}", size / 1e6)
    if team.leads and not TOKENIZER_FORMAT.is_in(folder):
        (tokenizer or _trained(spool[splits[0]], settings.vocab_size)).save(folder)
    team.wait()

    manifest = Manifest(
        chunk_size=settings.chunk_size,
        retriever=settings.retriever,
        faiss_index=settings.faiss_index,
        near_duplicates=settings.near_duplicates,
        inputs=inputs,
    )
    builder = Builder(folder, manifest, open_tokenizer(folder), embedder, team, segment_bytes)
    kept = signatures if builder.finds_near_duplicates else None
    stores = [builder.tokenize(spool, documents, kept) for documents in splits]
    return builder.finish(dict(zip(SPLITS, stores, strict=True)))


def _embedder(folder: Path, settings: DatabaseConfig, team: Team) -> Embedder:
    from retro.retrieval.dense_building import new_proposer

    team.once(folder / EMBEDDER, partial(Embedder.write, settings=settings))
    embedder = Embedder(folder / EMBEDDER)
    if settings.faiss_index:
        new_proposer(settings.faiss_index, embedder)  # a misspelt one is refused before the work
    return embedder


def _split(
    folder: Path, spool: Spool, signatures: Array | None, settings: DatabaseConfig
) -> tuple[Array, Array]:
    """The numbers of the documents to train on, and of those to hold out."""
    documents = np.arange(len(spool))
    if signatures is not None and (folder / EXCLUDED).exists():
        documents = documents[~duplicates.resemble(signatures, map_array(folder / EXCLUDED))]
        require(len(documents), "--exclude leaves no document; give it other text than the corpus")
        log.info("Left out %d as near-duplicates of --exclude", len(spool) - len(documents))
    labels = spool.digests
    if signatures is not None and settings.near_duplicates == "apart":
        labels = minhash.group(signatures)
        documents = duplicates.side_by_side(labels, documents)
        sizes = np.bincount(labels[documents])
        if (sizes > 1).any():
            groups = sizes[sizes > 1]
            log.info("%d documents are near-duplicates, in %d groups", groups.sum(), len(groups))
    fraction = settings.validation_fraction
    is_held_out = duplicates.hold_out(labels[documents], spool.digests[documents], fraction)
    require(
        is_held_out.any() or not fraction,
        "the corpus is too small: it has one distinct document, near-duplicates aside, and both "
        "neighbours and validation need others; split it into several, or use retro prepare "
        "--validation-fraction 0 to search it only",
    )
    return documents[~is_held_out], documents[is_held_out]


def _trained(text: Spool, vocab_size: int) -> Tokenizer:
    tokenizer = train_tokenizer(text.sample(_TOKENIZER_SAMPLE_BYTES), vocab_size)
    if tokenizer.vocab_size < vocab_size:
        log.info("The corpus is small, so its vocabulary has %d ids", tokenizer.vocab_size)
    return tokenizer
