"""`retro generate`."""

import logging
from argparse import Namespace
from pathlib import Path

from retro.cli.arguments import given
from retro.cli.output import show
from retro.errors import RetroError
from retro.inference.engine import Engine
from retro.inference.request import Completion
from retro.inference.sampler import SamplingParams
from retro.model.sources import open_model
from retro.parallel.groups import Group
from retro.terminal import escaped_line

log = logging.getLogger(__name__)

_MAX_PROMPT_CHARACTERS = 1 << 22
_MAX_CACHE_TOKENS = 1 << 16
_SAMPLING = (
    "max_new_tokens",
    "temperature",
    "top_k",
    "top_p",
    "repetition_penalty",
    "stop",
    "seed",
)


def run(arguments: Namespace) -> None:
    params = SamplingParams(**given(arguments, *_SAMPLING))
    prompt = _read(arguments.prompt_file) if arguments.prompt_file else arguments.prompt
    stored = open_model(arguments.model)
    # A character is at most four tokens, and a large model's whole default cache would not fit.
    room = 4 * len(prompt) + stored.config.chunk_size + params.max_new_tokens + 32
    with Engine(
        stored,
        arguments.db,
        max_batch_size=1,
        cache_tokens=min(room, _MAX_CACHE_TOKENS),
        precision=arguments.precision,
        tensor_parallel=arguments.tensor_parallel,
    ) as engine:
        (completion,) = engine.generate(
            [prompt],
            params,
            align=arguments.align or None,
            contexts=[arguments.context],
            document_prefixes=arguments.document_prefix,
        )
    if Group.world().rank:
        return
    config = engine.model.config
    if len(completion.sources) * config.chunk_size > config.trained_length:
        log.warning("The model was trained on shorter texts, of %d tokens", config.trained_length)
    precision = engine.model.precision
    if not arguments.json:
        log.info("Precision: %s", precision)  # beside the text, which may be piped on
    facts = completion.to_dict() | {"precision": precision}
    show(arguments.json, facts, describe(prompt, completion))


def _read(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_MAX_PROMPT_CHARACTERS + 1)
    except UnicodeError:
        raise RetroError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    if len(text) > _MAX_PROMPT_CHARACTERS:
        raise RetroError(f"{path} has over {_MAX_PROMPT_CHARACTERS:,} characters; shorten it")
    return text


def describe(prompt: str, completion: Completion) -> str:
    """The whole text, then the documents found for each of its chunks."""
    sources = [
        f"  chunk {number}: {', '.join(dict.fromkeys(passage.document for passage in passages))}"
        for number, passages in enumerate(completion.sources, start=1)
        if passages
    ]
    listed = ["", "Sources:", *map(escaped_line, sources)] if sources else []
    return "\n".join([prompt + completion.text, *listed])
