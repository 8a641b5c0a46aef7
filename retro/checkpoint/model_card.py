"""The model card: a README that says what a model is, and how to build a database for it."""

import json
import textwrap
from pathlib import Path

import yaml

from retro.checkpoint.stored_model import Recipe
from retro.config import RetroConfig
from retro.storage import fingerprint, is_hub_name
from retro.tokenizer import Tokenizer

CARD = "README.md"


def model_card(config: RetroConfig, tokenizer: Tokenizer | None, recipe: Recipe) -> str:
    """Return the card, in Markdown with the Hub's front matter."""
    metadata: dict[str, object] = {"library_name": "retro-lm", "pipeline_tag": "text-generation"}
    if bases := _bases(config, recipe):
        metadata["base_model"] = bases[0].partition("@")[0]
    metadata["tags"] = ["retro", "retrieval"] if config.retrieves else ["retro"]
    kind = "A RETRO model" if config.retrieves else "A language model without retrieval layers"
    sections = [
        f"---\n{yaml.safe_dump(metadata, sort_keys=False)}---",
        f"# {kind}",
        _facts(config, tokenizer, bases),
        _usage(config, tokenizer),
        _training(recipe),
    ]
    return _signed("\n\n".join(sections) + "\n\n")


def is_unedited(card: Path) -> bool:
    """Return whether the file `card` is as `model_card` wrote it."""
    if not card.is_file():
        return False
    text = card.read_text(encoding="utf-8", errors="replace")
    return text == _signed(text.rpartition("<!--")[0])


def _signed(text: str) -> str:
    digest = fingerprint(text.encode())
    return (
        f"{text}<!-- Saving the model again rewrites this card, unless you edit it. {digest} -->\n"
    )


def _bases(config: RetroConfig, recipe: Recipe) -> list[str]:
    """Return the models on the Hub that this one comes from, the nearest first."""
    names = [*(run.get("init") for run in reversed(recipe)), config.original_name]
    by_repository: dict[str, str] = {}
    for name in names:
        if isinstance(name, str) and is_hub_name(name):
            by_repository.setdefault(name.partition("@")[0], name)
    return list(by_repository.values())


def _facts(config: RetroConfig, tokenizer: Tokenizer | None, bases: list[str]) -> str:
    base = "None that is on the Hub"
    if bases:
        base = ", which comes from ".join(f"`{name}`" for name in bases) + "; see its licence"
    vocabulary = "None was saved"
    if tokenizer:
        vocabulary = f"`{tokenizer.file_name}`, with {tokenizer.vocab_size:,} tokens"
    parts = []
    if config.reads_neighbors:
        layers = ", ".join(map(str, config.cross_attention_layers))
        parts.append(f"{config.num_neighbors} neighbours a chunk, read in layers {layers}")
    if config.suffix_head:
        parts.append("a suffix head")
    rows = {
        "Base": base,
        "Decoder": f"{config.num_layers} layers of width {config.hidden_size}",
        "Tokenizer": vocabulary,
        "Chunk size": f"{config.chunk_size} tokens" if config.reads_neighbors else "Any",
        "Retrieval": "; ".join(parts) or "Only the passages in its prompt",
    }
    if config.lora_rank:
        rows["LoRA"] = f"Updates of rank {config.lora_rank}, which serving merges"
    return "\n".join(["| | |", "|---|---|", *(f"| {x} | {y} |" for x, y in rows.items())])


def _usage(config: RetroConfig, tokenizer: Tokenizer | None) -> str:
    prepare = (
        f"retro prepare my-documents --out db --tokenizer {'MODEL' if tokenizer else 'TOKENIZER'}"
    )
    if config.reads_neighbors:
        prepare += f" --chunk-size {config.chunk_size}"
    use = 'retro generate MODEL --db db --prompt "The first words"'
    if tokenizer and tokenizer.chat:
        use = 'retro ask MODEL --db db "A question"'
    text = (
        "## Use\n\n"
        "The model comes without a database. With the package `retro-lm`, build one from your own "
        "documents. MODEL is this folder, or its name on the Hub."
    )
    if tokenizer is None:
        text += " TOKENIZER is the one that the model was trained with."
    return f"{text}\n\n```sh\n{prepare}\n{use}\n```"


def _training(recipe: Recipe) -> str:
    if not recipe:
        return "## Recipe\n\nNo run of `retro train` or `retro retrofit` is recorded for it."
    sections = ["## Recipe", "These are its runs, in order. `config.json` has the architecture."]
    for number, run in enumerate(recipe, start=1):
        lines = (f"{key}: {json.dumps(value)}" for key, value in run.items())
        # Indented, as no text can end such a block.
        sections += [f"Run {number}:", textwrap.indent("\n".join(lines), "    ")]
    return "\n\n".join(sections)
