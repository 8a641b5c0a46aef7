"""Detecting a file's format, and calling the reader for it."""

import functools
import importlib
from collections.abc import Sequence

from retro.corpus import records
from retro.corpus.input_file import InputFile
from retro.corpus.read_log import ReadLog
from retro.corpus.readers.json_records import JSON_LINES, json_records
from retro.corpus.readers.tables import TABLES, table_records
from retro.corpus.records import Extracted, Records
from retro.errors import RetroError, import_extra, require

JSON = (".json", *JSON_LINES)
PARQUET = ".parquet"
ARROW = (".arrow", ".arrows", ".feather")
# What a file that starts with these bytes is, and what to do about it.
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

# The module of `readers/` for each kind of document that is not plain text.
READERS = {".html": "html", ".htm": "html", ".xhtml": "html", ".pdf": "pdf", ".docx": "docx"}


def detect_format(file: InputFile, may_be_table: bool = False) -> str | None:
    """Return the suffix of the file's record format, or None if it is one document.

    A file without a suffix, such as a pipe, is recognised by its first bytes.
    """
    if file.suffix in (*JSON, *TABLES, PARQUET, *ARROW):
        return file.suffix
    if file.suffix or not (file.is_named or file.is_compressed):
        return None
    with file.open_bytes() as stream:
        start = stream.read(6)
    if start.startswith(b"PAR1\x15"):
        return PARQUET
    if start.startswith((b"ARROW1", b"\xff\xff\xff\xff")):
        return ".arrow"
    if file.sample().lstrip().startswith(("{", "[")):
        return ".json"
    if may_be_table and file.is_named:
        return ".csv"
    return None


def read_records(
    file: InputFile,
    kind: str,
    names: Sequence[str],
    read_log: ReadLog,
    id_field: str = "id",
    others: Sequence[str] = (),
) -> Records:
    """Return the records of a file in the format `kind`.

    A record is recognised by having one of the fields `names`. Columnar formats read only those
    fields, `id_field` and `others`.
    """
    if kind in (PARQUET, *ARROW):
        from retro.corpus.readers import columnar  # Arrow is slow to import

        if kind == PARQUET:
            return columnar.parquet_records(file, names, others, id_field)
        return columnar.arrow_records(file, names, others, id_field)
    if kind in TABLES:
        return table_records(file, names, read_log)
    return json_records(file, names)


def require_supported(file: InputFile) -> None:
    """Refuse a binary file by the name of its format, if its first bytes show it."""
    if file.suffix in (PARQUET, *ARROW, ".docx"):  # the fault is in some text inside it
        return
    require(file.first_bytes[257:262] != b"ustar", f"{file} is a tar archive; unpack it")
    for signature, advice in _UNSUPPORTED.items():
        if file.first_bytes.startswith(signature):
            raise RetroError(f"{file} is {advice}")


@functools.cache
def missing_pdf_reader() -> str | None:
    """Return how to install the PDF libraries, or None if they are installed."""
    try:
        for library in ("pypdf", "cryptography"):
            import_extra(library, "documents")
    except RetroError as error:
        return str(error)
    return None


def extract(file: InputFile) -> Extracted:
    """Read a file as one document. HTML, PDF and DOCX may also give a title and page breaks."""
    if file.suffix not in READERS:
        with file.open_text() as text:
            return Extracted(records.read_text(text, str(file)))
    kind = READERS[file.suffix]
    reader = importlib.import_module(f"retro.corpus.readers.{kind}")
    content = bytearray()
    with file.open_bytes() as stream:
        while block := stream.read(records.BLOCK):
            content += block
            records.require_fits(len(content), str(file))
    try:
        return reader.read(bytes(content), file)
    except (RetroError, MemoryError):
        raise
    except Exception as error:  # on damaged files, parsers raise errors of every kind
        raise file.damaged(kind.upper(), error) from None
