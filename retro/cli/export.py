"""`retro export`."""

import dataclasses
from argparse import Namespace

from retro.api.export import export
from retro.cli.output import show


def run(arguments: Namespace) -> None:
    """Write a model's decoder for transformers, and say what it lacks."""
    result = export(arguments.model, arguments.out, arguments.precision)
    lines = [f"{arguments.out}: a {result.model_type} model of {result.parameters:,} parameters"]
    if result.merged_lora_rank:
        lines.append(f"Merged: the LoRA updates of rank {result.merged_lora_rank}")
    if result.left_behind:
        parts = ", ".join(f"{part} ({count:,})" for part, count in result.left_behind.items())
        lines.append(f"Left behind, so it does not retrieve: the parameters of the {parts}")
    if not result.has_tokenizer:
        lines.append("It has no tokenizer that transformers could read")
    show(arguments.json, dataclasses.asdict(result) | {"path": str(result.path)}, "\n".join(lines))
