"""Building a database from documents."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from retro.config import DatabaseConfig
from retro.corpus.corpus import Document
from retro.errors import RetroError, require
from retro.retrieval.build.builder import Builder
from retro.retrieval.database import Database
from retro.retrieval.dedup import duplicates, minhash
from retro.retrieval.index.builtin import BUILTIN, stored_name
from retro.retrieval.index.embedder import Embedder
from retro.retrieval.index.retriever import Retriever
from retro.retrieval.index.shard import DENSE
from retro.retrieval.manifest import (
    DATABASE_FORMAT,
    EDITED_FOLDERS,
    EMBEDDER,
    EXCLUDED,
    SPLITS,
    Manifest,
)
from retro.storage import (
    INNER_STAGING,
    Format,
    StrPath,
    delete,
    empty_trash,
    fingerprint,
    is_our_output,
    locked,
    made_folder,
    nearest_folder,
    partial_name,
    sync,
)
from retro.store.arrays import Array, map_array, save_array
from retro.store.build_group import BuildGroup
from retro.store.segments import SEGMENT_BYTES
from retro.store.spool import Spool, spooled
from retro.tokenizer import TOKENIZER_FORMAT, Tokenizer, open_tokenizer, train_tokenizer
from retro.tokenizer.loading import TOKENIZER_FILES
from retro.version import VERSION

log = logging.getLogger(__name__)

BUILD_FORMAT = Format("unfinished database", "build.json", 1, made_by="`retro.prepare`")
_BUILT = (*EDITED_FOLDERS, EMBEDDER, EXCLUDED, TOKENIZER_FORMAT.manifest, *TOKENIZER_FILES)

_TOKENIZER_SAMPLE_BYTES = 1 << 24
# Other settings enter the fingerprint only if they are not at their defaults. So adding a setting
# leaves existing fingerprints as they are.
_FIRST_SETTINGS = ("vocab_size", "chunk_size", "validation_fraction")


class StagingDir:
    """The folder in which a database is built, and from which it is published as `out`.

    If `out` exists, it may be a mount point or in use, so it is filled and not replaced.
    """

    def __init__(self, out: Path) -> None:
        self.out, self._target = out, out.resolve()
        self.folder = self._target if self._target.is_dir() else partial_name(self._target)
        self.scratch = self.folder / INNER_STAGING

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Lock the folder for a build.

        Bad input leaves nothing behind. After other failures, the finished steps stay.
        """
        if not (BUILD_FORMAT.is_in(self.out) and is_our_output(self.out)):
            DATABASE_FORMAT.require_room(self.out)
        with made_folder(self.folder), locked(self.folder, shown_as=self.out):
            require(
                not DATABASE_FORMAT.is_in(self.out),
                f"another process has just written {self.out}; repeat the command",
            )
            earlier = self._inputs()
            self.scratch.mkdir(exist_ok=True)
            try:
                yield
            except BaseException as error:
                if isinstance(error, RetroError) and self._inputs() != earlier:
                    self._clear()
                    delete(self.folder / BUILD_FORMAT.manifest)
                if self._inputs():
                    log.info(
                        "%s keeps the finished steps; repeat the command to go on", self.folder
                    )
                delete(self.scratch)
                raise

    def _inputs(self) -> str | None:
        """Return the fingerprint of the inputs that the steps in the folder were taken for."""
        with suppress(RetroError):
            return BUILD_FORMAT.read(self.folder).get("inputs")
        return None

    def _clear(self) -> None:
        paths = [self.folder / name for name in (DATABASE_FORMAT.manifest, *_BUILT)]
        delete(*paths, *map(partial_name, paths))

    def begin(self, inputs: str) -> None:
        """Start or resume the build for `inputs`, discarding steps that were taken for others."""
        if self._inputs() == inputs:
            log.info("Going on with the build in %s", self.folder)
            return
        for content in (None, inputs):  # so that half-cleared steps match no inputs
            BUILD_FORMAT.write(self.scratch, {"inputs": content})
            (self.scratch / BUILD_FORMAT.manifest).replace(self.folder / BUILD_FORMAT.manifest)
            self._clear()

    def publish(self, manifest: Manifest) -> None:
        """Commit `manifest`, and move the folder to `out`."""
        delete(self.scratch)
        manifest.commit(self.folder)
        empty_trash(self.folder, *self.folder.glob("*/*/"))
        if self.folder != self._target:
            self.folder.rename(self._target)
            sync(self._target.parent)
        self.tidy()

    def tidy(self) -> None:
        """Delete the marker of an unfinished build from a finished one."""
        if BUILD_FORMAT.is_in(self._target):
            delete(self._target / BUILD_FORMAT.manifest)


