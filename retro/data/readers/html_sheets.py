"""The classes and ids that a page's own style sheets hide for good.

Menus and tabs are hidden only until another rule or a script shows them, so they are still read.
Only rules for one class or id count, as matching all rules with all elements takes quadratic time.
"""

import re
from collections import Counter
from collections.abc import Callable

import turbohtml
from turbohtml import TokenType
from turbohtml.cssom import StyleSheet

_NAME = re.compile(r"[.#][\w-]+")
_SIMPLE_SELECTOR = re.compile(r"(\w*)([.#][\w-]+)")
_WORD = re.compile(r"[\w-]+")
_SHEET = re.compile("<style", flags=re.IGNORECASE)


class Sheets:
    def __init__(self, markup: str) -> None:
        self._hidden: set[tuple[str, str]] = set()  # a tag or "", and a name such as ".note"
        self._shown: set[str] = set()
        css, scripts = _code_in(markup) if _SHEET.search(markup) else ("", "")
        # The parser leaves out @media rules, so any mention that it does not explain may show.
        mentions = Counter(_NAME.findall(css))
        for rule in StyleSheet(css).rules:
            display = (rule.style.get("display") or "").lower()
            if display in ("", "none"):
                mentions.subtract(_NAME.findall(rule.selector_text))
            for selector in rule.selector_text.split(",") if display == "none" else ():
                if simple := _SIMPLE_SELECTOR.fullmatch(selector.strip()):
                    self._hidden.add((simple[1].lower(), simple[2]))
        if self._hidden:
            words = set(_WORD.findall(scripts))
            self._shown = set(+mentions) | {x for _, x in self._hidden if x[1:] in words}

    def hide(self, tag: str, attributes: Callable[[str], str | None]) -> bool:
        """Return whether they hide the element."""
        if not self._hidden or tag in ("html", "body"):
            return False
        names = [f".{name}" for name in (attributes("class") or "").split()]
        names.append(f"#{attributes('id') or ''}")
        is_named = any((kind, name) in self._hidden for kind in ("", tag) for name in names)
        return is_named and self._shown.isdisjoint(names)


def _code_in(markup: str) -> tuple[str, str]:
    """Return the page's style sheets for screens, and its scripts."""
    code: dict[str | None, list[str]] = {"style": [], "script": []}
    inside = None
    for token in turbohtml.tokenize(markup):
        if token.type == TokenType.TEXT and inside in code:
            code[inside].append(token.data or "")
        elif token.type == TokenType.START_TAG:
            media = (token.attr("media") or "all").strip().lower()
            inside = token.tag if media in ("all", "screen") else None
        else:
            inside = None
    return "\n".join(code["style"]), "\n".join(code["script"])
