"""The text that Word shows of a DOCX file: its body, its notes, and its headers and footers."""

import email
import re
from collections import Counter
from collections.abc import Iterator

from retro.data.readers import html
from retro.data.readers.docx_package import Package, Styles, is_on, linked
from retro.data.readers.docx_story import MAX_DEPTH, PageBreak, Story
from retro.data.readers.extracted import Extracted, clean_title
from retro.data.records import UnreadableError, require_fits
from retro.data.source import Source

_COMPOUND_FILE = b"\xd0\xcf\x11\xe0"
_SPACE = re.compile(r"\s*")


def read(content: bytes, source: Source) -> Extracted:
    if content.startswith(_COMPOUND_FILE):
        raise UnreadableError(
            f"{source} needs a password, or is in the old .doc format; save it as a DOCX file "
            "without a password"
        )
    try:
        return _Reader(Package(content, str(source)), source).read()
    except RecursionError:
        raise UnreadableError(
            f"{source} is nested past the limit of {MAX_DEPTH:,} levels; save its text as a "
            "plain file"
        ) from None


class _Reader:
    def __init__(self, package: Package, source: Source) -> None:
        self._package, self._source = package, source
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
        require_fits(len(text), str(self._source))
        return Extracted(text, self._title(), page_breaks)

    def _story(self, part: str, mends_fields: bool = False) -> tuple[str, Story]:
        links = self._package.links(part)

        def embedded_text(link: str) -> str:
            # Each is read once, and no other part can be, so that links cannot form a loop.
            kind, target = links.pop(link, ("", ""))
            if kind == "diagramData":
                return self._package.parse(target, Story(self._styles, lambda _: "")).strip()
            return self._imported(target) if kind.lower() == "afchunk" else ""

        story = Story(self._styles, embedded_text, mends_fields)
        text = self._package.parse(part, story)
        if story.has_open_field and not mends_fields:  # which has hidden all that follows it
            return self._story(part, mends_fields=True)
        return text, story

    def _imported(self, part: str) -> str:
        """Return the text of a file that Word merges into the document when it opens it."""
        content = self._package.read(part)
        if content.startswith(b"PK\3\4"):
            inner = Package(content, str(self._source), outer=self._package)
            return _Reader(inner, self._source).read().text
        if part.endswith((".mht", ".mhtml")):
            pages = email.message_from_bytes(content).walk()
            page = next(page for page in pages if page.get_content_type() == "text/html")
            content, part = page.get_payload(decode=True), "page.html"  # type: ignore[assignment]
            if charset := page.get_content_charset():
                content = content.decode(charset).encode("utf-8-sig")
        if part.endswith((".htm", ".html", ".xhtml")):
            return html.read(content, self._source).text
        if part.endswith(".txt"):
            return content.decode("utf-8-sig").replace("\r\n", "\n")
        raise UnreadableError(
            f"{self._source} imports {part}, which only Word can merge; open it there and save it"
        )

    def _notes(self, body: Story) -> Iterator[str]:
        """Yield the footnotes, then the endnotes, that visible text cites."""
        for kind in ("footnotes", "endnotes"):
            cited = [note for its_kind, note in dict.fromkeys(body.references) if its_kind == kind]
            if cited and (part := linked(self._links, kind)):
                text, story = self._story(part)
                yield from (text[story.notes[note]] for note in cited if note in story.notes)

    def _margins(self, body: Story) -> list[str]:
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
        setting = self._package.parse(part).find("{*}evenAndOddHeaders") if part else None
        return setting is not None and is_on(setting.attrib)

    def _title(self) -> str | None:
        part = linked(self._package_links, "core-properties")
        return clean_title(self._package.parse(part).findtext("{*}title")) if part else None


def _page_starts(text: str, breaks: list[PageBreak]) -> tuple[int, ...]:
    """Return where each later page's text begins. Marks with no text between them are one break."""
    typed: Counter[int] = Counter()
    first = start = _after_space(text, 0)
    for offset, is_typed in sorted(breaks):
        start = _after_space(text, max(offset, start))
        if is_typed or start > first:
            typed[start] += is_typed
    return tuple(start for start, count in typed.items() for _ in range(max(count, 1)))


def _after_space(text: str, offset: int) -> int:
    space = _SPACE.match(text, offset)
    assert space, "it may be empty"
    return space.end()
