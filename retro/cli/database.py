"""`retro prepare` and `retro db`."""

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

_ADDING_OPTIONS = (*READING_OPTIONS, "metadata_fields", "id_prefix", "replace")


def prepare(arguments: Namespace) -> None:
    database = retro.prepare(arguments.words, arguments.out, **given(arguments, *PREPARE_OPTIONS))
    if is_first_rank():
        describe(database, arguments.json)


def info(arguments: Namespace) -> None:
    describe(Database.open(arguments.db), arguments.json)


def list_ids(arguments: Namespace) -> None:
    ids = Database.open(arguments.db).ids()
    show(arguments.json, ids, "\n".join(map(escaped_line, ids)))


def show_text(arguments: Namespace) -> None:
    text = Database.open(arguments.db).text(arguments.document)
    show(arguments.json, {"document": arguments.document, "text": text}, text.removesuffix("\n"))


def search(arguments: Namespace) -> None:
    passages = Database.open(arguments.db).search(
        arguments.text,
        arguments.k,
        rerank=arguments.reranker or arguments.rerank,
        document_prefixes=arguments.document_prefix,
    )
    texts = [
        f"{escaped_line(x.place)} ({x.score:.1f})\n{textwrap.indent(x.text, '    ')}"
        for x in passages
    ]
    value = [passage.to_dict() for passage in passages]
    show(arguments.json, value, "\n\n".join(texts) or "No passage is like that text.")


def add(arguments: Namespace) -> None:
    database = Database.open(arguments.db)
    counts = database.add(arguments.words, **given(arguments, *_ADDING_OPTIONS))
    describe(database, arguments.json, counts)


def sync(arguments: Namespace) -> None:
    database = Database.open(arguments.db)
    counts = database.sync(arguments.words, **given(arguments, *_ADDING_OPTIONS))
    describe(database, arguments.json, counts)


def upgrade(arguments: Namespace) -> None:
    database = Database.open(arguments.db)
    database.upgrade()
    describe(database, arguments.json)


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
