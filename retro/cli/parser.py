"""The command line. Nothing heavy is imported here, so that help and mistakes answer at once."""

import argparse
import dataclasses
from pathlib import Path
from typing import Any, get_args

from retro.cli.arguments import (
    MODEL_HELP,
    Parser,
    add_command,
    add_json,
    add_model,
    add_precision,
    add_speculate,
    flag_of,
)
from retro.config.database import (
    DEFAULT_EMBEDDER,
    DEFAULT_RERANKER,
    DatabaseConfig,
    DataKind,
    NearDuplicates,
    RetrieverName,
)
from retro.config.serving import ServerConfig
from retro.version import VERSION

READING_OPTIONS = ("text_field", "id_field", "encoding", "skip_bad_records")
PREPARE_OPTIONS = (
    *(field.name for field in dataclasses.fields(DatabaseConfig)),
    *("tokenizer", "exclude", "exclude_field", "metadata_fields", *READING_OPTIONS),
)
_CORPUS_HELP = "files, folders or patterns, of text or records; - is standard input"


def make_parser() -> Parser:
    """Build the parser of all the commands."""
    parser = Parser(prog="retro", description="Language models that read a text database.")
    parser.add_argument("--version", action="version", version=VERSION)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    adders = (
        _add_prepare,
        _add_ask,
        _add_quickstart,
        _add_train,
        _add_retrofit,
        _add_plan,
        _add_eval,
        _add_generate,
        _add_serve,
        _add_convert,
        _add_export,
        _add_db,
        _add_doctor,
    )
    for add in adders:
        add(commands)
    return parser


def _add_quickstart(commands: Any) -> None:
    summary = "prepare, train with and without retrieval, and compare"
    parser = add_command(commands, "quickstart", "model:quickstart", summary)
    parser.add_argument(
        "words",
        nargs="*",
        metavar="CORPUS|OVERRIDE",
        help="files or folders (default: Python's standard library), and KEY=VALUE as for train",
    )
    parser.add_argument(
        "--out", type=Path, default="runs/quickstart", metavar="DIR", help="default: %(default)s"
    )
    _add_database_options(parser)
    add_json(parser)


def _add_train(commands: Any) -> None:
    parser = add_command(commands, "train", "train:train", "train a model, or resume its training")
    _add_init(parser)
    _add_training(parser)


def _add_retrofit(commands: Any) -> None:
    summary = "add retrieval to a pretrained model, and train the new weights"
    parser = add_command(commands, "retrofit", "train:retrofit", summary)
    parser.add_argument("init", metavar="BASE", help=MODEL_HELP)
    parser.add_argument(
        "--unfreeze", action="store_true", help="train the model's own weights too, gently"
    )
    _add_training(parser)


def _add_init(parser: Parser) -> None:
    parser.add_argument("--init", metavar="MODEL", help=f"start from {MODEL_HELP}")


def _add_training(parser: Parser) -> None:
    parser.add_argument("--db", help="the database to retrieve from")
    parser.add_argument("--out", metavar="RUN", help="the folder for checkpoints and the model")
    _add_data(parser, "text, questions or pairs, in place of the training split")
    parser.add_argument(
        "--use-current-db",
        action="store_true",
        help="resume on the database as it is now, and not as it was when the run began",
    )
    _add_run_settings(parser).add_argument(
        "--multirun", "-m", action="store_true", help="sweep KEY=A,B into RUN/0, RUN/1, ..."
    )


def _add_plan(commands: Any) -> None:
    summary = "check a run's layout, and calculate its size and memory"
    parser = add_command(commands, "plan", "train:plan", summary)
    parser.add_argument("--db", help="gives model.vocab_size and model.chunk_size")
    parser.add_argument("--out", metavar="RUN", help="check that a run could be kept there")
    _add_data(parser, "chooses the default preset, as it does for retro train")
    parser.add_argument(
        "--gpu-memory",
        type=float,
        metavar="GIB",
        help="suggest layouts for trainer.devices times trainer.num_nodes GPUs of this size",
    )
    add_json(parser)
    _add_init(parser)
    _add_run_settings(parser)
    parser.set_defaults(multirun=False)