@dataclass(frozen=True)
class _Recipe:
    """How a corpus is to be made into a database."""

    settings: DatabaseConfig
    tokenizer: Tokenizer | None  # None trains one
    retriever: Retriever
    segment_bytes: int

    def fingerprint(self, spool: Spool, excluded: Array | None, with_details: bool = True) -> str:
        """Return a digest of all the inputs, by which a repeated call is recognised.

        Version 2 of a database has it without the documents' details.
        """
        defaults = DatabaseConfig().to_dict()
        settings = self.settings.to_dict() | {"retriever": stored_name(self.retriever)}
        chosen = {k: v for k, v in settings.items() if k in _FIRST_SETTINGS or v != defaults[k]}
        tokenizer = self.tokenizer.fingerprint if self.tokenizer else None
        further: list[object] = [] if excluded is None else [excluded.tobytes()]
        if with_details and (details := spool.details_fingerprint):
            further.append(details)
        return fingerprint(spool.fingerprint, tokenizer, chosen, *further)


def prepare(
    documents: Iterable[Document],
    out: StrPath,
    settings: DatabaseConfig | None = None,
    tokenizer: Tokenizer | None = None,
    *,
    exclude: Iterable[Document] | None = None,
    group: BuildGroup | None = None,
    segment_bytes: int = SEGMENT_BYTES,
) -> Database:
    """Build a database at `out`, or open the one that the same inputs have already built there."""
    settings, group = settings or DatabaseConfig(), group or BuildGroup()
    build(documents, Path(out), settings, tokenizer, exclude, group, segment_bytes)
    return Database.open(out)


def build(
    documents: Iterable[Document],
    out: Path,
    settings: DatabaseConfig,
    tokenizer: Tokenizer | None,
    exclude: Iterable[Document] | None,
    group: BuildGroup,
    segment_bytes: int = SEGMENT_BYTES,
    retriever: Retriever | None = None,
) -> None:
    """Do this rank's share of `prepare`. Only the first reads `documents` and `exclude`.

    `retriever` takes the place of the one that `settings` name.
    """
    if retriever is None:
        retriever = BUILTIN[settings.retriever]
    recipe = _Recipe(settings, tokenizer, retriever, segment_bytes)
    # Only the first rank looks at the disk, as NFS would give the others stale answers later.
    found = None
    if group.is_leader:
        found = StagingDir(out), DATABASE_FORMAT.is_in(out)
    staging, is_built = group.broadcast(found)
    with ExitStack() as stack:
        inputs = None
        if group.is_leader and not is_built:
            stack.enter_context(staging.claimed())
        if group.is_leader:
            excluded = None if exclude is None else minhash.signatures_of(x for _, x in exclude)
            if is_built:
                spool = stack.enter_context(spooled(documents, nearest_folder(out.parent)))
                _require_same(staging, partial(recipe.fingerprint, spool, excluded))
            else:
                inputs = _begin(staging, documents, recipe, excluded)
        group.barrier()
        if not is_built:
            text = stack.enter_context((staging.scratch / "text").open("rb"))
            spool = Spool(text, map_array(staging.scratch / "entries.npy"))
            manifest = _build(staging, spool, recipe, group, inputs)
            del spool  # with its mapping, so that NFS can delete the scratch folder
            text.close()
            group.barrier()
            if group.is_leader:
                staging.publish(manifest)
    group.barrier()


def _require_same(staging: StagingDir, inputs: Callable[[bool], str]) -> None:
    """Refuse a finished database unless it was built from the `_Recipe.fingerprint` `inputs`."""
    manifest = Manifest.read(staging.out)
    require(
        manifest.inputs == inputs(manifest.passages is not None and not manifest.migrated_from),
        f"{staging.out} was built from other text or settings, `retriever` among them, or edited "
        "since; choose another `out`, or use `Database.sync` or `Database.add`",
    )
    staging.tidy()
    log.info("%s is up to date", staging.out)


