"""The text that Word shows of a DOCX file: its body, its notes, and its headers and footers."""

import email
import io
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from retro.corpus.input_file import InputFile
from retro.corpus.readers import html
from retro.corpus.readers.docx_package import Package, Styles, attribute, is_on, linked, short_name
from retro.corpus.records import Extracted, UnreadableError, clean_title, require_fits

# ruff: noqa: RUF001

Attributes = dict[str, str]

MAX_DEPTH = 100_000

_PRIVATE_AREA = 0xF000  # which Word may add to a symbol font's codes
# Adobe's Symbol font, by the first code of each run. A space stands for a piece of a large sign.
_SYMBOL_RUNS = {
    0x20: " !∀#∃%&∋()∗+,−./0123456789:;<=>?",
    0x40: "≅ΑΒΧΔΕΦΓΗΙϑΚΛΜΝΟΠΘΡΣΤΥςΩΞΨΖ[∴]⊥_",
    0x60: " αβχδεφγηιϕκλμνοπθρστυϖωξψζ{|}∼",
    0xA0: "€ϒ′≤⁄∞ƒ♣♦♥♠↔←↑→↓°±″≥×∝∂•÷≠≡≈…  ↵",
    0xC0: "ℵℑℜ℘⊗⊕∅∩∪⊃⊇⊄⊂⊆∈∉∠∇®©™∏√⋅¬∧∨⇔⇐⇑⇒⇓",
    0xE0: "◊⟨®©™∑           ⟩∫",
}
_SYMBOL_FONT = {
    code: character
    for first, run in _SYMBOL_RUNS.items()
    for code, character in enumerate(run, start=first)
}

# Elements, by what they do to the text.
_TEXT = {"w:t", "m:t", "a:t"}
_PARAGRAPHS = {"w:p", "a:p"}
_RUNS = {"w:r", "m:r"}
_DELETED = {"w:del", "w:moveFrom"}
_CHARACTERS = {"w:tab": "\t", "w:ptab": "\t", "w:cr": "\n", "w:br": "\n", "w:noBreakHyphen": "-"}
_SET_APART = {"w:rt", "m:num", "m:den", "m:e", "m:sub", "m:sup"}
_NOTES = {"w:footnote", "w:endnote"}
_REFERENCES = {"w:footnoteReference": "footnotes", "w:endnoteReference": "endnotes"}
# Each element, with the child that holds its properties. The old properties of a tracked change
# are nested deeper, and so do not match.
_PROPERTIES = {
    *(("w:r", "w:rPr"), ("m:r", "w:rPr"), ("w:p", "w:pPr")),
    *(("w:tbl", "w:tblPr"), ("w:tr", "w:trPr"), ("w:tc", "w:tcPr")),
}
_HIDDEN_SHAPE = re.compile(r"visibility\s*:\s*hidden")

_COMPOUND_FILE = b"\xd0\xcf\x11\xe0"
_SPACE = re.compile(r"\s*")


def read(content: bytes, file: InputFile) -> Extracted:
    """Extract the text, title and page breaks of a DOCX file."""
    if content.startswith(_COMPOUND_FILE):
        raise UnreadableError(
            f"{file} needs a password, or is in the old .doc format; save it as a DOCX file "
            "without a password"
        )
    try:
        return _Reader(Package(content, str(file)), file).read()
    except RecursionError:
        raise UnreadableError(
            f"{file} is nested past the limit of {MAX_DEPTH:,} levels; save its text as a "
            "plain file"
        ) from None


