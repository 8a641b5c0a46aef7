"""The text of a PDF file, page by page."""

import io
import itertools
import logging
import re
import sys
import unicodedata
from contextlib import suppress
from typing import Any

import pypdf
from pypdf.generic import NameObject

from retro.corpus.input_file import InputFile
from retro.corpus.records import (
    ExpansionBudget,
    ExpansionError,
    Extracted,
    UnreadableError,
    clean_title,
    require_fits,
)
from retro.errors import one_line

_ALLOWANCE = 1 << 23  # bytes of drawing instructions that any file may have, however small it is
# What each run of an operator takes from the budget. Drawing a form costs more.
_OPERATOR_BYTES, _FORM_BYTES = 16, 1024
# Ligatures, the shaped forms of Arabic letters, and radicals that fonts give for ideographs.
_GLYPH_FORMS = re.compile("[\u2f00-\u2fdf\ufb00-\ufdff\ufe70-\ufefc]+")

logging.getLogger("pypdf").setLevel(logging.CRITICAL)  # it reports each flaw that it mends


def read(content: bytes, file: InputFile) -> Extracted:
    """Extract the text, title and page breaks of a PDF file."""
    location = str(file)
    extractor, pages, size = _Extractor(ExpansionBudget(location, len(content), _ALLOWANCE)), [], 0
    try:
        reader = pypdf.PdfReader(io.BytesIO(content))
        if reader.is_encrypted and not reader.decrypt(""):
            raise UnreadableError(f"{location} needs a password; save a copy without one")
        for page in reader.pages:
            pages.append(extractor.page_text(page))
            size += len(pages[-1]) + 1
            require_fits(size, location)
    except pypdf.errors.LimitReachedError as error:
        raise ExpansionError(
            f"{location} is over a limit of the PDF reader ({one_line(error)}); "
            "save its text as a plain file"
        ) from None
    breaks = itertools.accumulate(len(page) + 1 for page in pages[:-1])
    return Extracted("\n".join(pages), _title(reader), tuple(breaks))


class _Extractor:
    """Extracts the text of pages. Content that pages share is charged to the budget at each use."""

    def __init__(self, budget: ExpansionBudget) -> None:
        self._budget = budget
        self._resources: Any = None  # of the page
        self._depth = 0  # in forms

    def page_text(self, page: pypdf.PageObject) -> str:
        self._resources, self._depth = page.get("/Resources"), 0
        with suppress(AttributeError):  # a page may have no content, or something else in its place
            self._budget.spend(len(page.get_contents().get_data()))  # type: ignore[union-attr]
        # Past its own limit on forms, pypdf would drop the rest of the page's text silently.
        with pypdf.apply_configuration(xform_maximum_invocations_per_extraction=sys.maxsize):
            text = page.extract_text(
                visitor_operand_before=self._before, visitor_operand_after=self._after
            )
        self._budget.spend(len(text))
        return _plain(text)

    def _before(self, operator: bytes, operands: list[Any], *_: object) -> None:
        if operator != b"Do":  # the operator that draws a form or an image
            self._budget.spend(_OPERATOR_BYTES)
            return
        is_form = self._depth > 0 or self._may_hold_text(operands)
        self._budget.spend(_FORM_BYTES if is_form else _OPERATOR_BYTES)
        self._depth += 1

    def _after(self, operator: bytes, *_: object) -> None:
        if operator == b"Do":
            self._depth -= 1

    def _may_hold_text(self, operands: list[Any]) -> bool:
        """Return whether the object that is drawn may hold text.

        A form without any, such as a plot's marker, is relabelled as an image so that pypdf skips
        it.
        """
        try:
            drawn = self._resources["/XObject"][operands[0]]
            if drawn["/Subtype"] == "/Image":
                return False
            content = drawn.get_data()
        except (LookupError, TypeError, AttributeError, ValueError, pypdf.errors.PyPdfError):
            return True  # pypdf passes over a damaged form
        if any(mark in content for mark in (b"(", b"<", b"Do")):  # a string, or another form
            return True
        self._budget.spend(len(content))
        drawn[NameObject("/Subtype")] = NameObject("/Image")  # which pypdf does not parse
        return False


def _plain(text: str) -> str:
    """Spell glyphs as the letters that people type."""
    text = _GLYPH_FORMS.sub(lambda match: unicodedata.normalize("NFKC", match[0]), text)
    # A character map may name half of a surrogate pair.
    return text.encode(errors="replace").decode()


def _title(reader: pypdf.PdfReader) -> str | None:
    with suppress(Exception):  # damaged metadata is no reason to lose the text
        title = reader.metadata.title if reader.metadata else None
        if not title and reader.xmp_metadata and reader.xmp_metadata.dc_title:
            title = next(iter(reader.xmp_metadata.dc_title.values()))
        return clean_title(_plain(title or ""))
    return None
