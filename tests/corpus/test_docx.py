import itertools
import random

import pytest

from retro import RetroError
from retro.corpus.readers import docx as docx_reader
from retro.corpus.readers import docx_package
from tests.corpus.corpora import cost_of, document_of
from tests.corpus.word_files import (
    cell,
    docx,
    field,
    line,
    paragraph,
    row,
    run,
    style,
    table,
    text_box,
)

VANISH = "<w:vanish/>"
STYLES = (
    style("Secret", f"<w:rPr>{VANISH}</w:rPr>")
    + style("Heir", '<w:basedOn w:val="Secret"/>')
    + style("Shown", '<w:basedOn w:val="Heir"/><w:rPr><w:vanish w:val="0"/></w:rPr>')
    + style("Loop", '<w:basedOn w:val="Loop"/>')
    + style("Chapter", "<w:pPr><w:pageBreakBefore/></w:pPr>")
)
CONTROL = "<w:sdt><w:sdtPr/><w:sdtContent>{}</w:sdtContent></w:sdt>"
WRAPPERS = [
    CONTROL,
    '<w:hyperlink r:id="top">{}</w:hyperlink>',
    '<w:fldSimple w:instr="TITLE">{}</w:fldSimple>',
    field(field("", run("secret")), "{}"),
    *(f"<w:{x}>{{}}</w:{x}>" for x in ("ins", "moveTo", "smartTag", "customXml", "dir", "bdo")),
]
SHOWN = [
    "",
    '<w:vanish w:val="false"/>',
    '<w:rStyle w:val="Shown"/>',
    '<w:rStyle w:val="Loop"/>',
    '<w:rStyle w:val="Secret"/><w:vanish w:val="0"/>',
    f"<w:rPrChange><w:rPr>{VANISH}</w:rPr></w:rPrChange>",
]
HIDDEN_RUNS = [
    run("secret", VANISH),
    run("secret", '<w:rStyle w:val="Heir"/>'),
    text_box(line("secret"), VANISH),
    f"<w:del>{run(content='<w:delText>secret</w:delText>')}{text_box(line('secret'))}</w:del>",
    f"<w:moveFrom>{run('secret')}</w:moveFrom>",
    run(content=f'<x:anchor><x:docPr hidden="1"/>{line("secret")}</x:anchor>'),
    run(content=f'<x:shape style="position:absolute;visibility:hidden">{line("secret")}</x:shape>'),
    text_box(line("secret")).replace("<w:drawing>", '<w:drawing><x:docPr hidden="1"/>'),
    '<w:del><w:r><w:fldChar w:fldCharType="begin"/></w:r></w:del>',
]
HIDDEN_BLOCKS = [
    line("secret", '<w:pStyle w:val="Heir"/>'),
    table(row(cell(line("secret")), "<w:del/>")),
    table(row(cell(line(""))) + row(cell(line("secret"), "<w:vMerge/>"))),
    table(row(cell(line("secret"))), '<w:tblStyle w:val="Secret"/>'),
]


def text_of(tmp_path, body, **parts):
    return document_of(tmp_path, "a.docx", docx(body, styles=STYLES, **parts)).text


class RandomDocument:
    """Its visible words are w0, w1 and so on."""

    def __init__(self, seed):
        self.rng, self.numbers = random.Random(seed), itertools.count()

    def blocks(self, depth):
        return "".join(self.block(depth) for _ in range(self.rng.randint(1, 3)))

    def block(self, depth):
        kind = self.rng.choice(["paragraph", "table", "control", "hidden"] if depth else ["end"])
        if kind == "table":
            merges = ["", '<w:gridSpan w:val="999999"/>', '<w:vMerge w:val="restart"/>']
            cells = (cell(self.blocks(depth - 1), self.rng.choice(merges)) for _ in range(4))
            return table("".join(row(next(cells) + next(cells)) for _ in range(2)))
        if kind == "control":
            return CONTROL.format(self.blocks(depth - 1))
        if kind == "hidden":
            return self.rng.choice(HIDDEN_BLOCKS)
        gaps = [run(" "), *(run(content=f"<w:{x}/>") for x in ("tab", "br", "cr", "ptab"))]
        content = self.word()
        for _ in range(self.rng.randint(0, 3)):
            has_box = depth and self.rng.random() < 0.2
            if has_box:
                content += text_box(self.block(0) + self.blocks(depth - 1))
            else:
                content += self.rng.choice(gaps)
            content += self.word()
        return paragraph(content, self.rng.choice(["", f"<w:rPr>{VANISH}</w:rPr>"]))

    def word(self):
        """In two runs, with something hidden between them."""
        first, second = (self.wrapped(piece) for piece in ("w", next(self.numbers)))
        return first + self.rng.choice(["", *HIDDEN_RUNS]) + second

    def wrapped(self, text):
        content = run(str(text), self.rng.choice(SHOWN))
        for wrapper in self.rng.choices(WRAPPERS, k=self.rng.randint(0, 3)):
            content = wrapper.format(content)
        return content


