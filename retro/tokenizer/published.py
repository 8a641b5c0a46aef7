"""Reading a tokenizer from the files that a Hugging Face model is published with."""

import json
from pathlib import Path
from typing import Any

from retro.errors import RetroError, import_extra, one_line, require
from retro.tokenizer.base import NO_PAD_ID
from retro.tokenizer.huggingface import PROMPT_RULES, HuggingFaceTokenizer
from retro.tokenizer.repository import Repository

_SETTINGS = (
    *("config.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    "chat_template.jinja",
)
# transformers converts these, where there is no tokenizer.json.
_OTHER_VOCABULARIES = (
    *("tokenizer.model", "vocab.json", "tekken.json", "tiktoken.model", "vocab.txt"),
    *("spiece.model", "sentencepiece.bpe.model"),
)
# What mistral-common knows of every tekken.json, and the file does not say.
_TEKKEN_OPTIONS = {"bos_token": "<s>", "eos_token": "</s>", "add_bos_token": True}


def published_tokenizer(repository: Repository) -> HuggingFaceTokenizer | None:
    """Read the tokenizer in `repository`, if it has one."""
    vocabulary = _fetch(repository)
    if vocabulary is None:
        return None
    transformers = import_extra("transformers", "hf")
    options = _TEKKEN_OPTIONS if vocabulary.name == "tekken.json" else {}
    try:
        # mistral-common's tokenizers, which transformers prefers, cannot be saved as ours are.
        theirs = transformers.AutoTokenizer.from_pretrained(
            vocabulary.parent, trust_remote_code=False, mistral_format=False, **options
        )
        serialized = _serialized(vocabulary, theirs.backend_tokenizer)
    except Exception as error:  # the parsers share no base class
        raise RetroError(
            f"cannot load a tokenizer from {repository.name} ({one_line(error)}); "
            "fetch or save it again"
        ) from error
    require(
        theirs.eos_token_id is not None,
        f"the tokenizer {repository.name} has no end-of-text token; use that of a generative model",
    )
    pad_id = NO_PAD_ID if theirs.pad_token_id is None else theirs.pad_token_id
    tokenizer = HuggingFaceTokenizer(serialized, theirs.eos_token_id, pad_id)
    parts = json.loads(theirs.backend_tokenizer.to_str())
    tokenizer.prompt_rules = {name: parts[name] for name in PROMPT_RULES}
    template = theirs.chat_template
    if template := template.get("default") if isinstance(template, dict) else template:
        tokenizer.chat = {**theirs.special_tokens_map, "chat_template": template}
    return tokenizer


def _fetch(repository: Repository) -> Path | None:
    """Fetch all the tokenizer's files into one folder, and return its vocabulary, if any.

    Given a name on the hub, transformers would go without any file that fails to arrive.
    """
    for file in _SETTINGS:
        repository.find(file)
    if whole := repository.find(HuggingFaceTokenizer.file_name):
        return whole
    repository.find("merges.txt")
    if found := [path for file in _OTHER_VOCABULARIES if (path := repository.find(file))]:
        return found[0]
    if repository.trusts_cache:
        raise repository.unavailable("there is no connection, and no tokenizer in the cache")
    return None


def _serialized(published: Path, rebuilt: Any) -> bytes:
    """Return a `published` tokenizer.json, since each release of transformers rebuilds it anew.

    It changes only if the settings beside it add tokens, or make some special.
    """
    if published.name != HuggingFaceTokenizer.file_name:
        return rebuilt.to_str().encode()
    model = import_extra("tokenizers", "hf").Tokenizer.from_file(str(published))
    known = {(x.content, x.special) for x in model.get_added_tokens_decoder().values()}
    added = sorted(rebuilt.get_added_tokens_decoder().items())
    missing = [token for _, token in added if (token.content, token.special) not in known]
    if not missing:
        return published.read_bytes()
    model.add_tokens(missing)
    return model.to_str().encode()