def _add_doctor(commands: Any) -> None:
    summary = "Show which kernel each operation uses on this machine, and check it"
    parser = add_command(commands, "doctor", "doctor:run", summary)
    add_precision(parser)
    add_json(parser)


def _add_run_settings(parser: Parser) -> Any:
    """Add the overrides and Hydra's options, and return the group of those."""
    parser.add_argument(
        "words", nargs="*", metavar="OVERRIDE", help="KEY=VALUE, such as model=small; see --cfg job"
    )
    hydra = parser.add_argument_group("Hydra's options")
    hydra.add_argument("--cfg", choices=["job", "hydra", "all"], help="print the configuration")
    hydra.add_argument("--resolve", action="store_true", help="with --cfg, fill in references")
    hydra.add_argument("--config-dir", metavar="DIR", help="a folder of further presets")
    hydra.add_argument("--config-name", metavar="NAME", help="a file there to start from")
    return hydra


def _add_eval(commands: Any) -> None:
    summary = "score answers to questions, or held-out text, with and without retrieval"
    parser = add_command(commands, "eval", "model:evaluate", summary)
    add_model(parser)
    parser.add_argument("--db", type=Path, help="the database to retrieve from")
    _add_data(parser, "text, questions or pairs, in place of the validation split")
    _add_passage_options(parser)
    parser.add_argument(
        "--sequence-length", type=int, metavar="N", help="tokens in a window (default: the model's)"
    )
    parser.add_argument(
        "--stride", type=int, metavar="N", help="how far windows advance (default: half of one)"
    )
    parser.add_argument("--baseline", metavar="MODEL", help="a second model to compare with")
    parser.add_argument(
        "--sweep",
        action=argparse.BooleanOptionalAction,
        help="vary the neighbours and the size of the database (default: with --report)",
    )
    parser.add_argument("--report", type=Path, metavar="FILE.html", help="write a page too")
    parser.add_argument(
        "--devices",
        type=int,
        metavar="N",
        help="how many to use (default: torchrun's, or as many as one model needs)",
    )
    add_json(parser)


def _add_generate(commands: Any) -> None:
    parser = add_command(commands, "generate", "model:generate", "continue a prompt, with sources")
    add_model(parser)
    add_speculate(parser)
    parser.add_argument("--db", type=Path, help="the database; without one, retrieval is off")
    prompt = parser.add_mutually_exclusive_group(required=True)
    prompt.add_argument("--prompt", metavar="TEXT")
    prompt.add_argument("--prompt-file", type=Path, metavar="FILE", help="UTF-8 text")
    parser.add_argument(
        "--align",
        action=argparse.BooleanOptionalAction,
        help="pad the prompt, so that the first new token retrieves (default: a short prompt)",
    )
    parser.add_argument(
        "--context",
        action="append",
        metavar="TEXT",
        help="read this, and search nothing; repeatable",
    )
    _add_document_prefix(parser)
    _add_sampling(parser, max_new_tokens="64", temperature="1; 0 is greedy")


def _add_ask(commands: Any) -> None:
    summary = "answer a question from a database, with citations"
    parser = add_command(commands, "ask", "model:ask", summary)
    add_model(parser)
    add_speculate(parser)
    parser.add_argument("words", nargs="*", metavar="QUESTION")
    parser.add_argument("--db", type=Path, required=True, help="the database to search")
    _add_passage_options(parser)
    _add_document_prefix(parser)
    parser.add_argument(
        "--think",
        action=argparse.BooleanOptionalAction,
        help="let the model think before it answers (default: off, if its template has a switch)",
    )
    limit = "256, and 4096 more if the model thinks"
    _add_sampling(parser, max_new_tokens=limit, temperature="0, which is greedy")