class _Reader:
    """Joins the parts of one document: its body, then its notes, headers and footers."""

    def __init__(self, package: Package, file: InputFile) -> None:
        self._package, self._file = package, file
        self._package_links = package.links()
        main = linked(self._package_links, "officeDocument")
        if main is None:
            raise ValueError("it holds no document")
        self._main, self._links = main, package.links(main)
        self._styles = Styles(package, linked(self._links, "styles"))

    def read(self) -> Extracted:
        text, body = self._story(self._main)
        page_breaks = _page_starts(text, body.page_breaks)
        rest = (part.strip() for part in (*self._notes(body), *self._margins(body)))
        text = "\n".join([text, *filter(None, rest)])
        require_fits(len(text), str(self._file))
        return Extracted(text, self._title(), page_breaks)

    def _story(self, part: str, mends_fields: bool = False) -> tuple[str, "_Story"]:
        """Parse one part, and return its text and what the parser noted on the way."""
        links = self._package.links(part)

        def embedded_text(link: str) -> str:
            # Each is read once, and no other part can be, so that links cannot form a loop.
            kind, target = links.pop(link, ("", ""))
            if kind == "diagramData":
                return self._package.parse(target, _Story(self._styles, lambda _: "")).strip()
            if kind.lower() == "afchunk":
                return self._imported(target)
            return ""

        story = _Story(self._styles, embedded_text, mends_fields)
        text = self._package.parse(part, story)
        if story.has_open_field and not mends_fields:  # which has hidden all that follows it
            return self._story(part, mends_fields=True)
        return text, story

    def _imported(self, part: str) -> str:
        """Return the text of a file that Word merges into the document when it opens it."""
        content = self._package.read(part)
        if content.startswith(b"PK\3\4"):
            inner = Package(content, str(self._file), outer=self._package)
            return _Reader(inner, self._file).read().text
        if part.endswith((".mht", ".mhtml")):
            pages = email.message_from_bytes(content).walk()
            page = next(page for page in pages if page.get_content_type() == "text/html")
            content, part = page.get_payload(decode=True), "page.html"  # type: ignore[assignment]
            if charset := page.get_content_charset():
                content = content.decode(charset).encode("utf-8-sig")
        if part.endswith((".htm", ".html", ".xhtml")):
            return html.read(content, self._file).text
        if part.endswith(".txt"):
            return content.decode("utf-8-sig").replace("\r\n", "\n")
        raise UnreadableError(
            f"{self._file} imports {part}, which only Word can merge; open it there and save it"
        )

    def _notes(self, body: "_Story") -> Iterator[str]:
        """Yield the footnotes, then the endnotes, that visible text cites."""
        for kind in ("footnotes", "endnotes"):
            cited = [note for its_kind, note in dict.fromkeys(body.references) if its_kind == kind]
            if cited and (part := linked(self._links, kind)):
                text, story = self._story(part)
                yield from (text[story.notes[note]] for note in cited if note in story.notes)

    def _margins(self, body: "_Story") -> list[str]:
        """Return each different header and footer once."""
        has_even_pages = "even" in body.margins.values() and self._has_even_pages()
        parts = dict.fromkeys(
            self._links[link].part
            for link, pages in body.margins.items()
            if link in self._links and (pages != "even" or has_even_pages)
        )
        return list(dict.fromkeys(self._story(part)[0] for part in parts))

    def _has_even_pages(self) -> bool:
        part = linked(self._links, "settings")
        if not part:
            return False
        setting = self._package.parse(part).find("{*}evenAndOddHeaders")
        return setting is not None and is_on(setting.attrib)

    def _title(self) -> str | None:
        part = linked(self._package_links, "core-properties")
        if not part:
            return None
        return clean_title(self._package.parse(part).findtext("{*}title"))


class _PageBreak(NamedTuple):
    """A mark of a new page, at an offset in the text."""

    offset: int
    is_typed: bool  # two typed breaks make an empty page; other marks may repeat one break


@dataclass(slots=True)
class _Element:
    """An open element, with what it inherits from those around it."""

    name: str
    start: int = 0  # its offset in the text
    is_removed: bool = False  # with all that it holds
    table_style: str = ""
    paragraph_style: str = ""
    run_style: str = ""
    vanishes: bool | None = None  # hidden by the run itself, which overrules its styles
    starts_page: bool | None = None  # set on the paragraph itself, likewise
    row_breaks: int | None = None  # how many page breaks came before its table row
    repeats_breaks: bool = False  # an earlier cell of the row has marked the same ones
    has_row_above: bool = False  # on a table: it has had a row already
    runs_on: bool = False  # the mark that ends its last paragraph is deleted


