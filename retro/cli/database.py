"""`retro prepare` and `retro db`."""

import dataclasses
import textwrap
from argparse import Namespace
from collections.abc import Iterable, Sequence
from pathlib import Path

from retro.cli.output import show
from retro.cli.parser import given
from retro.config import DatabaseConfig
from retro.data.corpus import Corpus, Document
from retro.errors import require
from retro.retrieval import prepare as preparation
from retro.retrieval.database import RETRIEVAL, SPLITS, Database
from retro.tokenizer import load_tokenizer


def corpus_of(paths: Sequence[str] | None, arguments: Namespace) -> Corpus | None:
    options = given(arguments, "text_field", "encoding")
    require(paths or not options, "--text-field and --encoding describe a corpus; give one")
    return Corpus(tuple(paths), **options) if paths else None


def database_settings(arguments: Namespace) -> DatabaseConfig:
    return DatabaseConfig(**given(arguments, "vocab_size", "chunk_size", "validation_fraction"))


def build_database(documents: Iterable[Document], out: Path, arguments: Namespace) -> Database:
    settings = database_settings(arguments)
    tokenizer = load_tokenizer(arguments.tokenizer) if arguments.tokenizer else None
    return preparation.prepare(documents, out, settings, tokenizer)


def prepare(arguments: Namespace) -> None:
    corpus = corpus_of(arguments.words, arguments)
    assert corpus is not None, "the parser requires one"
    describe(build_database(corpus, arguments.out, arguments), arguments.json)


def info(arguments: Namespace) -> None:
    describe(Database.open(arguments.db), arguments.json)


def search(arguments: Namespace) -> None:
    passages = Database.open(arguments.db).search(
        arguments.text, arguments.k, document_prefixes=arguments.document_prefix
    )
    texts = [f"{p.document} ({p.score:.1f})\n{textwrap.indent(p.text, '    ')}" for p in passages]
    value = [dataclasses.asdict(passage) for passage in passages]
    show(arguments.json, value, "\n\n".join(texts) or "No passage shares a token with that text.")


def describe(database: Database, as_json: bool) -> None:
    facts = database.info()
    counts = "{documents:,} documents, {tokens:,} tokens, {chunks:,} chunks"
    settings = "{retriever} index, chunks of {chunk_size} tokens, vocabulary of {vocab_size:,}"
    lines = [f"{database.path}: {settings.format_map(facts)}"]
    parts = (part for part in (RETRIEVAL, *SPLITS) if part in facts)
    lines += [f"  {part}: {counts.format_map(facts[part])}" for part in parts]
    show(as_json, facts, "\n".join(lines))
