"""The text that a browser shows of an HTML page."""

import codecs
import html
import re
from collections import Counter
from contextlib import suppress

import turbohtml
import turbohtml.detect  # registers the decoders that browsers use, as the codecs whatwg-*
from turbohtml import Element, Node, Text, TokenType

from retro.data.readers.extracted import MAX_EXPANSION, Extracted
from retro.data.readers.html_layout import Layout
from retro.data.readers.html_sheets import Sheets
from retro.data.records import UndecodableError, without_nul
from retro.data.source import Source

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


def read(content: bytes, source: Source) -> Extracted:
    try:
        markup = _decoded(content, source.encoding)
        without_nul(markup[:4096])
    except UnicodeError as error:
        cause = getattr(error, "reason", error)
        raise UndecodableError(str(source), source.encoding, cause) from None
    if source.suffix == ".xhtml" or markup.startswith("<?xml"):
        markup = _XML_ONLY.sub(_as_html, markup)
    sheets = Sheets(markup)
    return _from_tree(markup, Layout(sheets)) or _from_tags(markup, Layout(sheets))


def _decoded(content: bytes, encoding: str) -> str:
    """Decode by the user's encoding, or else as UTF-8, or else as the page declares."""
    name = codecs.lookup(encoding).name
    is_marked = content.startswith(_BYTE_ORDER_MARKS) and not name.startswith("utf-32")
    if name != "utf-8" and not is_marked:
        return content.decode(encoding).removeprefix("\ufeff")
    # Converters often keep a page's old declaration. ISO-2022 is ASCII with escape codes.
    if b"\x1b$" not in content:
        with suppress(UnicodeError):
            return content.decode("utf-8-sig")
    page = turbohtml.parse(content[:_HEAD_BYTES], positions=False)
    declared = page.encoding if page.encoding_confidence == "certain" else None
    if not declared and (declaration := _XML_ENCODING.match(content)):
        with suppress(LookupError):
            declared = turbohtml.parse(b"", encoding=declaration[1].decode()).encoding
    if declared == "UTF-8" and _is_mostly_right(text := content.decode("utf-8-sig", "replace")):
        return text
    if declared in (None, "UTF-8"):
        return content.decode("utf-8-sig")  # raises, since any other encoding would be a guess
    return content.decode(f"whatwg-{declared}").removeprefix("\ufeff")


def _is_mostly_right(text: str) -> bool:
    """Tell UTF-8 with stray bytes, which browsers pass over, from a page that is mislabelled."""
    beyond_ascii = len(text) - len(text.encode("ascii", "ignore"))
    return 2 * text.count("\ufffd") <= beyond_ascii


def _as_html(match: re.Match[str]) -> str:
    """Rewrite XHTML's CDATA and `<script/>`, which HTML takes for a comment and an open script."""
    text, tag, attributes = match.groups()
    if tag is None:
        return html.escape(text)
    return match[0] if tag in _VOID else f"<{tag}{attributes}></{tag}>"


def _from_tree(markup: str, layout: Layout) -> Extracted | None:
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
    """Tell a deep page by its tags alone, since mending its nesting can take quadratic time."""
    unclosed: Counter[str | None] = Counter()
    for token in turbohtml.tokenize(markup, capture_attributes=False):
        tag = token.tag
        if tag is None or tag in _VOID or tag in _ENDED_BY or token.self_closing:
            continue
        unclosed[tag] = max(0, unclosed[tag] + (1 if token.type == TokenType.START_TAG else -1))
        if unclosed[tag] > _MAX_TREE_DEPTH:
            return True
    return False


def _from_tags(markup: str, layout: Layout) -> Extracted:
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
