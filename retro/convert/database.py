"""Building a database from token files, and the neighbour maps between them."""

import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from retro.config import DatabaseConfig
from retro.config.database import MAX_VOCAB_SIZE
from retro.convert.neighbor_maps import NeighborMaps
from retro.convert.token_files import FileDocuments, TokenFile, padding_of
from retro.convert.vocabulary import Vocabulary
from retro.errors import require
from retro.retrieval.build.builder import Builder
from retro.retrieval.database import Database
from retro.retrieval.index.builtin import LexicalRetriever
from retro.retrieval.manifest import RETRIEVAL, SPLITS, Manifest
from retro.storage import require_vacant, staged_folder
from retro.store.arrays import ABSENT, Array, numbers_in
from retro.store.token_store import TokenStore
from retro.tokenizer import Tokenizer
from retro.tokenizer.base import NO_PAD_ID, IdTokenizer

log = logging.getLogger(__name__)


def convert_data(
    source: Path,
    out: Path,
    vocabulary: Vocabulary,
    train_data: Path | None = None,
    neighbors: Sequence[Path] = (),
    chunk_size: int | None = None,
    validation_fraction: float = DatabaseConfig.validation_fraction,
) -> Database:
    """Make a database that retrieves from `source`, and trains on `train_data` or else on that."""
    require_vacant(out)
    files = [TokenFile.open(path) for path in (source, train_data) if path]
    maps = _open_maps(neighbors, files) if neighbors else None
    settings = DatabaseConfig(
        chunk_size=_chunk_size(files, chunk_size), validation_fraction=validation_fraction
    )
    pad_id = vocabulary.pad_id
    for file in files:
        if file.chunk_size:  # Megatron's files are not padded
            pad_id = padding_of(file, pad_id)
    tokenizer = _tokenizer(vocabulary, files, pad_id)
    documents = [FileDocuments.of(file, pad_id, tokenizer.eos_id) for file in files]
    sets = dict(zip(SPLITS, documents[-1].split(settings.validation_fraction), strict=True))
    if train_data:
        sets[RETRIEVAL] = documents[0]

    with staged_folder(out) as folder:
        tokenizer.save(folder)
        imported = [shard.fingerprint for shard in maps.shards] if maps else []
        manifest = Manifest(chunk_size=settings.chunk_size, neighbor_maps=imported)
        builder, stores, given = Builder(folder, manifest, tokenizer, LexicalRetriever()), {}, {}
        for name, members in sets.items():
            # The two files may have one name, and a document is not given others of its own id.
            prefix = "train/" if train_data and name in SPLITS else ""
            encoded = partial(members.encoded, tokenizer, prefix)
            stores[name] = text = builder.write_store("Copying", 2 * members.lengths, encoded)
            if maps and name in SPLITS:
                width = max(maps.width, manifest.num_neighbors)
                find = partial(_mapped_places, maps, width, text, members, sets[RETRIEVAL])
                given[name] = width, find
        builder.complete(builder.finish(stores, given=given), stores).commit(folder)
    if maps:
        log.info(
            "Kept the map's %d neighbours for each chunk; any further ones are empty", maps.width
        )
        if maps.unmapped:
            log.warning(
                "%d chunks are in no map and have no neighbours; is a shard missing?", maps.unmapped
            )
    return Database.open(out)


def _open_maps(paths: Sequence[Path], files: list[TokenFile]) -> NeighborMaps:
    require(len(files) == 2, "`neighbors` maps the chunks of a training set; give `train_data` too")
    source, text = files
    require(
        source.has_continuations and text.chunk_size,
        f"`neighbors` joins a NeMo training set to a retrieval database, and "
        f"{text.prefix if source.has_continuations else source.prefix} is not the one expected; "
        "give the database as SOURCE and the other as `train_data`",
    )
    return NeighborMaps(paths, text, source)


def _chunk_size(files: list[TokenFile], given: int | None) -> int:
    """Return the chunk size that the files and the caller agree on."""
    sizes = {str(file.prefix): file.chunk_size for file in files} | {"`chunk_size`": given}
    known = {name: size for name, size in sizes.items() if size is not None}
    require(
        len(set(known.values())) <= 1,
        f"the chunk sizes differ ({', '.join(f'{n}: {size}' for n, size in known.items())}); give "
        "data sets of one size, and no `chunk_size`",
    )
    return next(iter(known.values()), DatabaseConfig.chunk_size)


def _tokenizer(vocabulary: Vocabulary, files: list[TokenFile], pad_id: int | None) -> Tokenizer:
    """Return the database's tokenizer. `pad_id` is the one given, or else the files' own."""
    if tokenizer := vocabulary.tokenizer:
        require(
            vocabulary.size in (None, tokenizer.vocab_size),
            f"`vocab_size` is {vocabulary.size}, and the tokenizer has {tokenizer.vocab_size} ids; "
            "give only the tokenizer",
        )
        require(
            vocabulary.pad_id is not None
            or pad_id is None
            or tokenizer.pad_id in (pad_id, NO_PAD_ID),
            f"{files[0].prefix} is padded with {pad_id}, and the tokenizer pads with "
            f"{tokenizer.pad_id}; give the tokenizer that it was made with, or `pad_id={pad_id}`",
        )
        return tokenizer.with_ids(vocabulary.eos_id, vocabulary.pad_id)
    size = vocabulary.size
    if size is None:
        highest = max(np.nan_to_num(file.tokens.max(initial=0)) for file in files)
        size = max(int(highest), vocabulary.eos_id or 0, pad_id or 0) + 1
        require(
            size <= MAX_VOCAB_SIZE,
            f"{files[0].prefix} has ids up to {size - 1}, over the limit of {MAX_VOCAB_SIZE - 1}; "
            "check that its .bin and .idx belong together",
        )
    return IdTokenizer.of_size(size).with_ids(vocabulary.eos_id, pad_id)


def _mapped_places(
    maps: NeighborMaps,
    width: int,
    text: TokenStore,
    members: FileDocuments,
    source: FileDocuments,
    chunks: slice,
) -> Array:
    """Return the places [c, width, 2] in `source` that `maps` give for `chunks` of `text`."""
    places = source.places(maps.neighbors(members.chunks_at(text.places(numbers_in(chunks)))))
    return np.pad(places, [(0, 0), (0, width - maps.width), (0, 0)], constant_values=ABSENT)