@pytest.mark.parametrize("seed", range(30))
def test_every_visible_word_comes_back_once_in_order_and_apart(tmp_path, seed):
    document = RandomDocument(seed)
    body = document.block(0) + document.blocks(3)
    words = [f"w{number}" for number in range(next(document.numbers))]
    assert text_of(tmp_path, body, is_strict=seed % 2).split() == words


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (run("Ask ") + WRAPPERS[1].format(CONTROL.format(run("Ada"))) + run("."), "Ask Ada."),
        (run("e") + run("mail", content="<w:noBreakHyphen/><w:softHyphen/>"), "e-mail"),
        (run("a") + run("b", content='<w:sym w:char="F0B7"/><w:sym w:char="20AC"/>'), "a €b"),
        ("<m:oMath><m:r><m:t>x=1</m:t></m:r></m:oMath>", "x=1"),
        (
            f"<w:r><w:ruby><w:rt>{run('ふね')}</w:rt><w:rubyBase>{run('船')}</w:rubyBase>"
            "</w:ruby></w:r>",
            "ふね 船",
        ),
        (
            "<w:r><mc:AlternateContent><mc:Choice><x:symEx/></mc:Choice>"
            "<mc:Fallback><w:t>😀</w:t></mc:Fallback></mc:AlternateContent></w:r>",
            "😀",
        ),
        (run("5 ") + run("g", content='<w:sym w:font="Symbol" w:char="F06D"/>'), "5 μg"),
        (run("a") + run(content='<x:shape><x:textpath string="Art"/></x:shape>'), "a\nArt"),
        (
            '<w:r><w:fldChar w:fldCharType="begin"><w:ffData><w:ddList><w:result w:val="1"/>'
            '<w:default w:val="2"/>'
            '<w:listEntry w:val="North"/><w:listEntry w:val="South"/><w:listEntry w:val="West"/>'
            '</w:ddList></w:ffData></w:fldChar><w:fldChar w:fldCharType="end"/></w:r>',
            "South",
        ),
    ],
    ids=["link", "hyphens", "symbols", "equation", "ruby", "emoji", "greek", "art", "list"],
)
def test_a_paragraph_reads_as_word_shows_it(tmp_path, content, expected):
    tab_stops = '<w:tabs><w:tab w:pos="9"/></w:tabs>'
    assert text_of(tmp_path, paragraph(content, tab_stops)) == expected


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (line("fer", "<w:rPr><w:del/></w:rPr>") + line("ry") + line("b"), "ferry\nb"),
        (line("a", "<w:rPr><w:del/></w:rPr>") + table(row(cell(line("b")))) + line("c"), "a\nb\nc"),
        (
            paragraph(run("a") + run(content='<w:fldChar w:fldCharType="begin"/>')) + line("b"),
            "a\nb",
        ),
        (table(row(cell(line("a"), "<w:vMerge/>"))), "a"),
        (paragraph(field("</w:p><w:p>" + run("secret"), run("a"))), "\na"),
    ],
    ids=[
        "deleted mark",
        "deleted mark before a table",
        "unclosed field",
        "merged with nothing",
        "long field",
    ],
)
def test_paragraphs_read_as_word_shows_them(tmp_path, body, expected):
    assert text_of(tmp_path, body) == expected


def test_the_default_style_may_hide_text(tmp_path):
    styles = style("Normal", f"<w:rPr>{VANISH}</w:rPr>", 'w:type="paragraph" w:default="1"')
    body = line("a", '<w:pStyle w:val="Other"/>') + line("secret")
    assert document_of(tmp_path, "a.docx", docx(body, styles=styles)).text.split() == ["a"]


def test_notes_and_headers_follow_the_body_if_they_are_shown(tmp_path):
    def cite(kind, number, properties=""):
        return run("", properties, f'<w:{kind}Reference w:id="{number}"/>')

    def notes(kind, *texts):
        return "".join(f'<w:{kind} w:id="{n}">{line(x)}</w:{kind}>' for n, x in enumerate(texts))

    citations = cite("endnote", 0) + cite("footnote", 2) + cite("footnote", 1, VANISH)
    section = "".join(
        f'<w:headerReference w:type="{pages}" r:id="header{number}"/>'
        for number, pages in enumerate(["default", "first", "even"])
    )
    text = text_of(
        tmp_path,
        paragraph(run("body") + citations + cite("footnote", 2))
        + f"<w:sectPr>{section}</w:sectPr>",
        footnotes=notes("footnote", "uncited", "secret", "foot"),
        endnotes=notes("endnote", "end"),
        header0=line("head"),
        header1=line("unused"),
        header2=line("unused"),
        comments=line("remark"),
    )
    assert text == "body\nfoot\nend\nhead"


