"""The command lines that make, inspect and edit databases."""

from pathlib import Path
from typing import Any, get_args

from retro.cli.arguments import Parser, add_command, add_json, flag_of
from retro.config.database import DEFAULT_EMBEDDER, DatabaseConfig, NearDuplicates, Retriever

READING_OPTIONS = ("text_field", "id_field", "encoding", "skip_bad_records")
_CORPUS_HELP = "files, folders or patterns, of text or records; - is standard input"


def add_prepare(commands: Any) -> None:
    parser = add_command(commands, "prepare", "database:prepare", "build a database from text")
    parser.add_argument("words", nargs="+", metavar="CORPUS", help=_CORPUS_HELP)
    parser.add_argument("--out", type=Path, required=True, metavar="DB", help="a new folder")
    add_database_options(parser)
    add_json(parser)


def add_convert(commands: Any) -> None:
    summary = "make a model of a checkpoint, Hugging Face's or NeMo's, or a database of token files"
    parser = add_command(commands, "convert", "convert:run", summary)
    parser.add_argument(
        "source",
        metavar="SOURCE",
        help="a run or checkpoint, a Hugging Face name or folder, a .nemo archive, or a .bin and "
        ".idx's prefix",
    )
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new folder")
    add_json(parser)
    tokens = parser.add_argument_group("What the files do not say")
    _add_tokenizer(tokens)
    tokens.add_argument(
        "--pad-id", type=int, metavar="N", help="default: the data's or tokenizer's"
    )
    tokens.add_argument("--eos-id", type=int, metavar="N", help="default: the tokenizer's")
    tokens.add_argument(
        "--vocab-size", type=int, metavar="N", help="without a tokenizer (default: the ids in use)"
    )
    data = parser.add_argument_group("For data sets")
    data.add_argument(
        "--train-data", type=Path, metavar="PREFIX", help="train on this, and retrieve from SOURCE"
    )
    data.add_argument(
        "--neighbors",
        type=Path,
        nargs="+",
        action="extend",
        metavar="MAP",
        help="NeMo's map between the two, or its shards (default: search anew)",
    )
    data.add_argument(
        "--chunk-size",
        type=int,
        metavar="M",
        help=f"for Megatron's files, which have none (default: {DatabaseConfig.chunk_size})",
    )
    data.add_argument(
        "--validation-fraction",
        type=float,
        metavar="F",
        help=f"the last documents, to hold out (default: {DatabaseConfig.validation_fraction})",
    )


def add_db(commands: Any) -> None:
    parser = commands.add_parser("db", help="inspect, search or edit a database")
    subparsers = parser.add_subparsers(required=True, metavar="ACTION")
    actions = {}
    for name, summary in {
        "info": "count what a database holds",
        "search": "find passages like a text",
        "add": "add documents; a known id replaces its document",
        "remove": "never return these documents again",
        "compact": "erase removed documents from disk, and find all neighbours anew",
        "verify": "check every file against its checksum",
    }.items():
        actions[name] = action = add_command(subparsers, name, f"database:{name}", summary)
        action.add_argument("db", type=Path, metavar="DB")
        add_json(action)
    search = actions["search"]
    search.add_argument("text", metavar="TEXT")
    search.add_argument("-k", type=int, default=5, metavar="N", help="passages (default: 5)")
    add_document_prefix(search)
    actions["add"].add_argument("words", nargs="+", metavar="CORPUS", help=_CORPUS_HELP)
    add_reading_options(actions["add"])
    actions["add"].add_argument("--id-prefix", metavar="TEXT", help="put this before every id")
    actions["add"].add_argument(
        "--replace", action="store_true", help="even what came from another file of the same name"
    )
    actions["remove"].add_argument("words", nargs="+", metavar="DOCUMENT", help="their ids")


def add_database_options(parser: Parser) -> None:
    defaults = DatabaseConfig()
    tokenizer = parser.add_mutually_exclusive_group()
    _add_tokenizer(tokenizer)
    for group, name, metavar, meaning in (
        (tokenizer, "vocab_size", "N", "of the tokenizer trained otherwise"),
        (parser, "chunk_size", "M", "tokens between two searches"),
        (parser, "validation_fraction", "F", "share of the documents to hold out"),
    ):
        default = getattr(defaults, name)
        text = f"{meaning} (default: {default})"
        group.add_argument(flag_of(name), type=type(default), metavar=metavar, help=text)
    parser.add_argument(
        "--near-duplicates",
        choices=get_args(NearDuplicates),
        help="apart (default) keeps them on one side of the split, and from each other",
    )
    parser.add_argument(
        "--exclude",
        action="append",
        metavar="CORPUS",
        help="leave out the near-duplicates of these documents; repeatable",
    )
    parser.add_argument(
        "--exclude-field", metavar="NAME", help="of those records (default: as --text-field)"
    )
    parser.add_argument("--retriever", choices=get_args(Retriever), help="default: lexical")
    dense = parser.add_argument_group("For dense and hybrid search")
    for name, metavar, meaning in (
        ("embedder", "NAME_OR_PATH", f"of sentence-transformers (default: {DEFAULT_EMBEDDER})"),
        ("query_prefix", "TEXT", "put before queries (default: the embedder's own)"),
        ("passage_prefix", "TEXT", "put before passages (default: the embedder's own)"),
        ("faiss_index", "FACTORY", "such as Flat, HNSW32 or IVF1024,SQ8 (default: by size)"),
    ):
        dense.add_argument(flag_of(name), metavar=metavar, help=meaning)
    add_reading_options(parser)


def add_reading_options(parser: Parser) -> None:
    reading = parser.add_argument_group("Reading files")
    reading.add_argument("--text-field", metavar="NAME", help="of records (default: text)")
    reading.add_argument(
        "--id-field", metavar="NAME", help="of records (default: id); '' names them FILE:LINE"
    )
    reading.add_argument("--encoding", metavar="NAME", help="of the files (default: utf-8)")
    reading.add_argument(
        "--skip-bad-records", action="store_true", default=None, help="count them, and go on"
    )


def add_document_prefix(parser: Parser) -> None:
    parser.add_argument(
        "--document-prefix",
        action="append",
        metavar="TEXT",
        help="search only documents whose ids start so; repeatable",
    )


def _add_tokenizer(group: Any) -> None:
    group.add_argument(
        "--tokenizer",
        metavar="NAME_OR_PATH",
        help="a model or database folder, a SentencePiece file, or a Hugging Face name",
    )