class _Story:
    """Collects the text of one part, such as the body, as the target of an XML parser.

    The parser calls `start`, `data`, `end` and `close`. Text is kept whatever element wraps it,
    unless something hides it.
    """

    def __init__(
        self, styles: Styles, embedded_text: Callable[[str], str], mends_fields: bool = False
    ) -> None:
        self._styles, self._embedded_text = styles, embedded_text
        self._mends_fields = mends_fields  # by closing them with their paragraph
        self._open = [_Element(""), _Element("")]  # so that each element has a grandparent
        self._text = io.StringIO()
        self._last = "\n"  # the last character written
        self._fields: list[bool] = []  # for each open field, whether its result has begun
        self._open_instructions = 0
        self._chosen_entry: int | None = None  # of a drop-down list; it counts down to 0
        self._note = ""
        self._section_end: int | None = None
        self._section: dict[str, Attributes] = {}
        self._margins: dict[tuple[str, str], str] = {}  # which later sections inherit
        self.page_breaks: list[_PageBreak] = []
        self.notes: dict[str, slice] = {}  # where each is in the text
        self.references: list[tuple[str, str]] = []  # the kind and id of each note cited
        self.margins: dict[str, str] = {}  # links to headers and footers, and which pages have them

    @property
    def has_open_field(self) -> bool:
        return self._open_instructions > 0

    def start(self, tag: str, attributes: Attributes) -> None:
        name, parent, owner = short_name(tag), self._open[-1], self._open[-2]
        self._open.append(self._inherit(name, parent))
        if len(self._open) > MAX_DEPTH:
            raise RecursionError
        if (owner.name, parent.name) in _PROPERTIES:
            self._set_property(owner, name, attributes)
        elif parent.name == "w:sectPr" and owner.name != "w:sectPrChange":
            self._set_section(name, attributes)
        elif name == "w:fldChar":
            self._mark_field(attribute(attributes, "fldCharType"))
        elif (owner.name, parent.name) == ("w:pPr", "w:rPr") and name in _DELETED:
            container = self._open[-5]  # then come w:p, w:pPr, w:rPr and this element
            container.runs_on = True
        elif name in ("docPr", "cNvPr") and is_on(attributes, "hidden", default="0"):
            self._hide_drawing()
        elif _HIDDEN_SHAPE.search(attributes.get("style", "")):
            self._open[-1].is_removed = True
        elif name == "w:ddList" or parent.name == "w:ddList":
            self._read_list(name, attribute(attributes, "val"))
        elif name in _NOTES:
            self._note = attribute(attributes, "id")
        elif self._is_shown(self._open[-1]):
            self._show(name, attributes, parent)

    def data(self, text: str) -> None:
        element = self._open[-1]
        if element.name in _TEXT and self._is_shown(element):
            self._write(text)

    def end(self, tag: str) -> None:
        element = self._open.pop()
        if element.name in _NOTES:
            self.notes[self._note] = slice(element.start, self._text.tell())
        elif element.is_removed:
            return
        elif element.name in _PARAGRAPHS:
            self._end_paragraph(element)
        elif element.name in _SET_APART:
            self._separate(" ")
        elif element.name == "w:sectPr" and self._open[-1].name == "w:body":
            self._end_section()

    def close(self) -> str:
        return self._text.getvalue().removesuffix("\n")

    def _inherit(self, name: str, parent: _Element) -> _Element:
        """Build a newly opened element, with the state that it inherits from `parent`."""
        element = _Element(name, self._text.tell())
        # Word saves a text box twice, for programs that know one form of it or the other.
        is_copy = parent.name == "mc:AlternateContent" and element.start > parent.start
        is_in_hidden_run = parent.name in _RUNS and name != "w:rPr" and self._is_hidden(parent)
        element.is_removed = parent.is_removed or name in _DELETED or is_copy or is_in_hidden_run
        if name not in ("w:tbl", "w:txbxContent"):
            element.table_style = parent.table_style
        if name == "w:p":
            element.paragraph_style = self._styles.default_paragraph
        else:
            element.paragraph_style = parent.paragraph_style
        element.repeats_breaks = parent.repeats_breaks
        if name == "w:tr":
            element.row_breaks = len(self.page_breaks)
            element.has_row_above, parent.has_row_above = parent.has_row_above, True
        elif name == "w:tc" and parent.row_breaks is not None:
            element.has_row_above = parent.has_row_above
            element.repeats_breaks |= len(self.page_breaks) > parent.row_breaks
        return element

    def _is_hidden(self, run: _Element) -> bool:
        """Return whether a run is hidden. Each of its styles may reverse the default."""
        if run.vanishes is not None:
            return run.vanishes
        hides = self._styles.hides
        styles = (run.table_style, run.paragraph_style, run.run_style)
        reversals = sum(hides[style] != hides.default for style in styles)
        return hides.default != (reversals % 2 == 1)

    def _is_shown(self, element: _Element) -> bool:
        return not (element.is_removed or self._open_instructions)

    def _set_property(self, owner: _Element, name: str, attributes: Attributes) -> None:
        match name:
            case "w:tblStyle":
                owner.table_style = attribute(attributes, "val")
            case "w:pStyle":
                owner.paragraph_style = attribute(attributes, "val")
            case "w:rStyle":
                owner.run_style = attribute(attributes, "val")
            case "w:vanish":
                owner.vanishes = is_on(attributes)
            case "w:pageBreakBefore":
                owner.starts_page = is_on(attributes)
            case "w:sectPr":
                self._section[name] = attributes
            case "w:del" | "w:cellDel" | "w:hidden" if owner.name in ("w:tr", "w:tc"):
                owner.is_removed |= is_on(attributes)
            case "w:vMerge" if owner.has_row_above:  # the cell above covers this one
                owner.is_removed |= attribute(attributes, "val") != "restart"

    def _hide_drawing(self) -> None:
        """Remove the shape that the innermost element describes, and its copy for old programs."""
        self._open[-2].is_removed = True
        for element in self._open[-5:]:
            element.is_removed |= element.name == "mc:AlternateContent"

    def _read_list(self, name: str, value: str) -> None:
        """Write the chosen entry of a drop-down field, which stores no result."""
        if name == "w:ddList":
            self._chosen_entry = None
        elif name == "w:listEntry":
            if not (self._chosen_entry or self._open[-1].is_removed):
                self._write(value)
            self._chosen_entry = (self._chosen_entry or 0) - 1
        elif value.isdecimal() and (name == "w:result" or self._chosen_entry is None):
            self._chosen_entry = int(value)

    def _mark_field(self, mark: str) -> None:
        """Follow a field, whose instruction is not shown and may hold other fields' results."""
        if mark == "begin":
            is_removed = self._open[-1].is_removed
            self._fields.append(is_removed)
            if not is_removed:
                self._open_instructions += 1
        elif self._fields:
            if not self._fields.pop():
                self._open_instructions -= 1
            if mark == "separate":
                self._fields.append(True)

    def _show(self, name: str, attributes: Attributes, parent: _Element) -> None:
        """Write what a visible element stands for, such as a tab, a symbol or a page break."""
        if name in _CHARACTERS and parent.name != "w:tabs":
            self._write(_CHARACTERS[name])
            if attribute(attributes, "type") == "page":
                self.page_breaks.append(_PageBreak(self._text.tell(), is_typed=True))
        elif name in _PARAGRAPHS or name == "a:br":
            if not parent.runs_on:
                self._separate("\n")  # a text box stands in the middle of another paragraph
            parent.runs_on = False
            self._open[-1].start = self._text.tell()
        elif name in _SET_APART:
            self._separate(" ")
        elif name == "w:sym":
            self._write(_symbol(attribute(attributes, "font"), attribute(attributes, "char")))
        elif name == "textpath" and "string" in attributes:  # WordArt
            self._separate("\n")
            self._write(attributes["string"] + "\n")
        elif name == "w:lastRenderedPageBreak" and not parent.repeats_breaks:
            self.page_breaks.append(_PageBreak(self._text.tell(), is_typed=False))
        elif name in _REFERENCES:
            self.references.append((_REFERENCES[name], attribute(attributes, "id")))
        elif name in ("w:altChunk", "relIds"):  # another document, or a diagram
            link = attribute(attributes, "id" if name == "w:altChunk" else "dm")
            self._separate("\n")
            self._write(self._embedded_text(link))
            self._separate("\n")

    def _end_paragraph(self, paragraph: _Element) -> None:
        starts_page = paragraph.starts_page
        if starts_page is None:
            starts_page = self._styles.starts_page[paragraph.paragraph_style]
        if starts_page:
            self.page_breaks.append(_PageBreak(paragraph.start, is_typed=False))
        is_empty = self._text.tell() == paragraph.start
        if (is_empty or self._last != "\n") and not self._open[-1].runs_on:
            self._write("\n")
        if self._mends_fields:
            self._fields, self._open_instructions = [], 0
        if "w:sectPr" in self._section:
            self._end_section()

    def _set_section(self, name: str, attributes: Attributes) -> None:
        if name in ("w:headerReference", "w:footerReference"):
            self._margins[name, attribute(attributes, "type")] = attribute(attributes, "id")
        else:
            self._section[name] = attributes

    def _end_section(self) -> None:
        """Record a section's page break and headers, which Word stores at the section's end."""
        kind = attribute(self._section.get("w:type", {}), "val")
        if self._section_end is not None and kind not in ("continuous", "nextColumn"):
            self.page_breaks.append(_PageBreak(self._section_end, is_typed=False))
        has_title_page = "w:titlePg" in self._section and is_on(self._section["w:titlePg"])
        page_kinds = ["default", "even"]
        if has_title_page:
            page_kinds.insert(0, "first")
        for name in ("w:headerReference", "w:footerReference"):
            for pages in page_kinds:
                if link := self._margins.get((name, pages)):
                    self.margins.setdefault(link, pages)
        self._section_end, self._section = self._text.tell(), {}

    def _write(self, text: str) -> None:
        if text:
            self._text.write(text)
            self._last = text[-1]

    def _separate(self, separator: str) -> None:
        """Write `separator`, unless the text already ends with it or with a line."""
        if self._last not in (separator, "\n"):
            self._write(separator)


def _symbol(font: str, code: str) -> str:
    """Return the character for a hexadecimal code, or a space if only its own font knows it."""
    try:
        character = chr(int(code, 16))
    except ValueError:
        return " "
    if font == "Symbol":
        character = _SYMBOL_FONT.get(ord(character) % _PRIVATE_AREA, character)
    return character if character.isprintable() else " "


def _page_starts(text: str, breaks: list[_PageBreak]) -> tuple[int, ...]:
    """Return where each later page's text begins. Marks with no text between them are one break."""
    typed: Counter[int] = Counter()
    first = start = _after_space(text, 0)
    for offset, is_typed in sorted(breaks):
        start = _after_space(text, max(offset, start))
        if is_typed:
            typed[start] += 1
        elif start > first:
            typed.setdefault(start, 0)
    return tuple(start for start, count in typed.items() for _ in range(max(count, 1)))


def _after_space(text: str, offset: int) -> int:
    space = _SPACE.match(text, offset)
    assert space, "the pattern matches an empty string too"
    return space.end()
