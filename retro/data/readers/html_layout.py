"""Which parts of an HTML page are visible, and what separates them."""

import functools
import io
import re
from collections import Counter
from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple

from turbohtml.cssom import StyleDeclaration

from retro.data.readers.extracted import Extracted, clean_title
from retro.data.readers.html_sheets import Sheets

Attributes = Callable[[str], str | None]  # gives an attribute's value by its name


class _Gap(IntEnum):
    """What separates two pieces of text. Where several gaps meet, the widest stands."""

    NONE = 0
    SPACE = 1
    CELL = 2
    LINE = 3
    PARAGRAPH = 4


_SEPARATORS = ("", " ", "\t", "\n", "\n\n")
_TAGS_BY_GAP = {
    _Gap.SPACE: "audio button canvas embed iframe img input marquee math meter mtd object "
    "progress rt select svg text textarea video",
    _Gap.CELL: "td th",
    _Gap.LINE: "address article aside br caption center dd details dialog dir div dl dt fieldset "
    "figcaption figure footer foreignobject form header hgroup hr legend li main menu nav ol "
    "optgroup option search section summary table tbody tfoot thead tr ul",
    _Gap.PARAGRAPH: "blockquote h1 h2 h3 h4 h5 h6 listing p plaintext pre xmp",
}
_GAPS = {tag: gap for gap, tags in _TAGS_BY_GAP.items() for tag in tags.split()}
_CONTENT_NOT_SHOWN = {
    *("annotation", "annotation-xml", "audio", "canvas", "datalist", "iframe", "meter", "noembed"),
    *("noframes", "noscript", "progress", "rp", "script", "style", "title", "video"),
}
_NOT_SHOWN_IN_SVG = {"defs", "desc", "metadata"}
# The parts of these formulas stand above or below each other.
_STACKED = {"mfrac", "mover", "mroot", "msub", "msubsup", "msup", "munder", "munderover"}
_POPOVERS = ("", "auto", "hint", "manual")  # older libraries give the attribute other meanings
_PREFORMATTED = {"listing", "plaintext", "pre", "textarea", "xmp"}
_SPACES = re.compile(r"[ \t\n\r\f\xa0]+")


class _Box(NamedTuple):
    """An open element."""

    tag: str = ""
    gap: _Gap = _Gap.NONE  # before and after it
    is_removed: bool = False  # with all that it holds
    is_invisible: bool = False  # which a descendant may undo
    keeps_spaces: bool = False
    splits_children: bool = False
    floats_left: bool = False


class _Style(NamedTuple):
    display: str = ""
    visibility: str = ""
    white_space: str = ""
    content_visibility: str = ""
    position: str = ""
    float: str = ""

    @property
    def leaves_its_line(self) -> bool:
        return self.position in ("absolute", "fixed") or self.float in ("left", "right")


