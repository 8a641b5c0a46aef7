"""Tokenizers in the format of Hugging Face's `tokenizers`."""

import json
import re
from collections.abc import Iterable
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from retro.errors import RetroError, import_extra, one_line, require
from retro.tokenizer.base import NO_PAD_ID, SPACE_MARK, Tokenizer
from retro.tokenizer.repository import Repository
from retro.tokenizer.windows import encode_in_windows

_PROMPT_RULES = ("added_tokens", "normalizer", "pre_tokenizer", "post_processor")
_WINDOW = 1 << 16  # characters
# Releases of transformers differ at the edges, such as in runs of spaces, but not on this.
_PROSE = "The Ferry LEAVES at noon, and it's 2048 m to the café (Москва, 東京).\nIs that far?"

_SETTINGS_FILES = (
    *("config.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    "chat_template.jinja",
)
# transformers converts these, where there is no tokenizer.json.
_OTHER_VOCABULARIES = (
    *("tokenizer.model", "vocab.json", "tekken.json", "tiktoken.model", "vocab.txt"),
    *("spiece.model", "sentencepiece.bpe.model"),
)
# mistral-common assumes these for every tekken.json, and the file does not state them.
_TEKKEN_OPTIONS = {"bos_token": "<s>", "eos_token": "</s>", "add_bos_token": True}


class HuggingFaceTokenizer(Tokenizer):
    """A tokenizer that is defined by a tokenizer.json."""

    file_name = "tokenizer.json"

    def __init__(self, serialized: bytes, eos_id: int, pad_id: int) -> None:
        self._model = _parse(serialized.decode())
        self._model.encode_special_tokens = True
        super().__init__(serialized, self._model.get_vocab_size(), eos_id, pad_id)

    @classmethod
    def from_gpt2_files(cls, vocabulary: bytes, merges: bytes) -> "HuggingFaceTokenizer":
        """Build GPT-2's kind of tokenizer from what its `vocab.json` and `merges.txt` hold."""
        ids = json.loads(vocabulary)
        lines = merges.decode("utf-8-sig").splitlines()
        pairs = [tuple(line.split()) for line in lines if line and not line.startswith("#version")]
        model = import_extra("tokenizers", "hf").ByteLevelBPETokenizer(ids, pairs)
        return cls(model.to_str().encode(), ids["<|endoftext|>"], NO_PAD_ID)

    def encodes_like(self, other: Tokenizer) -> bool:
        """Return whether both have the same tokens and merges, and split plain prose alike.

        Their files may differ, as transformers rewrites the rules whenever it saves a tokenizer.
        """
        if super().encodes_like(other):
            return True
        if not isinstance(other, HuggingFaceTokenizer):
            return False
        return (
            self._model.get_vocab() == other._model.get_vocab()
            and _merges(self._model) == _merges(other._model)
            and self.encode(_PROSE) == other.encode(_PROSE)
        )

    @property
    def least_model_vocab_size(self) -> int:
        """No text gives a special token, and a text-only Gemma 3 has no row for its last one."""
        added, size = self._model.get_added_tokens_decoder(), self.vocab_size
        while size - 1 in added and added[size - 1].special and size - 1 != self.eos_id:
            size -= 1
        return size

    @property
    def bos_id(self) -> int | None:
        """The token that transformers would put before a text, if any."""
        with_special_tokens = self._prompt_model.encode("a").ids
        if not with_special_tokens or with_special_tokens[:1] == self.encode_prompt("a")[:1]:
            return None
        return with_special_tokens[0]

    def encode_lazily(self, text: str) -> Iterable[int]:
        return encode_in_windows(partial(_encode, self._model), text, _WINDOW)

    def encode_prompt(self, text: str) -> list[int]:
        return list(encode_in_windows(partial(_encode, self._prompt_model), text, _WINDOW))

    def new_prompt_model(self) -> Any:
        """Build the `tokenizers.Tokenizer` that transformers reads a prompt with."""
        return _parse(json.dumps(json.loads(self.serialized) | (self.prompt_rules or {})))

    @cached_property
    def _prompt_model(self) -> Any:
        return self.new_prompt_model()

    def decode_plain(self, ids: list[int]) -> str:
        return str(self._model.decode(ids, skip_special_tokens=False))

    def byte_lengths(self) -> list[int]:
        one_character_per_byte = "ByteLevel" in repr(self._model.decoder)

        def length(token: int) -> int:
            spelling = self._model.id_to_token(token) or ""
            if token in (self.eos_id, self.pad_id):
                return 0
            if one_character_per_byte:
                return len(spelling)
            if re.fullmatch(r"<0x[0-9A-F]{2}>", spelling):
                return 1
            return len(spelling.replace(SPACE_MARK, " ").encode())

        return [length(token) for token in range(self.vocab_size)]


def _parse(serialized: str) -> Any:
    model = import_extra("tokenizers", "hf").Tokenizer.from_str(serialized)
    model.no_padding()
    model.no_truncation()
    return model


def _encode(model: Any, text: str) -> list[int]:
    return model.encode(text, add_special_tokens=False).ids


def _merges(model: Any) -> object:
    return json.loads(model.to_str())["model"].get("merges")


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
        serialized = _serialize(vocabulary, theirs.backend_tokenizer)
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
    tokenizer.prompt_rules = {name: parts[name] for name in _PROMPT_RULES}
    template = theirs.chat_template
    if isinstance(template, dict):  # several, by name
        template = template.get("default")
    if template:
        tokenizer.chat = {**theirs.special_tokens_map, "chat_template": template}
    return tokenizer


def _fetch(repository: Repository) -> Path | None:
    """Fetch all the tokenizer's files into one folder, and return its vocabulary, if any.

    Given a name on the hub, transformers would go without any file that fails to arrive.
    """
    for file in _SETTINGS_FILES:
        repository.find(file)
    if tokenizer_json := repository.find(HuggingFaceTokenizer.file_name):
        return tokenizer_json
    repository.find("merges.txt")
    paths = [repository.find(file) for file in _OTHER_VOCABULARIES]
    if vocabulary := next(filter(None, paths), None):
        return vocabulary
    if repository.trusts_cache:
        raise repository.unavailable("there is no connection, and no tokenizer in the cache")
    return None


def _serialize(published: Path, rebuilt: Any) -> bytes:
    """Return the tokenizer.json to keep: the `published` file, if there is one.

    The one that transformers has `rebuilt` differs between its releases, which would change the
    fingerprint. Only the tokens that the settings beside the file add, or make special, are taken.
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
