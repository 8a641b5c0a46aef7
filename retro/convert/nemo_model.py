"""Turning a `.nemo` archive into a model folder."""

import dataclasses
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from retro.checkpoint.model_folder import write_model_folder
from retro.config import RetroConfig
from retro.convert.archive import CONFIG, Archive, open_archive
from retro.convert.nemo_weights import WORD_TABLE, State, fold_mu_transfer, merge_ranks, read_ranks
from retro.convert.vocabulary import Vocabulary
from retro.errors import RetroError, one_line, require
from retro.pretrained.nemo import NemoOptions
from retro.storage import nearest_folder, require_vacant
from retro.tokenizer import Tokenizer
from retro.tokenizer.base import NO_EOS_ID, NO_PAD_ID
from retro.tokenizer.huggingface import HuggingFaceTokenizer
from retro.tokenizer.sentencepiece import SentencePieceTokenizer

log = logging.getLogger(__name__)

# With `bias_gelu_fusion` on, NeMo skips these activations and their bias.
_SKIPPED_WHEN_FUSED = ("squared-relu", "fast-swiglu", "fast-reglu")


def convert_model(path: Path, out: Path, vocabulary: Vocabulary) -> tuple[RetroConfig, int]:
    """Write the archive as the model folder `out`. Return its config and parameter count."""
    require_vacant(out)
    with open_archive(path, nearest_folder(out)) as archive:
        nemo_config = archive.yaml(CONFIG)
        with _errors_naming(path):
            options = _options(nemo_config)
        tokenizer = _tokenizer(archive, _section(nemo_config, "tokenizer"), vocabulary)
        shape_file = nemo_config.get("shape_file")
        base_width = _base_width(archive, shape_file) if shape_file else None
        ranks = read_ranks(archive, nemo_config.get("tensor_model_parallel_size"))
    with _errors_naming(path):
        config = _config(options, nemo_config, ranks, tokenizer, vocabulary)
        weights = merge_ranks(ranks, config, options.joins_gate)
    # NeMo uses μ-transfer's attention scale whenever the key `shape_file` exists, even if it is
    # empty. It accepts the key only with layer scaling off.
    has_empty_key = (
        "shape_file" in nemo_config and nemo_config.get("apply_query_key_layer_scaling") is False
    )
    if shape_file or has_empty_key:
        fold_mu_transfer(weights, config, config.hidden_size / (base_width or config.hidden_size))
    write_model_folder(out, config, weights.items(), tokenizer)
    _warn_about_tokens(config, tokenizer, nemo_config, len(ranks))
    return config, sum(weight.numel() for weight in weights.values())


def _warn_about_tokens(
    config: RetroConfig, tokenizer: Tokenizer | None, nemo_config: dict[str, Any], ranks: int
) -> None:
    multiple = nemo_config.get("make_vocab_size_divisible_by")
    if not isinstance(multiple, int):
        multiple = 128  # NeMo's default
    most_added = multiple * ranks  # ids by which NeMo may have padded the vocabulary
    if tokenizer and config.vocab_size - tokenizer.vocab_size > most_added:
        log.warning(
            "The model has %d ids and the tokenizer only %d; is it the one that NeMo trained with?",
            config.vocab_size,
            tokenizer.vocab_size,
        )
    if config.eos_id == NO_EOS_ID:
        log.warning("Without `eos_id` or `tokenizer`, no token ends a document as it did in NeMo")
    if config.pad_id == NO_PAD_ID:
        log.warning("Without `pad_id`, the id for padding is %d", NO_PAD_ID)


@contextmanager
def _errors_naming(path: Path) -> Iterator[None]:
    """Put `path` in front of the message of any `RetroError` in the block."""
    try:
        yield
    except RetroError as error:
        raise RetroError(f"in {path}, {error}") from error


def _section(nemo_config: dict[str, Any], name: str) -> dict[str, Any]:
    section = nemo_config.get(name)
    return section if isinstance(section, dict) else {}


def _options(nemo_config: dict[str, Any]) -> NemoOptions:
    """Pick the options that decide what is computed out of NeMo's config."""
    kind = str(nemo_config.get("target") or "Retrieval").rpartition(".")[2]
    require(
        "Retrieval" in kind or "dec_cross_attention" in nemo_config,
        f"the model is a {kind}; give an archive of a MegatronRetrievalModel",
    )
    options = {}
    for field in dataclasses.fields(NemoOptions):
        name, value = field.name, nemo_config.get(field.name)
        require(
            value is not None or field.default is not dataclasses.MISSING,
            f"{CONFIG} has no {name}; give an archive of a MegatronRetrievalModel",
        )
        if field.type is float and isinstance(value, str):  # to PyYAML, 1e-5 is not a number
            with suppress(ValueError):
                value = float(value)
        if value is not None and name != "openai_gelu":  # which NeMo never hands to its model
            options[name] = value
    nemo = NemoOptions(**options)
    require(
        not (nemo.bias_gelu_fusion and nemo.activation in _SKIPPED_WHEN_FUSED),
        f"activation {nemo.activation} with bias_gelu_fusion made NeMo train without any "
        "activation, which is not reproduced; train again with the fusion off",
    )
    return nemo