class Layout:
    """Takes a page's elements and texts in order, and keeps the visible text."""

    def __init__(self, sheets: Sheets) -> None:
        self._sheets = sheets
        self._boxes = [_Box()]
        self._open_tags: Counter[str] = Counter()
        self._text = io.StringIO()
        self._gap = _Gap.NONE
        self._title: str | None = None
        self._is_initial = False  # the last text was one letter

    @property
    def depth(self) -> int:
        return len(self._boxes)

    @property
    def tag(self) -> str:
        """Return the tag of the innermost open element."""
        return self._boxes[-1].tag

    def is_inside(self, tag: str) -> bool:
        return self._open_tags[tag] > 0

    def open(self, tag: str, attributes: Attributes) -> None:
        box = self._box(tag.lower(), attributes)
        if self.tag == "switch" and self.is_inside("svg") and not box.is_removed:  # shows one child
            self._boxes[-1] = self._boxes[-1]._replace(is_removed=True)
        self._boxes.append(box)
        self._open_tags[box.tag] += 1
        is_second_break = box.tag == "br" and box.gap and self._gap >= _Gap.LINE
        self._gap = _Gap.PARAGRAPH if is_second_break else max(self._gap, box.gap)

    def close(self) -> None:
        box = self._boxes.pop()
        self._open_tags[box.tag] -= 1
        if not (box.floats_left and self._is_initial):  # a drop cap belongs to its word
            self._gap = max(self._gap, box.gap)

    def write(self, text: str) -> None:
        box = self._boxes[-1]
        if box.tag == "title" and not self.is_inside("svg"):
            self._title = self._title or clean_title(text)
        if box.is_removed:
            return
        text = " " if box.is_invisible else text.replace("\N{SOFT HYPHEN}", "")
        if box.keeps_spaces:
            self._put(text)
            return
        text = _SPACES.sub(" ", text)
        if text.startswith(" "):
            self._gap = max(self._gap, _Gap.SPACE)
        self._put(text.strip(" "))
        if text.endswith(" "):
            self._gap = max(self._gap, _Gap.SPACE)

    def finish(self) -> Extracted:
        return Extracted(self._text.getvalue(), self._title)

    def _put(self, text: str) -> None:
        if text:
            self._text.write(_SEPARATORS[self._gap] + text if self._text.tell() else text)
            self._gap, self._is_initial = _Gap.NONE, len(text) == 1 and text.isupper()

    def _box(self, tag: str, attributes: Attributes) -> _Box:
        parent, style = self._boxes[-1], _parse_style(attributes("style"))
        is_in_svg = tag == "svg" or self.is_inside("svg")
        if is_in_svg:  # where attributes may stand for styles
            style = style._replace(
                display=style.display or attributes("display") or "",
                visibility=style.visibility or attributes("visibility") or "",
            )
        is_hidden = style.display == "none"
        if not style.display:
            is_hidden = _is_hidden(tag, attributes) or self._sheets.hide(tag, attributes)
        if parent.is_removed or is_hidden or (tag in _NOT_SHOWN_IN_SVG and is_in_svg):
            return _Box(tag, is_removed=True)
        gap = _Gap.SPACE if parent.tag in _STACKED else _GAPS.get(tag, _Gap.NONE)
        is_inline = style.display in ("", "inline", "contents") and not style.leaves_its_line
        if parent.splits_children or not is_inline:
            gap = gap or (_Gap.SPACE if style.display.startswith("inline") else _Gap.LINE)
        is_invisible = parent.is_invisible
        if style.visibility in ("visible", "hidden", "collapse"):
            is_invisible = style.visibility != "visible"
        keeps_spaces = parent.keeps_spaces or tag in _PREFORMATTED
        if style.white_space:
            keeps_spaces = style.white_space.startswith(("pre", "break-spaces"))
        # A template with a shadow root is how a server sends a web component's visible content.
        is_inert = tag == "template" and not attributes("shadowrootmode")
        return _Box(
            tag,
            gap,
            is_removed=is_inert
            or tag in _CONTENT_NOT_SHOWN
            or style.content_visibility == "hidden",
            is_invisible=is_invisible,
            keeps_spaces=keeps_spaces,
            splits_children=style.display.endswith(("flex", "grid")),
            floats_left=style.float == "left" and tag not in _GAPS,
        )


def _is_hidden(tag: str, attributes: Attributes) -> bool:
    """Return whether the element is not displayed unless its style says otherwise."""
    if tag == "dialog" and attributes("open") is None:
        return True
    if tag == "input" and attributes("type") == "hidden":
        return True
    return attributes("hidden") is not None or attributes("popover") in _POPOVERS


@functools.lru_cache(maxsize=64)
def _parse_style(style: str | None) -> _Style:
    if not style:
        return _Style()
    declared = StyleDeclaration.parse(style)
    names = (name.replace("_", "-") for name in _Style._fields)
    return _Style(*((declared.get(name) or "").lower() for name in names))
