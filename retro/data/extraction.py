"""The text of HTML, PDF and DOCX files, which takes the `documents` extra."""

import functools
import io
import logging
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager

from retro.data import records
from retro.data.records import TooLargeError, UnreadableError, is_too_large, whole_text
from retro.data.source import Source
from retro.errors import RetroError, import_extra

HTML = (".html", ".htm", ".xhtml")
PARSERS = {**dict.fromkeys(HTML, "inscriptis"), ".pdf": "pypdf", ".docx": "docx"}
# Word saves each text box twice, and keeps the old place of moved text among its tracked changes.
_PARAGRAPHS = ".//w:p[not(ancestor::*[local-name() = 'Fallback'])]"
_RUNS = "w:r | *[not(self::w:moveFrom or self::w:del)]/w:r | w:sdt/w:sdtContent/w:r"


@functools.cache
def missing_parser(suffix: str) -> str | None:
    """How to install what reads such files, unless it is installed."""
    try:
        import_extra(PARSERS[suffix], "documents")
    except RetroError as error:
        return str(error)
    return None


def extracted_text(source: Source) -> str:
    if source.suffix in HTML:
        return _html_text(source)
    with source.open_bytes() as file:
        content = file.read(records.MAX_DOCUMENT_CHARACTERS + 1)
    if is_too_large(len(content)):
        raise TooLargeError(str(source))
    read = _pdf_pages if source.suffix == ".pdf" else _docx_paragraphs
    parts, size = [], 0
    with _parsing(source):
        for part in read(io.BytesIO(content), source):
            parts.append(part)
            if is_too_large(size := size + len(part)):
                raise TooLargeError(str(source))
    # A PDF's character map may name half of a surrogate pair.
    return "\n".join(parts).encode(errors="replace").decode()


@contextmanager
def _parsing(source: Source) -> Iterator[None]:
    try:
        yield
    except RetroError:
        raise
    except Exception as error:  # on damaged files, these parsers raise errors of every kind
        raise source.damaged(source.suffix[1:].upper(), error) from None


def _html_text(source: Source) -> str:
    from inscriptis.css_profiles import CSS_PROFILES
    from inscriptis.html_engine import Inscriptis
    from inscriptis.model.config import ParserConfig
    from lxml import etree

    with source.open_text() as file:
        markup = whole_text(file, str(source))
    with _parsing(source):
        # Without huge_tree, long texts and deep elements would be dropped silently.
        tree = etree.HTML(markup.encode(), etree.HTMLParser(encoding="utf-8", huge_tree=True))
        if tree is None:
            return ""
        return Inscriptis(tree, ParserConfig(css=CSS_PROFILES["strict"])).get_text()


def _pdf_pages(file: io.BytesIO, source: Source) -> Iterator[str]:
    import pypdf

    logging.getLogger("pypdf").setLevel(logging.CRITICAL)  # it reports each flaw that it mends
    reader = pypdf.PdfReader(file)
    if reader.is_encrypted and not reader.decrypt(""):
        raise UnreadableError(f"{source} needs a password; save a copy without one")
    for page in reader.pages:
        yield page.extract_text()


def _docx_paragraphs(file: io.BytesIO, source: Source) -> Iterator[str]:
    import docx

    with zipfile.ZipFile(file) as archive:
        if is_too_large(sum(member.file_size for member in archive.infolist())):
            raise TooLargeError(str(source))
    for paragraph in docx.Document(file).element.body.xpath(_PARAGRAPHS):
        yield "".join(run.text for run in paragraph.xpath(_RUNS))