def _tokenizer(archive: Archive, section: dict[str, Any], given: Vocabulary) -> Tokenizer | None:
    """Return the user's tokenizer or else the archive's, with any ids that the user gave."""
    tokenizer = given.tokenizer or _archived_tokenizer(archive, section)
    if tokenizer is None:
        example = "`tokenizer='openai-community/gpt2'`" if _is_gpt2(section) else "`tokenizer`"
        require(
            not section or given.eos_id is not None,
            f"{archive.path} names the tokenizer {section.get('type') or section.get('library')} "
            f"but holds no files of it that can be read; give {example}, or `eos_id` and `pad_id`",
        )
        return None
    tokenizer = tokenizer.with_ids(given.eos_id, given.pad_id)
    require(tokenizer.eos_id >= 0, "the tokenizer has no end-of-text token; give `eos_id`")
    return tokenizer


def _base_width(archive: Archive, shape_file: object) -> int | None:
    """Return a μ-transfer model's base width, or None if its width was not scaled."""
    content = archive.artifact(shape_file)
    remedy = "pack the model again with the shape_file that it was trained with"
    require(content, f"{archive.path} is a μ-transfer model without its shape_file; {remedy}")
    shapes = archive.yaml("shape_file", content)
    match [shape for name, shape in shapes.items() if str(name).endswith(WORD_TABLE)]:
        case [[None, None]]:
            return None
        case [[_, int(width)]] if width > 0:
            return width
    raise RetroError(
        f"the shape_file in {archive.path} gives no base width for μ-transfer; {remedy}"
    )


def _config(
    options: NemoOptions,
    nemo_config: dict[str, Any],
    ranks: list[State],
    tokenizer: Tokenizer | None,
    given: Vocabulary,
) -> RetroConfig:
    """Build the config from NeMo's options, the embedding's size and the special tokens."""
    tables = [rank.get(WORD_TABLE) for rank in ranks]
    require(
        all(table is not None and table.ndim == 2 for table in tables),
        f"the weights have no {WORD_TABLE}; give an archive of a MegatronRetrievalModel",
    )
    size = sum(len(table) for table in tables if table is not None)
    require(
        given.size in (None, size),
        f"the vocabulary has {size} ids, not `vocab_size={given.size}`; leave that out",
    )
    eos_id = NO_EOS_ID if given.eos_id is None else given.eos_id
    pad_id = NO_PAD_ID if given.pad_id is None else given.pad_id
    if tokenizer:
        require(
            tokenizer.vocab_size <= size,
            f"the vocabulary has {size} ids, and the tokenizer {tokenizer.vocab_size}; give the "
            "`tokenizer` that the model was trained with",
        )
        eos_id = tokenizer.eos_id
        if given.pad_id is None:  # NeMo adds a pad token to a tokenizer that has none
            pad_id = tokenizer.pad_id
            if pad_id == NO_PAD_ID and tokenizer.vocab_size < size:
                pad_id = tokenizer.vocab_size
    require(eos_id < size, f"the vocabulary has {size} ids; give an `eos_id` below that")
    if pad_id == eos_id:
        pad_id = NO_PAD_ID
    others = {
        "vocab_size": size,
        "eos_id": eos_id,
        "pad_id": pad_id,
        "num_neighbors": _section(nemo_config, "data").get("neighbors"),
        "sequence_length": nemo_config.get("encoder_seq_length"),
    }
    if options.transformer_block_type == "normformer":
        # Each rank normalised its own share of the feed-forward's channels.
        others["ffn_norm_groups"] = len(ranks)
    return options.native(**{name: value for name, value in others.items() if value is not None})


def _archived_tokenizer(archive: Archive, section: Mapping[str, Any]) -> Tokenizer | None:
    """Load the tokenizer that `section` describes, if its files are there and of a known kind."""
    library = section.get("library")
    try:
        if library == "sentencepiece":
            model = archive.artifact(section.get("model"))
            model = model or archive.artifact(section.get("tokenizer_model"))
            return SentencePieceTokenizer(model) if model else None
        if library in ("megatron", "huggingface") and _is_gpt2(section):
            vocabulary = archive.artifact(section.get("vocab_file"))
            merges = archive.artifact(section.get("merge_file"))
            if vocabulary and merges:
                return HuggingFaceTokenizer.from_gpt2_files(vocabulary, merges)
    except RetroError:
        raise
    except Exception as error:  # the two libraries' parsers share no base class
        raise RetroError(
            f"the tokenizer in {archive.path} cannot be read ({one_line(error)}); give it with "
            "`tokenizer`"
        ) from error
    return None


def _is_gpt2(section: Mapping[str, Any]) -> bool:
    name = str(section.get("type")).lower()
    return "gpt2" in name or name == "megatron-gpt-345m"
