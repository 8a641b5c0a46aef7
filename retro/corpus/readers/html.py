"""The text that a browser shows of an HTML page."""

import codecs
import functools
import html
import io
import re
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

import turbohtml
import turbohtml.detect  # registers the decoders that browsers use, as the codecs whatwg-*
from turbohtml import Element, Node, Text, TokenType
from turbohtml.cssom import StyleDeclaration, StyleSheet

from retro.corpus.input_file import InputFile
from retro.corpus.records import (
    MAX_EXPANSION,
    Extracted,
    UndecodableError,
    clean_title,
    without_nul,
)

_PLAIN_SELECTOR = re.compile(r"(\w*)([.#][\w-]+)?")
_SHOWING = re.compile(r"display\s*+:\s*+(?!none)|@import", flags=re.IGNORECASE)
_WORD = re.compile(r"[\w-]+")
_SHEET = re.compile("<style", flags=re.IGNORECASE)

Attributes = Callable[[str], str | None]  # gives an attribute's value by its name

# The parser stops nesting at 512 levels, as browsers do, and then loses where elements end.
_MAX_TREE_DEPTH = 500
_VOID = {
    *("area", "base", "basefont", "bgsound", "br", "col", "embed", "frame", "hr", "img", "input"),
    *("keygen", "link", "meta", "param", "source", "track", "wbr"),
}
_ROW_GROUPS = frozenset({"tbody", "tfoot", "thead"})
# Elements whose end tag may be left out, and the start tags that then end them.
_ENDED_BY = {
    "p": {
        *("blockquote", "dd", "div", "dl", "dt", "h1", "h2", "h3", "h4", "h5", "h6", "hr", "li"),
        *("ol", "p", "pre", "section", "table", "td", "th", "tr", "ul", "address", "article"),
        *("aside", "center", "details", "fieldset", "figure", "footer", "form", "header", "main"),
        *("nav", *_ROW_GROUPS),
    },
    "a": {"a"},
    "li": {"li"},
    "option": {"option", "optgroup"},
    "tr": {"tr", *_ROW_GROUPS},
    **dict.fromkeys(_ROW_GROUPS, _ROW_GROUPS),
    **dict.fromkeys(("td", "th"), frozenset({"td", "th", "tr", *_ROW_GROUPS})),
    **dict.fromkeys(("dt", "dd"), frozenset({"dt", "dd"})),
    **dict.fromkeys(("rt", "rp"), frozenset({"rt", "rp"})),
}
_HEAD_BYTES = 1 << 17  # in which a page may declare its encoding
_BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_XML_ENCODING = re.compile(rb"""<\?xml[^>]{0,80}encoding=["']([\w.:-]+)""")
_XML_ONLY = re.compile(r"<!\[CDATA\[(.*?)(?:\]\]>|\Z)|<([\w:-]++)([^<>]*)/>", flags=re.DOTALL)


def read(content: bytes, file: InputFile) -> Extracted:
    """Extract a page's visible text and its title."""
    try:
        markup = _decoded(content, file.encoding)
        without_nul(markup[:4096])
    except UnicodeError as error:
        cause = getattr(error, "reason", error)
        raise UndecodableError(str(file), file.encoding, cause) from None
    if file.suffix == ".xhtml" or markup.startswith("<?xml"):
        markup = _XML_ONLY.sub(_as_html, markup)
    sheets = _StyleSheets(markup)
    return _from_tree(markup, _TextLayout(sheets)) or _from_tags(markup, _TextLayout(sheets))


def _decoded(content: bytes, encoding: str) -> str:
    """Decode by a byte-order mark, the user's encoding, UTF-8 or the page's own, in that order."""
    name = codecs.lookup(encoding).name
    is_marked = content.startswith(_BYTE_ORDER_MARKS) and not name.startswith("utf-32")
    if name != "utf-8" and not is_marked:
        return content.decode(encoding).removeprefix("\ufeff")
    # Valid UTF-8 beats the declaration, which converters often leave as it was. The exception is
    # ISO-2022, whose escape codes are valid UTF-8 too.
    if b"\x1b$" not in content:
        with suppress(UnicodeError):
            return content.decode("utf-8-sig")
    page = turbohtml.parse(content[:_HEAD_BYTES], positions=False)
    declared = None
    if page.encoding_confidence == "certain":
        declared = page.encoding
    if not declared and (declaration := _XML_ENCODING.match(content)):
        with suppress(LookupError):
            declared = turbohtml.parse(b"", encoding=declaration[1].decode()).encoding
    if declared == "UTF-8":
        text = content.decode("utf-8-sig", "replace")
        if _is_mostly_right(text):
            return text
    if declared in (None, "UTF-8"):
        return content.decode("utf-8-sig")  # raises, since any other encoding would be a guess
    return content.decode(f"whatwg-{declared}").removeprefix("\ufeff")