def _add_passage_options(parser: Parser) -> None:
    parser.add_argument(
        "-k", type=int, metavar="N", help="passages for a question (default: by the model's size)"
    )
    _add_reranking(parser)


def _add_reranking(parser: Parser) -> None:
    parser.add_argument(
        "--rerank", action="store_true", help="order the best passages by a cross-encoder"
    )
    parser.add_argument(
        "--reranker", metavar="NAME_OR_PATH", help=f"rerank by this one, not {DEFAULT_RERANKER}"
    )


def _add_sampling(parser: Parser, max_new_tokens: str, temperature: str) -> None:
    parser.add_argument(
        "--max-new-tokens", type=int, metavar="N", help=f"default: {max_new_tokens}"
    )
    parser.add_argument("--temperature", type=float, metavar="T", help=f"default: {temperature}")
    parser.add_argument("--top-k", type=int, metavar="K", help="draw from the K likeliest tokens")
    parser.add_argument(
        "--top-p",
        type=float,
        metavar="P",
        help="draw from the likeliest tokens whose probabilities sum to P",
    )
    parser.add_argument(
        "--repetition-penalty", type=float, metavar="F", help="default: 1, which is no penalty"
    )
    parser.add_argument("--stop", action="append", metavar="TEXT", help="end before it; repeatable")
    parser.add_argument("--seed", type=int, metavar="N", help="makes sampling repeatable")
    add_json(parser)


def _add_data(parser: Parser, meaning: str) -> None:
    parser.add_argument("--data", action="append", metavar="CORPUS", help=f"{meaning}; repeatable")
    parser.add_argument(
        "--data-kind", choices=get_args(DataKind), help="for records that could be of several kinds"
    )
    _add_reading_options(parser)


def _add_prepare(commands: Any) -> None:
    parser = add_command(commands, "prepare", "database:prepare", "build a database from text")
    parser.add_argument("words", nargs="+", metavar="CORPUS", help=_CORPUS_HELP)
    parser.add_argument("--out", type=Path, required=True, metavar="DB", help="a new folder")
    _add_database_options(parser)
    add_json(parser)


def _add_export(commands: Any) -> None:
    summary = "write a model's decoder as a transformers folder, with any LoRA merged"
    parser = add_command(commands, "export", "export:run", summary)
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new folder")
    add_precision(parser, default="32")
    add_json(parser)


def _add_convert(commands: Any) -> None:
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


def _add_db(commands: Any) -> None:
    parser = commands.add_parser("db", help="inspect, search or edit a database")
    subparsers = parser.add_subparsers(required=True, metavar="ACTION")
    actions = {}
    for name, summary in {
        "info": "count what a database holds",
        "list": "print the documents' ids",
        "show": "print a document's text",
        "search": "find the passages that match a text",
        "sync": "add, replace and remove, so that the documents from these paths match them",
        "add": "add documents; a known id replaces its document",
        "remove": "never return these documents again",
        "compact": "erase removed documents from disk, and find all neighbours anew",
        "verify": "check every file against its checksum",
        "upgrade": "give a database of release 0.1.0 its passage index now",
    }.items():
        handler = {"list": "list_ids", "show": "show_text"}.get(name, name)
        actions[name] = action = add_command(subparsers, name, f"database:{handler}", summary)
        action.add_argument("db", type=Path, metavar="DB")
        add_json(action)
    search = actions["search"]
    search.add_argument("text", metavar="TEXT")
    search.add_argument("-k", type=int, default=5, metavar="N", help="passages (default: 5)")
    _add_document_prefix(search)
    _add_reranking(search)
    actions["show"].add_argument("document", metavar="DOCUMENT", help="its id")
    for action in (actions["add"], actions["sync"]):
        action.add_argument("words", nargs="+", metavar="CORPUS", help=_CORPUS_HELP)
        _add_reading_options(action, keeps_fields=True)
        action.add_argument("--id-prefix", metavar="TEXT", help="put this before every id")
        action.add_argument(
            "--replace", action="store_true", help="even what came from another file of its name"
        )
    actions["remove"].add_argument("words", nargs="+", metavar="DOCUMENT", help="their ids")