def test_imported_files_and_diagrams_are_read_in_place(tmp_path):
    files = {
        "a.html": "<p>page<p hidden>secret",
        "b.docx": docx(line("inner")),
        "c.mht": "Content-Type: text/html; charset=cp1252\n"
        "Content-Transfer-Encoding: quoted-printable\n\nm=E4il",
        "d.txt": "plain",
    }
    body = "".join(f'<w:altChunk r:id="{name}"/>' for name in files)
    body += paragraph(run("last", content='<x:relIds r:dm="diagramData"/>'))
    text = text_of(tmp_path, body, files=files, diagramData="<a:p><a:r><a:t>box</a:t></a:r></a:p>")
    assert text.split() == ["page", "inner", "mäil", "plain", "box", "last"]


def test_the_title_and_page_breaks_come_with_the_text(tmp_path):
    typed, rendered = '<w:br w:type="page"/>', "<w:lastRenderedPageBreak/>"
    body = (
        line("one", '<w:pStyle w:val="Chapter"/>')
        + paragraph(run(content=typed))
        + paragraph(run("two ", content=rendered) + run("three", content=rendered))
        + line("four", '<w:pStyle w:val="Chapter"/>')
        + paragraph(run("six", content=typed * 2), "<w:sectPr/>")
        + line("more", '<w:sectPr><w:type w:val="continuous"/></w:sectPr>')
        + line("seven")
        + table(row("".join(cell(paragraph(run(x, content=rendered))) for x in ("eight", "too"))))
        + "<w:sectPr/>"
    )
    document = document_of(tmp_path, "a.docx", docx(body, styles=STYLES))
    edges = itertools.pairwise([0, *document.page_breaks, None])
    pages = [" ".join(document.text[start:end].split()) for start, end in edges]
    assert pages == ["one", "two", "three", "four", "", "six more", "seven", "eight too"]
    assert document.metadata.get("title") == "The title"


LAYOUTS = {
    "paragraphs": lambda n: docx(line("word") * n),
    "nested tables": lambda n: docx(
        f"<w:tbl><w:tr><w:tc>{line('word')}" * n + "</w:tc></w:tr></w:tbl>" * n
    ),
    "nested wrappers": lambda n: docx(paragraph(f"<w:ins>{run('word ')}" * n + "</w:ins>" * n)),
    "wide cells": lambda n: docx(table(row(cell(line("word"), f'<w:gridSpan w:val="{n}"/>')) * n)),
    "inherited styles": lambda n: docx(
        "".join(line("word", f'<w:pStyle w:val="{x}"/>') for x in range(n)),
        styles="".join(style(x, f'<w:basedOn w:val="{x + 1}"/>') for x in range(n)),
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_ten_times_the_size_costs_at_most_twelve_times(tmp_path, layout):
    def cost(size):
        content = LAYOUTS[layout](size)
        assert document_of(tmp_path, "a.docx", content).text.split() == ["word"] * size
        return cost_of(lambda: document_of(tmp_path, "a.docx", content))

    for small, large in zip(cost(50), cost(500), strict=True):
        assert large <= 12 * small


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"PK\3\4", "a.docx is a damaged or incomplete DOCX file"),
        (docx("<w:p>"), "a.docx is a damaged or incomplete DOCX file"),
        (b"\xd0\xcf\x11\xe0", "needs a password, or is in the old .doc format"),
        (docx("<w:p/>" * 200_000), "expands past the limit of 200 times its size"),
        (docx("<w:ins>" * 60 + "</w:ins>" * 60), "nested past the limit"),
        (docx('<w:altChunk r:id="a.rtf"/>', files={"a.rtf": "{}"}), "only Word can merge"),
    ],
    ids=["cut", "malformed", "locked", "bomb", "deep", "rtf"],
)
def test_a_bad_file_is_named(tmp_path, monkeypatch, content, message):
    monkeypatch.setattr(docx_package, "_ALLOWANCE", 0)
    monkeypatch.setattr(docx_reader, "MAX_DEPTH", 50)
    with pytest.raises(RetroError, match=message):
        document_of(tmp_path, "a.docx", content)
