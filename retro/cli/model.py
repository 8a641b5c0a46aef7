"""The commands that use a model: `quickstart`, `eval`, `ask`, `generate` and `serve`."""

import dataclasses
import logging
import os
import sys
from argparse import Namespace
from collections.abc import Iterable
from contextlib import redirect_stdout
from pathlib import Path

import retro
from retro.answering.form import THINKING_TOKENS
from retro.api.evaluate import ReportError
from retro.cli.arguments import given
from retro.cli.output import show, write
from retro.cli.parser import PREPARE_OPTIONS, READING_OPTIONS
from retro.config.serving import ServerConfig
from retro.errors import RetroError, require
from retro.inference.answers import GREEDY, Answer
from retro.inference.engine import Engine
from retro.inference.request import format_with_sources
from retro.inference.sampler import SamplingParams
from retro.model.opening import open_model
from retro.parallel.groups import Group
from retro.process import importing
from retro.retrieval.database import Database
from retro.tokenizer.thinking import knows_thinking

log = logging.getLogger(__name__)

_MAX_PROMPT_CHARACTERS = 1 << 22
_MAX_CACHE_TOKENS = 1 << 16
_MAX_ASKING_TOKENS, _ROOM_FOR_A_PASSAGE = 1 << 13, 256
_EVALUATION_OPTIONS = (
    *("data", "data_kind", "k", "baseline", "report", "sequence_length", "stride", "sweep"),
    *("precision", "devices", "tensor_parallel"),
)
_SAMPLING_OPTIONS = (
    "max_new_tokens",
    "temperature",
    "top_k",
    "top_p",
    "repetition_penalty",
    "stop",
    "seed",
)


def quickstart(arguments: Namespace) -> None:
    """Run `retro quickstart`, whose positional arguments mix corpus paths with overrides."""
    with importing():  # Hydra and Lightning, which the other commands here do without
        from retro.api.configuration import is_override
        from retro.api.quickstart import quickstart as compare

    overrides = [x for x in arguments.words if is_override(x) and not os.path.exists(x)]
    corpus = [word for word in arguments.words if word not in overrides]
    result = compare(corpus or None, arguments.out, overrides, **given(arguments, *PREPARE_OPTIONS))
    text = f"\n{result}\n\nThe report is {arguments.out / 'report.html'}"
    show(arguments.json, result.to_dict(), text)


def evaluate(arguments: Namespace) -> None:
    """Run `retro eval`. The scores are printed even if the report cannot be written."""
    options = given(arguments, *_EVALUATION_OPTIONS, *READING_OPTIONS)
    options["rerank"] = arguments.reranker or arguments.rerank
    try:
        result = retro.evaluate(arguments.model, arguments.db, **options)
    except ReportError as error:
        show(arguments.json, error.evaluation.to_dict(), str(error.evaluation))
        raise
    if Group.world().rank == 0:
        show(arguments.json, result.to_dict(), str(result))


def serve(arguments: Namespace) -> None:
    """Run `retro serve`."""
    names = (field.name for field in dataclasses.fields(ServerConfig))
    options = given(arguments, "precision", "tensor_parallel", *names)
    retro.serve(arguments.model, arguments.db, **options)


def ask(arguments: Namespace) -> None:
    """Run `retro ask`: print the answer as it is written, and then its citations."""
    params = dataclasses.replace(GREEDY, **given(arguments, *_SAMPLING_OPTIONS))
    is_drawn = arguments.top_k or arguments.top_p is not None
    if is_drawn and arguments.temperature is None:  # as these would do nothing to a greedy answer
        params = dataclasses.replace(params, temperature=1.0)
    question = " ".join(arguments.words)
    require(question.strip(), "QUESTION is missing; give one after the model")
    database, stored = Database.open(arguments.db), open_model(arguments.model)
    room = min(stored.config.trained_length, _MAX_ASKING_TOKENS) + 4 * len(question)
    has_limit = arguments.max_new_tokens is not None
    if not has_limit and any(map(knows_thinking, (stored.tokenizer, database.tokenizer))):
        room += THINKING_TOKENS
    with Engine(
        stored,
        database,
        max_batch_size=1,
        cache_tokens=min(room + params.max_new_tokens + _ROOM_FOR_A_PASSAGE, _MAX_CACHE_TOKENS),
        precision=arguments.precision,
        tensor_parallel=arguments.tensor_parallel,
        speculate=arguments.speculate,
    ) as engine:
        if not has_limit:
            limit = engine.answer_params(arguments.think).max_new_tokens
            params = dataclasses.replace(params, max_new_tokens=limit)
        options = {
            "rerank": arguments.reranker or arguments.rerank,
            "document_prefixes": arguments.document_prefix,
            "think": arguments.think,
        }
        is_shown = Group.world().rank == 0
        parts = engine.stream_answer(question, arguments.k, params, **options)
        answer = _whole_answer(parts, prints=is_shown and not arguments.json)
    if not is_shown:
        return
    if arguments.json and answer.ended_in_thinking:
        log.warning("%s", answer.footnote)
    gap = "" if answer.ended_in_thinking else "\n\n"
    show(arguments.json, answer.to_dict(), gap + answer.footnote)


def _whole_answer(parts: Iterable[Answer], prints: bool) -> Answer:
    """Join `parts`, and print them if `prints`. Thinking goes to stderr, out of a pipe's way."""
    text = thinking = ""
    for part in parts:
        if prints and not text:
            label = "Thinking: " if part.thinking and not thinking else ""
            is_over = (thinking or part.thinking) and (part.text or part.finish_reason)
            with redirect_stdout(sys.stderr):
                write(label + part.thinking + ("\n\n" if is_over else ""))
        if prints:
            write(part.text)
        text, thinking = text + part.text, thinking + part.thinking
    return dataclasses.replace(part, text=text, thinking=thinking)


def generate(arguments: Namespace) -> None:
    """Run `retro generate`: continue one prompt, and print it with its sources."""
    params = SamplingParams(**given(arguments, *_SAMPLING_OPTIONS))
    prompt = _read_prompt(arguments.prompt_file) if arguments.prompt_file else arguments.prompt
    stored = open_model(arguments.model)
    # A character is at most four tokens, and a large model's whole default cache would not fit.
    max_tokens = 4 * len(prompt) + stored.config.chunk_size + params.max_new_tokens + 32
    with Engine(
        stored,
        arguments.db,
        max_batch_size=1,
        cache_tokens=min(max_tokens, _MAX_CACHE_TOKENS),
        precision=arguments.precision,
        tensor_parallel=arguments.tensor_parallel,
        speculate=arguments.speculate,
    ) as engine:
        (completion,) = engine.generate(
            [prompt],
            params,
            align=arguments.align,
            contexts=[arguments.context],
            document_prefixes=arguments.document_prefix,
        )
    if Group.world().rank != 0:
        return
    config = engine.model.config
    if len(completion.sources) * config.chunk_size > config.trained_length:
        log.warning("The model was trained on shorter texts, of %d tokens", config.trained_length)
    precision = engine.model.precision
    if not arguments.json:
        log.info("Precision: %s", precision)  # on stderr, as the text may be piped on
    fields = completion.to_dict() | {"precision": precision}
    show(arguments.json, fields, format_with_sources(prompt, completion))


def _read_prompt(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_MAX_PROMPT_CHARACTERS + 1)
    except UnicodeError:
        raise RetroError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    if len(text) > _MAX_PROMPT_CHARACTERS:
        raise RetroError(f"{path} has over {_MAX_PROMPT_CHARACTERS:,} characters; shorten it")
    return text