def _is_mostly_right(text: str) -> bool:
    """Return whether `text` is UTF-8 with a few stray bytes, and not in another encoding."""
    beyond_ascii = len(text) - len(text.encode("ascii", "ignore"))
    return 2 * text.count("\ufffd") <= beyond_ascii


def _as_html(match: re.Match[str]) -> str:
    """Rewrite XHTML's CDATA and `<script/>`, which HTML takes for a comment and an open script."""
    text, tag, attributes = match.groups()
    if tag is None:
        return html.escape(text)
    if tag in _VOID:
        return match[0]
    return f"<{tag}{attributes}></{tag}>"


def _from_tree(markup: str, layout: "_TextLayout") -> Extracted | None:
    """Lay out the tree that the HTML standard builds. Return None if it is too costly."""
    if _leaves_many_open(markup):
        return None
    page = turbohtml.parse(
        markup, positions=False, scripting=True, allow_declarative_shadow_roots=False
    )
    style_characters = 0
    pending: list[Node | None] = [page]  # None closes an element
    while pending:
        node = pending.pop()
        if node is None:
            layout.close()
        elif isinstance(node, Text):
            layout.write(node.text)
        else:
            if isinstance(node, Element):
                # An unclosed <b> is opened again in each paragraph, with all of its style.
                style_characters += sum(len(node.attr(name) or "") for name in ("style", "class"))
                if layout.depth > _MAX_TREE_DEPTH or style_characters > MAX_EXPANSION * len(markup):
                    return None
                layout.open(node.tag, node.attr)
                pending.append(None)
            pending.extend(reversed(node.children))
    return layout.finish()


def _leaves_many_open(markup: str) -> bool:
    """Return whether the tags alone show a deep page, whose tree could take quadratic time."""
    unclosed: Counter[str | None] = Counter()
    for token in turbohtml.tokenize(markup, capture_attributes=False):
        tag = token.tag
        if tag is None or tag in _VOID or tag in _ENDED_BY or token.self_closing:
            continue
        if token.type == TokenType.START_TAG:
            unclosed[tag] += 1
        elif unclosed[tag] > 0:
            unclosed[tag] -= 1
        if unclosed[tag] > _MAX_TREE_DEPTH:
            return True
    return False


def _from_tags(markup: str, layout: "_TextLayout") -> Extracted:
    """Lay out a page of any depth, in which an element lasts until its end tag or its parent's."""
    for token in turbohtml.tokenize(markup):
        tag = token.tag or ""
        if token.type == TokenType.TEXT:
            layout.write((token.data or "").replace("\0", ""))
        elif token.type == TokenType.START_TAG:
            while tag in _ENDED_BY.get(layout.tag, ()):
                layout.close()
            layout.open(tag, token.attr)
            is_foreign = layout.is_inside("svg") or layout.is_inside("math")
            if tag in _VOID or (token.self_closing and is_foreign):
                layout.close()
        elif token.type == TokenType.END_TAG and layout.is_inside(tag):
            while layout.tag != tag:
                layout.close()
            layout.close()
        elif token.type == TokenType.END_TAG and tag in ("p", "br"):  # which stand for whole ones
            layout.open(tag, token.attr)
            layout.close()
    return layout.finish()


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
    """The CSS properties of an element that affect its text."""

    display: str = ""
    visibility: str = ""
    white_space: str = ""
    content_visibility: str = ""
    position: str = ""
    float: str = ""

    @property
    def leaves_its_line(self) -> bool:
        return self.position in ("absolute", "fixed") or self.float in ("left", "right")


class _TextLayout:
    """Collects the visible text, given a page's elements and texts in document order."""

    def __init__(self, sheets: "_StyleSheets") -> None:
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
        """The tag of the innermost open element."""
        return self._boxes[-1].tag

    def is_inside(self, tag: str) -> bool:
        return self._open_tags[tag] > 0

    def open(self, tag: str, attributes: Attributes) -> None:
        box = self._box(tag.lower(), attributes)
        if self.tag == "switch" and self.is_inside("svg") and not box.is_removed:  # shows one child
            self._boxes[-1] = self._boxes[-1]._replace(is_removed=True)
        self._boxes.append(box)
        self._open_tags[box.tag] += 1
        if box.tag == "br" and box.gap and self._gap >= _Gap.LINE:  # a second break in a row
            self._gap = _Gap.PARAGRAPH
        else:
            self._gap = max(self._gap, box.gap)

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
            if self._text.tell():
                self._text.write(_SEPARATORS[self._gap])
            self._text.write(text)
            self._gap, self._is_initial = _Gap.NONE, len(text) == 1 and text.isupper()

    def _box(self, tag: str, attributes: Attributes) -> _Box:
        """Work out how an element is displayed, from its tag, its style and its parent."""
        parent, style = self._boxes[-1], _parse_style(attributes("style"))
        is_in_svg = tag == "svg" or self.is_inside("svg")
        if is_in_svg:  # where attributes may stand for styles
            style = style._replace(
                display=style.display or attributes("display") or "",
                visibility=style.visibility or attributes("visibility") or "",
            )
        if style.display:
            is_hidden = style.display == "none"
        else:
            is_hidden = _is_hidden(tag, attributes) or self._sheets.hides(tag, attributes)
        if parent.is_removed or is_hidden or (tag in _NOT_SHOWN_IN_SVG and is_in_svg):
            return _Box(tag, is_removed=True)
        is_invisible = parent.is_invisible
        if style.visibility in ("visible", "hidden", "collapse"):
            is_invisible = style.visibility != "visible"
        keeps_spaces = parent.keeps_spaces or tag in _PREFORMATTED
        if style.white_space:
            keeps_spaces = style.white_space.startswith(("pre", "break-spaces"))
        # A template with a shadow root is how a server sends a web component's visible content.
        is_inert = tag == "template" and not attributes("shadowrootmode")
        hides_content = tag in _CONTENT_NOT_SHOWN or style.content_visibility == "hidden"
        return _Box(
            tag,
            _gap_around(tag, style, parent),
            is_removed=is_inert or hides_content,
            is_invisible=is_invisible,
            keeps_spaces=keeps_spaces,
            splits_children=style.display.endswith(("flex", "grid")),
            floats_left=style.float == "left" and tag not in _GAPS,
        )


