"""The classes and ids that a page's own style sheets hide for good.

Menus and tabs are hidden only until another rule or a script shows them. So wherever that may
happen, the text is read. Only rules for one class or id count, as matching all rules with all
elements takes quadratic time.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, field

import turbohtml
from turbohtml import TokenType
from turbohtml.cssom import StyleSheet

_PLAIN_SELECTOR = re.compile(r"(\w*)([.#][\w-]+)?")
_SHOWING = re.compile(r"display\s*+:\s*+(?!none)|@import", flags=re.IGNORECASE)
_WORD = re.compile(r"[\w-]+")
_SHEET = re.compile("<style", flags=re.IGNORECASE)


@dataclass
class _Code:
    sheets: list[str] = field(default_factory=list)
    conditional_sheets: list[str] = field(default_factory=list)
    scripts: list[str] = field(default_factory=list)


class Sheets:
    def __init__(self, markup: str) -> None:
        self._hidden: set[tuple[str, str]] = set()  # a tag or "", and a name such as ".note"
        self._shown: set[str] = set()
        code = _code_in(markup) if _SHEET.search(markup) else _Code()
        css = "\n".join(code.sheets)
        # The parser leaves out @media rules, so what may show something is counted in the text.
        unexplained = len(_SHOWING.findall("\n".join([css, *code.conditional_sheets])))
        for rule in StyleSheet(css).rules:
            display = (rule.style.get("display") or "").lower()
            plain = [_PLAIN_SELECTOR.fullmatch(x.strip()) for x in rule.selector_text.split(",")]
            named = [(x[1].lower(), x[2]) for x in plain if x and x[2]]
            if display == "none":
                self._hidden.update(named)
            elif display and all(plain):
                self._shown.update(name for _, name in named)
                unexplained -= 1
        if unexplained > 0:
            self._hidden.clear()
        words = set(_WORD.findall("\n".join(code.scripts))) if self._hidden else set()
        self._shown.update(name for _, name in self._hidden if name[1:] in words)

    def hide(self, tag: str, attributes: Callable[[str], str | None]) -> bool:
        """Return whether they hide the element."""
        if not self._hidden or tag in ("html", "body"):
            return False
        names = [f".{name}" for name in (attributes("class") or "").split()]
        names.append(f"#{attributes('id') or ''}")
        is_named = any((kind, name) in self._hidden for kind in ("", tag) for name in names)
        return is_named and self._shown.isdisjoint(names)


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
