"""Choosing the reader that a file calls for."""

import functools
import importlib
from collections.abc import Sequence

from retro.corpus import records
from retro.corpus.readers.json_records import JSON_LINES, json_records
from retro.corpus.readers.tables import TABLES, table_records
from retro.corpus.records import Extracted, Records
from retro.corpus.source import Source
from retro.corpus.summary import Summary
from retro.errors import RetroError, import_extra, require

JSON = (".json", *JSON_LINES)
PARQUET = ".parquet"
ARROW = (".arrow", ".arrows", ".feather")
_UNSUPPORTED = {
    b"PK\3\4": "a zip archive or an Office file; unpack it, or save it as CSV or as a .docx file",
    b"\xd0\xcf\x11\xe0": "in an old Office format; save it as CSV or DOCX",
    b"%PDF-": "a PDF file; give it a name that ends in .pdf",
    b"PAR1": "a Parquet file; give it a name that ends in .parquet",
    b"ARROW1": "an Arrow file; give it a name that ends in .arrow",
    b"\x5d\0\0": "compressed with LZMA; decompress it",
    b"\4\x22\x4d\x18": "compressed with LZ4; decompress it",
    b"7z\xbc\xaf": "a 7-Zip archive; unpack it",
    b"SQLite format 3": "an SQLite database; export a table as CSV or JSON Lines",
}

READERS = {".html": "html", ".htm": "html", ".xhtml": "html", ".pdf": "pdf", ".docx": "docx"}


def format_of(source: Source, may_be_table: bool = False) -> str | None:
    """The suffix for its kind of records, or None for a document. Without one, its start tells."""
    if source.suffix in (*JSON, *TABLES, PARQUET, *ARROW):
        return source.suffix
    if source.suffix or not (source.is_named or source.is_compressed):
        return None
    with source.open_bytes() as file:
        start = file.read(6)
    if start.startswith(b"PAR1\x15"):
        return PARQUET
    if start.startswith((b"ARROW1", b"\xff\xff\xff\xff")):
        return ".arrow"
    if source.sample().lstrip().startswith(("{", "[")):
        return ".json"
    return ".csv" if may_be_table and source.is_named else None


def records_of(
    source: Source,
    kind: str,
    names: Sequence[str],
    summary: Summary,
    id_field: str = "id",
    others: Sequence[str] = (),
) -> Records:
    """Return the records, known by a field in `names`. Fields not asked for may be missing."""
    if kind in (PARQUET, *ARROW):
        from retro.corpus.readers import columnar  # Arrow is slow to import

        read = columnar.parquet_records if kind == PARQUET else columnar.arrow_records
        return read(source, names, others, id_field)
    if kind in TABLES:
        return table_records(source, names, summary)
    return json_records(source, names)


def require_supported(source: Source) -> None:
    """Refuse a file that is not text by what it is, if its first bytes tell."""
    if source.suffix in (PARQUET, *ARROW, ".docx"):  # the fault is in some text inside it
        return
    require(source.first_bytes[257:262] != b"ustar", f"{source} is a tar archive; unpack it")
    for signature, advice in _UNSUPPORTED.items():
        if source.first_bytes.startswith(signature):
            raise RetroError(f"{source} is {advice}")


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
    reader = importlib.import_module(f"retro.corpus.readers.{kind}")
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