def _gap_around(tag: str, style: _Style, parent: _Box) -> _Gap:
    if parent.tag in _STACKED:
        return _Gap.SPACE
    if tag in _GAPS:
        return _GAPS[tag]
    is_inline = style.display in ("", "inline", "contents") and not style.leaves_its_line
    if is_inline and not parent.splits_children:
        return _Gap.NONE
    if style.display.startswith("inline"):
        return _Gap.SPACE
    return _Gap.LINE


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


@dataclass
class _Code:
    """A page's own style sheets and scripts."""

    sheets: list[str] = field(default_factory=list)
    conditional_sheets: list[str] = field(default_factory=list)
    scripts: list[str] = field(default_factory=list)


class _StyleSheets:
    """The classes and ids that a page's own style sheets hide for good.

    Menus and tabs are hidden only until another rule or a script shows them. So wherever that may
    happen, the text is read. Only rules for one class or id count, as matching all rules with all
    elements takes quadratic time.
    """

    def __init__(self, markup: str) -> None:
        self._hidden_names: set[tuple[str, str]] = set()  # a tag or "", and a name such as ".note"
        self._shown_names: set[str] = set()
        code = _code_in(markup) if _SHEET.search(markup) else _Code()
        css = "\n".join(code.sheets)
        # The parser leaves out @media rules. So count in the raw text all that may show an element,
        # and hide nothing unless plain rules account for all of it.
        unexplained = len(_SHOWING.findall("\n".join([css, *code.conditional_sheets])))
        for rule in StyleSheet(css).rules:
            display = (rule.style.get("display") or "").lower()
            plain = [_PLAIN_SELECTOR.fullmatch(x.strip()) for x in rule.selector_text.split(",")]
            named = [(x[1].lower(), x[2]) for x in plain if x and x[2]]
            if display == "none":
                self._hidden_names.update(named)
            elif display and all(plain):
                self._shown_names.update(name for _, name in named)
                unexplained -= 1
        if unexplained > 0:
            self._hidden_names.clear()
        if not self._hidden_names:
            return
        script_names = set(_WORD.findall("\n".join(code.scripts)))
        self._shown_names.update(name for _, name in self._hidden_names if name[1:] in script_names)

    def hides(self, tag: str, attributes: Attributes) -> bool:
        """Return whether the style sheets hide an element."""
        if not self._hidden_names or tag in ("html", "body"):
            return False
        names = [f".{name}" for name in (attributes("class") or "").split()]
        names.append(f"#{attributes('id') or ''}")
        is_named = any((kind, name) in self._hidden_names for kind in ("", tag) for name in names)
        return is_named and self._shown_names.isdisjoint(names)


def _code_in(markup: str) -> _Code:
    """Return the page's code, or none if a linked file may show whatever that hides."""
    code, templates = _Code(), 0
    inside: list[str] | None = None
    for token in turbohtml.tokenize(markup):
        if token.type == TokenType.TEXT:
            if inside is not None:
                inside.append(token.data or "")
            continue
        inside, is_start = None, token.type == TokenType.START_TAG
        if token.tag == "template":
            templates += 1 if is_start else -1
        if not is_start:
            continue
        attributes = dict(token.attrs or ())
        code.scripts += [x or "" for name, x in attributes.items() if name.startswith("on")]
        if token.tag == "style":
            media = (attributes.get("media") or "all").strip().lower()
            is_always = media in ("all", "screen") and templates <= 0
            inside = code.sheets if is_always else code.conditional_sheets
        elif token.tag == "script":
            if "src" in attributes:
                return _Code()
            inside = code.scripts
        elif token.tag == "link" and "stylesheet" in (attributes.get("rel") or "").lower():
            return _Code()
    return code
