"""Checksums of files, and fingerprints of values."""

import hashlib
import json
from pathlib import Path


def fingerprint(*parts: object) -> str:
    """Return a short digest of bytes and JSON values."""
    digest = hashlib.sha256()
    for part in parts:
        if not isinstance(part, bytes):
            part = json.dumps(part, sort_keys=True).encode()
        digest.update(hashlib.sha256(part).digest())
    return digest.hexdigest()[:16]


def file_digest(path: Path) -> bytes:
    """Return a file's SHA-256."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
