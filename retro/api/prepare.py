"""`retro.prepare`."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any, Unpack

from retro.api.arguments import check_keywords
from retro.config import DatabaseConfig
from retro.config.database import NearDuplicates, RetrieverName
from retro.corpus.corpus import Corpus, Document
from retro.corpus.inputs import Documents, ReadingOptions, open_corpus, paths_in
from retro.errors import RetroError, require
from retro.parallel import launch
from retro.process import logging_from
from retro.retrieval.build.prepare import build
from retro.retrieval.database import Database
from retro.retrieval.index.builtin import as_retriever
from retro.retrieval.index.retriever import Retriever
from retro.retrieval.index.shard import DENSE
from retro.storage import StrPath, require_path
from retro.store.build_group import BuildGroup, count_cores
from retro.tokenizer import Tokenizer, load_tokenizer

_PATIENCE = timedelta(days=30)  # one rank reads and merges alone, and a dead one is seen at once


def prepare(
    corpus: Documents,
    out: StrPath,
    tokenizer: StrPath | Tokenizer | None = None,
    chunk_size: int = DatabaseConfig.chunk_size,
    *,
    vocab_size: int | None = None,
    passage_words: int = DatabaseConfig.passage_words,
    metadata_fields: str | Sequence[str] | None = None,
    validation_fraction: float = DatabaseConfig.validation_fraction,
    num_neighbors: int = DatabaseConfig.num_neighbors,
    near_duplicates: NearDuplicates = DatabaseConfig.near_duplicates,
    exclude: Documents | None = None,
    exclude_field: str | None = None,
    retriever: RetrieverName | Retriever = DatabaseConfig.retriever,
    embedder: str | None = None,
    query_prefix: str | None = None,
    passage_prefix: str | None = None,
    faiss_index: str | None = None,
    **reading: Unpack[ReadingOptions],
) -> Database:
    """Build a database of `corpus` in the folder `out`, and return it.

    `corpus` is a path or a list of them, a dictionary from ids to texts, records, or a `datasets`
    object. Without a `tokenizer`, one of `vocab_size` ids is trained on it. Near-duplicates of the
    documents in `exclude` are left out. `retriever`, a built-in one's name or a `Retriever`, finds
    `num_neighbors` for each chunk, which are stored. `Database.search` returns passages of at
    most `passage_words`, with their records' title, URL and `metadata_fields`.

    The same call resumes a build that was interrupted, or opens the one that is finished. Under
    torchrun, the ranks share the work.
    """
    check_keywords(prepare, reading)
    require_path(out, "out")
    require(
        tokenizer is None or vocab_size is None,
        "`vocab_size` is for a tokenizer that is trained here; leave it or `tokenizer` out",
    )
    require(exclude is not None or not exclude_field, "`exclude_field` needs `exclude`")
    is_object, retriever = isinstance(retriever, Retriever), as_retriever(retriever)
    settings = DatabaseConfig(
        vocab_size=DatabaseConfig.vocab_size if vocab_size is None else vocab_size,
        chunk_size=chunk_size,
        passage_words=passage_words,
        validation_fraction=validation_fraction,
        near_duplicates=near_duplicates,
        num_neighbors=num_neighbors,
        retriever="dense" if DENSE in retriever.stored_indexes else "lexical",  # for the checks
        embedder=embedder,
        query_prefix=query_prefix,
        passage_prefix=passage_prefix,
        faiss_index=faiss_index,
    )
    documents = open_corpus(corpus, metadata_fields=metadata_fields, **reading)
    excluded = None if exclude is None else _excluded(exclude, exclude_field, reading)
    if tokenizer is not None and not isinstance(tokenizer, Tokenizer):
        require_path(tokenizer, "tokenizer", "give its name or its folder")
        tokenizer = load_tokenizer(os.fspath(tokenizer))
    with _build_group() as group:
        build(documents, Path(out), settings, tokenizer, excluded, group, retriever=retriever)
    return Database.open(out, retriever if is_object else None)


def _excluded(exclude: Documents, field: str | None, reading: ReadingOptions) -> Iterator[Document]:
    """Yield the documents to keep out. Each path is read by itself, as their ids may repeat."""
    options: dict[str, Any] = {**reading, "id_field": ""}
    options["text_field"] = field or reading.get("text_field")
    try:
        if paths := paths_in(exclude):
            for path in paths:
                yield from Corpus((path,), **options, shares_options=True)
        else:
            if field and isinstance(exclude, Mapping):
                has_texts = any(isinstance(value, str) for value in exclude.values())
                require(not has_texts, "`exclude_field` is for files and records; leave it out")
            yield from open_corpus(exclude, may_be_empty=True, shares_options=True, **options)
    except RetroError as error:
        raise RetroError(str(error).replace("`text_field`", "`exclude_field`")) from error


@contextmanager
def _build_group() -> Iterator[BuildGroup]:
    """Yield the ranks that share the build: torchrun's, or else this process alone."""
    if launch.world_size() == 1:
        yield BuildGroup()
        return
    import torch
    import torch.distributed as dist

    from retro.ops.hardware import best_device

    launch.join_ranks(best_device())  # which also gives the embedder this rank's own GPU
    hosts = dist.new_group(backend="gloo", timeout=_PATIENCE)

    def broadcast(value: Any) -> Any:
        values = [value]
        dist.broadcast_object_list(values, 0, hosts)
        return values[0]

    threads = max(1, count_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(threads)
        if not launch.is_first_rank():
            stack.enter_context(logging_from(logging.ERROR, "retro"))
        rank, size = dist.get_rank(), dist.get_world_size()
        yield BuildGroup(rank, size, threads, lambda: dist.barrier(hosts), broadcast)
