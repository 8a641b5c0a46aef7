"""The tokenizer that a `.nemo` archive holds."""

from collections.abc import Mapping
from typing import Any

from retro.convert.archive import Archive
from retro.errors import RetroError, one_line
from retro.tokenizer import Tokenizer
from retro.tokenizer.huggingface import HuggingFaceTokenizer
from retro.tokenizer.sentencepiece import SentencePieceTokenizer


def archived_tokenizer(archive: Archive, section: Mapping[str, Any]) -> Tokenizer | None:
    """The one that the config's `section` describes, if its files are there and of a known kind."""
    library = section.get("library")
    try:
        if library == "sentencepiece":
            model = archive.artifact(section.get("model"))
            model = model or archive.artifact(section.get("tokenizer_model"))
            return SentencePieceTokenizer(model) if model else None
        if library in ("megatron", "huggingface") and is_gpt2(section):
            vocabulary, merges = (
                archive.artifact(section.get(k)) for k in ("vocab_file", "merge_file")
            )
            if vocabulary and merges:
                return HuggingFaceTokenizer.from_gpt2_files(vocabulary, merges)
    except RetroError:
        raise
    except Exception as error:  # the two libraries' parsers share no base class
        raise RetroError(
            f"the tokenizer in {archive.path} cannot be read ({one_line(error)}); give it with "
            "--tokenizer"
        ) from error
    return None


def is_gpt2(section: Mapping[str, Any]) -> bool:
    name = str(section.get("type")).lower()
    return "gpt2" in name or name == "megatron-gpt-345m"
