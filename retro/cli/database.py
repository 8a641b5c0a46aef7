"""`retro prepare` and `retro db`."""

import dataclasses
import textwrap
from argparse import Namespace
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from retro.cli.arguments import flag_of, given
from retro.cli.output import show
from retro.cli.parser import READING_OPTIONS
from retro.cli.team import launched_team
from retro.config import DatabaseConfig
from retro.corpus.corpus import Corpus, Document
from retro.errors import RetroError, require
from retro.retrieval import verifying
from retro.retrieval.build import prepare as preparation
from retro.retrieval.database import Database
from retro.retrieval.manifest import RETRIEVAL, SPLITS
from retro.store.build_group import BuildGroup
from retro.terminal import escaped_line
from retro.tokenizer import load_tokenizer


def corpus_of(paths: Sequence[str] | None, arguments: Namespace) -> Corpus | None:
    options = given(arguments, *READING_OPTIONS)
    for name in options:
        require(paths, f"{flag_of(name)} is one of the options that describe a corpus; give one")
    return Corpus(tuple(paths), **options) if paths else None


def database_settings(arguments: Namespace) -> DatabaseConfig:
    return DatabaseConfig(**given(arguments, *(x.name for x in dataclasses.fields(DatabaseConfig))))


def build_database(
    documents: Iterable[Document], out: Path, arguments: Namespace, team: BuildGroup
) -> None:
    settings = database_settings(arguments)
    tokenizer = load_tokenizer(arguments.tokenizer) if arguments.tokenizer else None
    require(arguments.exclude or not arguments.exclude_field, "--exclude-field needs --exclude")
    exclude = _excluded(arguments) if arguments.exclude else None
    preparation.build(documents, out, settings, tokenizer, exclude, team)


def _excluded(arguments: Namespace) -> Iterator[Document]:
    """One corpus for each path, as their ids do not matter and may repeat."""
    options: dict[str, Any] = given(arguments, *READING_OPTIONS) | {"id_field": ""}
    options["text_field"] = arguments.exclude_field or arguments.text_field
    try:
        for path in arguments.exclude:
            yield from Corpus((path,), **options, shares_options=True)
    except RetroError as error:
        raise RetroError(str(error).replace("`text_field`", "`exclude_field`")) from error


def prepare(arguments: Namespace) -> None:
    corpus = corpus_of(arguments.words, arguments)
    assert corpus is not None, "the parser requires one"
    with launched_team() as team:
        build_database(corpus, arguments.out, arguments, team)
    if team.leads:
        describe(Database.open(arguments.out), arguments.json)


def info(arguments: Namespace) -> None:
    describe(Database.open(arguments.db), arguments.json)


def search(arguments: Namespace) -> None:
    passages = Database.open(arguments.db).search(
        arguments.text, arguments.k, document_prefixes=arguments.document_prefix
    )
    texts = [
        f"{escaped_line(x.document)} ({x.score:.1f})\n{textwrap.indent(x.text, '    ')}"
        for x in passages
    ]
    value = [dataclasses.asdict(passage) for passage in passages]
    show(arguments.json, value, "\n\n".join(texts) or "No passage is like that text.")


def add(arguments: Namespace) -> None:
    database = Database.open(arguments.db)
    options = given(arguments, *READING_OPTIONS, "id_prefix", "replace")
    counts = database.add(arguments.words, **options)
    describe(database, arguments.json, counts)


def remove(arguments: Namespace) -> None:
    database = Database.open(arguments.db)
    describe(database, arguments.json, database.remove(arguments.words))


def compact(arguments: Namespace) -> None:
    database = Database.open(arguments.db)
    describe(database, arguments.json, database.compact())


def verify(arguments: Namespace) -> None:
    counts = verifying.verify(arguments.db)  # which names the damage that opening would trip over
    show(arguments.json, counts, f"{arguments.db} is sound")


def describe(database: Database, as_json: bool, changes: dict[str, int] | None = None) -> None:
    facts, lines = database.info(), []
    if changes:
        done = ", ".join(f"{count:,} {name}" for name, count in changes.items() if count)
        lines.append(f"Documents: {done}" if done else "There was nothing to do")
    counts = "{documents:,} documents, {tokens:,} tokens, {chunks:,} chunks"
    settings = "{retriever} index, chunks of {chunk_size} tokens, vocabulary of {vocab_size:,}"
    lines.append(f"{database.path}: {settings.format_map(facts)}")
    parts = (part for part in (RETRIEVAL, *SPLITS) if part in facts)
    lines += [f"  {part}: {counts.format_map(facts[part])}" for part in parts]
    if "embedder" in facts:
        lines.append(
            "  {embedder} in {faiss_index}, recall@10 {recall_at_10:.3f}".format_map(facts)
        )
    if count := facts["awaiting_compaction"]:
        lines.append(f"  removed, and on disk until retro db compact: {count:,}")
    show(as_json, facts | (changes or {}), "\n".join(map(escaped_line, lines)))