def _add_database_options(parser: Parser) -> None:
    defaults = DatabaseConfig()
    tokenizer = parser.add_mutually_exclusive_group()
    _add_tokenizer(tokenizer)
    for group, name, metavar, meaning in (
        (tokenizer, "vocab_size", "N", "tokens in the tokenizer that is trained if none is given"),
        (parser, "chunk_size", "M", "tokens between two searches"),
        (parser, "passage_words", "N", "the most words in a passage that a search returns"),
        (parser, "num_neighbors", "N", "neighbours to store for each chunk"),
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
        "--exclude-field",
        metavar="NAME",
        help="those records' field of text (default: as --text-field)",
    )
    parser.add_argument("--retriever", choices=get_args(RetrieverName), help="default: lexical")
    dense = parser.add_argument_group("For dense and hybrid search")
    for name, metavar, meaning in (
        (
            "embedder",
            "NAME_OR_PATH",
            f"a sentence-transformers model (default: {DEFAULT_EMBEDDER})",
        ),
        ("query_prefix", "TEXT", "put before queries (default: the embedder's own)"),
        ("passage_prefix", "TEXT", "put before passages (default: the embedder's own)"),
        ("faiss_index", "FACTORY", "such as Flat, HNSW32 or IVF1024,SQ8 (default: by size)"),
    ):
        dense.add_argument(flag_of(name), metavar=metavar, help=meaning)
    _add_reading_options(parser, keeps_fields=True)


def _add_reading_options(parser: Parser, keeps_fields: bool = False) -> None:
    reading = parser.add_argument_group("Reading files")
    if keeps_fields:
        reading.add_argument(
            "--metadata-field",
            dest="metadata_fields",
            action="append",
            metavar="NAME",
            help="a field to show with a record's passages, beside title and url; repeatable",
        )
    reading.add_argument(
        "--text-field", metavar="NAME", help="the field with a record's text (default: text)"
    )
    reading.add_argument(
        "--id-field",
        metavar="NAME",
        help="the field with a record's id (default: id); '' names records FILE:LINE",
    )
    reading.add_argument("--encoding", metavar="NAME", help="the files' encoding (default: utf-8)")
    reading.add_argument(
        "--skip-bad-records", action="store_true", default=None, help="count them, and go on"
    )


def _add_document_prefix(parser: Parser) -> None:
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


def _add_serve(commands: Any) -> None:
    summary = "answer OpenAI's HTTP API, with sources; set RETRO_API_KEY to require a key"
    parser = add_command(commands, "serve", "model:serve", summary)
    add_model(parser)
    add_speculate(parser)
    parser.add_argument("--db", type=Path, help="the database; without one, retrieval is off")
    defaults = ServerConfig()
    for name, meaning in {
        "host": "the address to listen on; any but loopback needs a key or --public",
        "port": "the port to listen on; 0 takes a free one",
        "max_batch_size": "how many requests run at once (default: 32, or 64 on a GPU)",
        "max_queue": "how many more requests may wait; any further ones get status 429",
        "cache_tokens": "tokens in the shared KV cache (default: 65536, or more on a GPU)",
        "block_size": "tokens in a block of the KV cache",
        "prefill_tokens": "the most prompt tokens to run in one step (default: by the model)",
        "max_body_bytes": "the size limit of a request; a larger one gets status 413",
    }.items():
        default = getattr(defaults, name)
        kind, metavar = (str, "H") if name == "host" else (int, "N")
        text = meaning if default is None else f"{meaning} (default: {default})"
        parser.add_argument(flag_of(name), type=kind, metavar=metavar, help=text)
    parser.add_argument(
        "--public", action="store_true", help="let anyone who reaches the port in, with no key"
    )
