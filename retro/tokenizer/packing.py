"""A tokenizer inside one of Lightning's checkpoints, as bytes that `weights_only` can load."""

import tempfile
from pathlib import Path

from retro.tokenizer.base import Tokenizer
from retro.tokenizer.loading import open_tokenizer


def tokenizer_files(tokenizer: Tokenizer) -> dict[str, bytes]:
    """Return the contents of the files that `tokenizer` is saved as, by name."""
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save(Path(folder))
        return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def tokenizer_from(files: dict[str, bytes]) -> Tokenizer:
    """Open the tokenizer that has these `files`."""
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            Path(folder, Path(name).name).write_bytes(content)
        return open_tokenizer(Path(folder))