def _begin(
    staging: StagingDir,
    documents: Iterable[Document],
    recipe: _Recipe,
    excluded: Array | None,
) -> str:
    """Leave the text where all ranks can read it, and return the fingerprint of the inputs."""
    delete(*staging.scratch.iterdir())
    with (
        (staging.scratch / "text").open("wb") as file,
        (staging.scratch / "text").open("rb") as text,
    ):
        entries = Spool.write(documents, file).entries
        save_array(staging.scratch / "entries.npy", entries)
        inputs = recipe.fingerprint(Spool(text, entries), excluded)
    # Another release may cut the work into other steps.
    staging.begin(fingerprint(inputs, VERSION))
    if excluded is not None:
        BuildGroup().once(staging.folder / EXCLUDED, partial(save_array, array=excluded))
    return inputs


def _build(
    staging: StagingDir, spool: Spool, recipe: _Recipe, group: BuildGroup, inputs: str | None
) -> Manifest:
    """Write all the database's files, and return the manifest that would name them."""
    folder, settings, retriever = staging.folder, recipe.settings, recipe.retriever
    embedder = _embedder(folder, settings, group) if DENSE in retriever.stored_indexes else None
    signatures = None
    if settings.near_duplicates == "apart" or (folder / EXCLUDED).exists():
        signatures = duplicates.write_signatures(spool, staging.scratch / "signatures.npy", group)
    splits = _split(folder, spool, signatures, settings)

    size = sum(int(spool.sizes[documents].sum()) for documents in splits)
    log.info("Tokenizing %s documents (%.1f MB)", f"{sum(map(len, splits)):,}", size / 1e6)
    if group.is_leader and not TOKENIZER_FORMAT.is_in(folder):
        (recipe.tokenizer or _trained(spool[splits[0]], settings.vocab_size)).save(folder)
    group.barrier()

    name = stored_name(retriever)
    manifest = Manifest(
        chunk_size=settings.chunk_size,
        retriever=name,
        custom_indexes=None if name in BUILTIN else sorted(retriever.stored_indexes),
        num_neighbors=settings.num_neighbors,
        passage_words=settings.passage_words,
        faiss_index=settings.faiss_index,
        near_duplicates=settings.near_duplicates,
        inputs=inputs,
    )
    tokenizer = open_tokenizer(folder)
    builder = Builder(folder, manifest, tokenizer, retriever, embedder, group, recipe.segment_bytes)
    kept = signatures if builder.finds_near_duplicates else None
    stores = {
        x: builder.tokenize(spool, rows, kept) for x, rows in zip(SPLITS, splits, strict=True)
    }
    return builder.complete(builder.finish(stores), stores)


def _embedder(folder: Path, settings: DatabaseConfig, group: BuildGroup) -> Embedder:
    """Copy the embedder into `folder`, and open it."""
    from retro.retrieval.index.dense import new_faiss_index

    group.once(folder / EMBEDDER, partial(Embedder.write, settings=settings))
    embedder = Embedder(folder / EMBEDDER)
    if settings.faiss_index:
        new_faiss_index(settings.faiss_index, embedder)  # a misspelt one is refused before the work
    return embedder


def _split(
    folder: Path, spool: Spool, signatures: Array | None, settings: DatabaseConfig
) -> tuple[Array, Array]:
    """Return the numbers of the documents to train on, and of those to hold out."""
    documents = np.arange(len(spool))
    if signatures is not None and (folder / EXCLUDED).exists():
        documents = documents[~duplicates.resemble(signatures, map_array(folder / EXCLUDED))]
        require(len(documents), "`exclude` leaves no document; give it other text than the corpus")
        log.info("Left out %d as near-duplicates of `exclude`", len(spool) - len(documents))
    labels = spool.digests
    if signatures is not None and settings.near_duplicates == "apart":
        labels = minhash.group_labels(signatures)
        documents = duplicates.sort_by_group(labels, documents)
        sizes = np.bincount(labels[documents])
        if (sizes > 1).any():
            groups = sizes[sizes > 1]
            log.info("%d documents are near-duplicates, in %d groups", groups.sum(), len(groups))
    fraction = settings.validation_fraction
    is_held_out = duplicates.hold_out(labels[documents], spool.digests[documents], fraction)
    if fraction and not is_held_out.any():
        log.warning(
            "The corpus has one distinct document, so it can be searched and asked about, but "
            "not trained or scored on; for that, split it into several"
        )
    return documents[~is_held_out], documents[is_held_out]


def _trained(text: Spool, vocab_size: int) -> Tokenizer:
    """Train a tokenizer on a sample of `text`."""
    tokenizer = train_tokenizer(text.sample(_TOKENIZER_SAMPLE_BYTES), vocab_size)
    if tokenizer.vocab_size < vocab_size:
        log.info("The corpus is small, so its vocabulary has %d ids", tokenizer.vocab_size)
    return tokenizer
