"""`retro prepare` and `retro db`."""

import dataclasses
import textwrap
from argparse import Namespace

import retro
from retro.cli.arguments import given
from retro.cli.output import show
from retro.cli.parser import PREPARE_OPTIONS, READING_OPTIONS
from retro.parallel.launch import is_first_rank
from retro.retrieval import snapshot
from retro.retrieval.database import Database
from retro.retrieval.manifest import RETRIEVAL, SPLITS
from retro.terminal import escaped_line


def prepare(arguments: Namespace) -> None:
    database = retro.prepare(arguments.words, arguments.out, **given(arguments, *PREPARE_OPTIONS))
    if is_first_rank():
        describe(database, arguments.json)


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
    counts = snapshot.verify(arguments.db)  # which names the damage that opening would trip over
    show(arguments.json, counts, f"{arguments.db} is sound")


def describe(database: Database, as_json: bool, changes: dict[str, int] | None = None) -> None:
    """Print what `database` holds, after the counts of an edit's `changes`."""
    facts, lines = database.info(), []
    if changes:
        done = ", ".join(f"{count:,} {name}" for name, count in changes.items() if count)
        lines.append(f"Documents: {done}" if done else "There was nothing to do")
    counts = "{documents:,} documents, {tokens:,} tokens, {chunks:,} chunks"
    settings = "{retriever} index, chunks of {chunk_size} tokens, vocabulary of {vocab_size:,}"
    lines.append(f"{database.path}: {settings.format_map(facts)}")
    names = (name for name in (RETRIEVAL, *SPLITS) if name in facts)
    lines += [f"  {name}: {counts.format_map(facts[name])}" for name in names]
    if "embedder" in facts:
        lines.append(
            "  {embedder} in {faiss_index}, recall@10 {recall_at_10:.3f}".format_map(facts)
        )
    if count := facts["awaiting_compaction"]:
        lines.append(f"  removed, and on disk until retro db compact: {count:,}")
    show(as_json, facts | (changes or {}), "\n".join(map(escaped_line, lines)))
