"""Turning a Hugging Face model into a model folder."""

import dataclasses
from pathlib import Path

from retro.checkpoint.model_folder import write_model_folder
from retro.config import RetroConfig
from retro.errors import require
from retro.model.loading import check_weights
from retro.model.opening import open_model, with_tokenizer
from retro.storage import require_vacant
from retro.tokenizer import Tokenizer


def convert_hugging_face(
    model: str, out: Path, tokenizer: Tokenizer | None
) -> tuple[RetroConfig, int]:
    """Write `model` as the model folder `out`, in fp32. Return its config and parameter count."""
    require_vacant(out)
    stored = open_model(model)
    if tokenizer:
        require(
            tokenizer.least_model_vocab_size <= stored.config.vocab_size,
            f"`tokenizer` has {tokenizer.vocab_size} ids, and {model} only "
            f"{stored.config.vocab_size}; give the one that it was trained with",
        )
        config = with_tokenizer(stored.config, tokenizer)
        stored = dataclasses.replace(stored, config=config, tokenizer=tokenizer)
    parameters = check_weights(stored)
    weights = ((name, tensor.float()) for name, tensor in stored.tensors(None))
    write_model_folder(out, stored.config, weights, stored.tokenizer, stored.recipe)
    return stored.config, parameters
