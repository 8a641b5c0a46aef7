"""The parts of a DOCX file, the links between them, and its styles."""

import functools
import io
import posixpath
import zipfile
from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import unquote
from xml.etree import ElementTree

from retro.corpus.records import ExpansionBudget, require_fits

_ALLOWANCE = 1 << 25  # bytes that any file may unpack to, however small it is
# Each vocabulary has a transitional namespace and a strict one.
_PREFIXES = {
    "http://schemas.openxmlformats.org/wordprocessingml/2006/main": "w",
    "http://purl.oclc.org/ooxml/wordprocessingml/main": "w",
    "http://schemas.openxmlformats.org/officeDocument/2006/math": "m",
    "http://purl.oclc.org/ooxml/officeDocument/math": "m",
    "http://schemas.openxmlformats.org/drawingml/2006/main": "a",
    "http://purl.oclc.org/ooxml/drawingml/main": "a",
    "http://schemas.openxmlformats.org/markup-compatibility/2006": "mc",
}


@functools.lru_cache(maxsize=1024)
def short_name(name: str) -> str:
    """Return an element's name as in `w:p`, or bare if its vocabulary is another."""
    namespace, _, local = name.removeprefix("{").rpartition("}")
    if namespace in _PREFIXES:
        return f"{_PREFIXES[namespace]}:{local}"
    return local


def attribute(attributes: Mapping[str, str], name: str, default: str = "") -> str:
    """Return the attribute of that name in any namespace."""
    for key, value in attributes.items():
        if key.rpartition("}")[2] == name:
            return value
    return default


def is_on(attributes: Mapping[str, str], name: str = "val", default: str = "1") -> bool:
    """Return the value of an on/off attribute."""
    return attribute(attributes, name, default).lower() not in ("0", "false", "off")


class Link(NamedTuple):
    """A relationship from one part to another."""

    kind: str  # the end of its type, such as "styles"
    part: str


class Package:
    """A zip archive of parts, each of which is measured before it is unpacked."""

    def __init__(self, content: bytes, location: str, outer: "Package | None" = None) -> None:
        self._archive, self._location = zipfile.ZipFile(io.BytesIO(content)), location
        self._budget: ExpansionBudget = ExpansionBudget(location, len(content), _ALLOWANCE)
        if outer:  # a document inside another shares its budget
            self._budget = outer._budget
        self._members = {
            unquote(member.filename).replace("\\", "/").lstrip("/").lower(): member
            for member in self._archive.infolist()
        }

    def read(self, part: str) -> bytes:
        """Return a part's bytes, which count against the file's budget."""
        member = self._members[part]
        require_fits(member.file_size, self._location)
        self._budget.spend(member.file_size)
        with self._archive.open(member) as file:
            return file.read(member.file_size)  # no more than it declares

    def parse(self, part: str, target: Any = None) -> Any:
        """Return the part's tree, or send its elements to `target`."""
        content = self.read(part)
        if b"<!ENTITY" in content:  # which Word forbids too
            raise ValueError(f"{part} declares XML entities")
        return ElementTree.fromstring(content, ElementTree.XMLParser(target=target))

    def links(self, part: str = "") -> dict[str, Link]:
        """Return the links from a part, or from the package, to parts that exist, by their ids."""
        folder, name = posixpath.split(part)
        listing = posixpath.join(folder, "_rels", f"{name}.rels")
        if listing not in self._members:
            return {}
        links = {}
        for link in self.parse(listing):
            path = posixpath.join("/", folder, unquote(link.get("Target", "")).replace("\\", "/"))
            target = posixpath.normpath(path).lstrip("/").lower()
            if target in self._members:
                links[link.get("Id")] = Link(link.get("Type", "").rpartition("/")[2], target)
        return links


def linked(links: Mapping[str, Link], kind: str) -> str | None:
    """Return the first part of that kind."""
    return next((link.part for link in links.values() if link.kind == kind), None)


class _StyleFlag:
    """An on/off property, such as hidden text, by style. A style may inherit it from another."""

    def __init__(self, styles: ElementTree.Element, path: str) -> None:
        self._settings: dict[str, bool] = {}
        self._parents: dict[str, str] = {}
        for style in styles.iterfind("{*}style"):
            name = attribute(style.attrib, "styleId")
            if (setting := style.find(path)) is not None:
                self._settings[name] = is_on(setting.attrib)
            elif (parent := style.find("{*}basedOn")) is not None:
                self._parents[name] = attribute(parent.attrib, "val")
        default = styles.find(f"{{*}}docDefaults/*/{path}")
        self.default = default is not None and is_on(default.attrib)

    def __getitem__(self, style: str) -> bool:
        heirs = []
        while style in self._parents:
            heirs.append(style)
            style = self._parents.pop(style)  # so no chain is followed twice, and a loop ends
        setting = self._settings.get(style, self.default)
        self._settings.update(dict.fromkeys(heirs, setting))
        return setting


class Styles:
    """What a document's styles say about hidden text and page breaks."""

    def __init__(self, package: Package, part: str | None) -> None:
        styles = package.parse(part) if part else ElementTree.Element("styles")
        self.hides = _StyleFlag(styles, "{*}rPr/{*}vanish")
        self.starts_page = _StyleFlag(styles, "{*}pPr/{*}pageBreakBefore")
        self.default_paragraph = ""
        for style in styles.iterfind("{*}style"):
            is_default = is_on(style.attrib, "default", default="0")
            if is_default and attribute(style.attrib, "type") == "paragraph":
                self.default_paragraph = attribute(style.attrib, "styleId")
