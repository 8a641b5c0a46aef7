"""Which reader a formatted document calls for."""

import functools
import importlib

from retro.data import records
from retro.data.readers.extracted import Extracted
from retro.data.source import Source
from retro.errors import RetroError, import_extra

READERS = {".html": "html", ".htm": "html", ".xhtml": "html", ".pdf": "pdf", ".docx": "docx"}


@functools.cache
def missing_pdf_reader() -> str | None:
    """Return how to install what reads PDF files, unless it is installed."""
    try:
        for library in ("pypdf", "cryptography"):
            import_extra(library, "documents")
    except RetroError as error:
        return str(error)
    return None


def extract(source: Source) -> Extracted:
    """Read the text, title and page breaks of an HTML, PDF or DOCX file."""
    kind = READERS[source.suffix]
    reader = importlib.import_module(f"retro.data.readers.{kind}")
    content = bytearray()
    with source.open_bytes() as file:
        while block := file.read(records.BLOCK):
            content += block
            records.require_fits(len(content), str(source))
    try:
        return reader.read(bytes(content), source)
    except (RetroError, MemoryError):
        raise
    except Exception as error:  # on damaged files, parsers raise errors of every kind
        raise source.damaged(kind.upper(), error) from None
