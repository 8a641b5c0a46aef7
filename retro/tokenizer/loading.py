"""Finding a tokenizer from what the user names."""

import tempfile
from pathlib import Path

from retro.errors import RetroError, require
from retro.storage import StrPath, fingerprint, is_hub_name, is_our_output
from retro.tokenizer.base import TOKENIZER_FORMAT, IdTokenizer, Tokenizer
from retro.tokenizer.huggingface import HuggingFaceTokenizer, published_tokenizer
from retro.tokenizer.repository import Repository
from retro.tokenizer.sentencepiece import SentencePieceTokenizer

TOKENIZER_FILES = {
    kind.file_name: kind for kind in (SentencePieceTokenizer, HuggingFaceTokenizer, IdTokenizer)
}


def load_tokenizer(name_or_path: StrPath) -> Tokenizer:
    """Load from a database, model or run, a SentencePiece file, or a Hugging Face name or path."""
    path = Path(name_or_path)
    for folder in (path, path / "model"):
        if TOKENIZER_FORMAT.is_in(folder):
            return open_tokenizer(folder)
    require(
        not is_our_output(path),
        f"{name_or_path} holds no tokenizer; give the one that it was trained with",
    )
    if path.is_file() and path.name == HuggingFaceTokenizer.file_name:
        return load_tokenizer(path.parent)  # its special tokens are named in the files beside it
    if path.is_file():
        return _load_sentencepiece(path)
    require(
        path.is_dir() or is_hub_name(name_or_path),
        f"the tokenizer {name_or_path} does not exist; check the path",
    )
    repository = Repository(str(name_or_path))
    if ours := repository.our_folder():
        require(
            fetch_tokenizer(repository),
            f"{name_or_path} holds no tokenizer; give the one that it was trained with",
        )
        return open_tokenizer(ours)
    if tokenizer := published_tokenizer(repository):
        return tokenizer
    raise RetroError(
        f"cannot load a tokenizer from {name_or_path} (found no vocabulary); give a SentencePiece "
        "file, a database or model folder, or a Hugging Face name"
    )


def fetch_tokenizer(repository: Repository) -> bool:
    """Download the files that `Tokenizer.save` wrote. Return whether `repository` has them."""
    manifest = repository.find(TOKENIZER_FORMAT.manifest)
    if manifest is None:
        return False
    with TOKENIZER_FORMAT.reading(manifest.parent):
        kind = TOKENIZER_FILES[TOKENIZER_FORMAT.read(manifest.parent)["file"]]
    repository.require(kind.file_name)
    return True


def open_tokenizer(folder: Path) -> Tokenizer:
    """Open the tokenizer that `Tokenizer.save` wrote into `folder`."""
    manifest = TOKENIZER_FORMAT.read(folder)
    with TOKENIZER_FORMAT.reading(folder):
        kind, path = TOKENIZER_FILES[manifest["file"]], folder / manifest["file"]
        serialized, eos_id, pad_id = path.read_bytes(), manifest["eos_id"], manifest["pad_id"]
        require(
            fingerprint(serialized, eos_id, pad_id) == manifest["fingerprint"],
            f"the tokenizer {path} changed after {folder} was made; restore it",
        )
        tokenizer = kind(serialized, eos_id, pad_id)
        tokenizer.chat = manifest.get("chat")
        tokenizer.prompt_rules = manifest.get("prompt_rules")
        return tokenizer


def _load_sentencepiece(path: Path) -> Tokenizer:
    try:
        tokenizer = SentencePieceTokenizer(path.read_bytes())
    except (RuntimeError, ValueError) as error:
        raise RetroError(f"{path} is not a SentencePiece model; give a .model file") from error
    require(tokenizer.eos_id >= 0, f"the tokenizer {path} has no end-of-text token; use another")
    return tokenizer


def tokenizer_files(tokenizer: Tokenizer) -> dict[str, bytes]:
    """Return the contents of the files that `tokenizer` is saved as, by name."""
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save(Path(folder))
        return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def tokenizer_from_files(files: dict[str, bytes]) -> Tokenizer:
    """Open a tokenizer from the `files` that `tokenizer_files` returned."""
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            Path(folder, Path(name).name).write_bytes(content)
        return open_tokenizer(Path(folder))
