"""`retro.export`."""

import logging
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from retro.checkpoint.stored_model import StoredModel
from retro.checkpoint.tensors import write_tensors
from retro.config import RetroConfig
from retro.errors import RetroError, import_extra
from retro.model.loading import check_weights, meta_model
from retro.model.lora import merged
from retro.model.opening import open_model
from retro.model.retrofit import serves_retrieval
from retro.ops.hardware import dtype_for
from retro.parallel.groups import Groups
from retro.pretrained.families import FAMILIES
from retro.pretrained.hf_export import fit_to_family
from retro.pretrained.hf_weights import hf_tensors
from retro.process import logging_from
from retro.storage import StrPath, require_path, require_vacant, staged_folder, write_json
from retro.tokenizer.chat import ChatEncoder
from retro.tokenizer.exporting import save_for_transformers

log = logging.getLogger(__name__)

_PARTS = {"encoder": "encoder", "copy_head": "copy head", "suffix_head": "suffix head"}


@dataclass(frozen=True)
class Export:
    """A folder that transformers loads. It can be given wherever a model's path is taken."""

    path: Path
    model_type: str  # transformers' name for the family
    parameters: int
    merged_lora_rank: int  # 0 if there were no updates
    left_behind: dict[str, int]  # the number of parameters in each part that serves retrieval
    has_tokenizer: bool

    def __fspath__(self) -> str:
        return str(self.path)

    __str__ = __fspath__  # which is how transformers reads a path


def export(model: StrPath, out: StrPath, precision: str | None = None) -> Export:
    """Write the decoder of `model` as the transformers folder `out`, with any LoRA merged.

    That is the model with retrieval off. Its weights are in fp32, unless a `precision` is given.
    """
    require_path(model, "model", "give a path or a name, after saving it if need be")
    require_path(out, "out")
    folder, dtype = Path(out), dtype_for(precision or "32", torch.device("cpu"))
    require_vacant(folder)
    transformers, opened = import_extra("transformers", "hf"), open_model(model)
    check_weights(opened)
    stored = merged(opened)
    config = stored.config
    try:
        with logging_from(logging.ERROR, "transformers"):  # on the families that do not fit
            theirs, written, exported = fit_to_family(config)
    except RetroError as error:
        raise RetroError(f"cannot export {stored.name}: {error}") from error

    shapes = meta_model(exported, Groups()).state_dict()

    written["dtype"] = written["torch_dtype"] = str(dtype).removeprefix("torch.")
    written["architectures"] = [transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(theirs)].__name__]
    with staged_folder(folder) as staging:
        tensors = _decoder_tensors(stored, shapes, dtype)
        write_tensors(staging, "model", hf_tensors(FAMILIES[theirs.model_type], config, tensors))
        write_json(staging / "config.json", written)
        transformers.GenerationConfig(**_special_ids(stored)).save_pretrained(staging)
        has_tokenizer = save_for_transformers(stored.tokenizer, staging)
    if config.eos_separates_documents:
        log.warning("transformers attends across ends of text, so give it one document at a time")
    return Export(
        path=folder.absolute(),
        model_type=theirs.model_type,
        parameters=sum(tensor.numel() for tensor in shapes.values()),
        merged_lora_rank=opened.config.lora_rank,
        left_behind=_retrieval_parameters(config),
        has_tokenizer=has_tokenizer,
    )


def _decoder_tensors(
    stored: StoredModel, shapes: dict[str, Tensor], dtype: torch.dtype
) -> Iterator[tuple[str, Tensor]]:
    """Yield a tensor for each of `shapes`: the stored one, or zeros for a bias that is not."""
    missing = dict(shapes)
    with stored.reading():
        for name, tensor in stored.tensors(shapes):
            del missing[name]
            yield name, tensor.to(dtype)
    for name, bias in missing.items():
        yield name, torch.zeros(bias.shape, dtype=dtype)


def _retrieval_parameters(config: RetroConfig) -> dict[str, int]:
    """Count the parameters of each part that serves retrieval."""
    counts: Counter[str] = Counter()
    for name, parameter in meta_model(config, Groups()).named_parameters():
        if serves_retrieval(name):
            counts[_PARTS.get(name.partition(".")[0], "cross-attention")] += parameter.numel()
    return dict(counts)


def _special_ids(stored: StoredModel) -> dict[str, Any]:
    """Return the token that begins a text, and all that end one or a reply, as `Engine` does."""
    config, tokenizer = stored.config, stored.tokenizer
    tokens: list[int | None] = [config.eos_id, *config.stop_ids]
    if tokenizer and tokenizer.chat:
        tokens.append(ChatEncoder(tokenizer).end_of_turn)
    ends = [token for token in dict.fromkeys(tokens) if token is not None and token >= 0]
    return {"bos_token_id": config.bos_id, "eos_token_id": ends or None}
