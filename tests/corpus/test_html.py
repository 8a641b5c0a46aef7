import gzip
import itertools
import random

import pytest

from retro import RetroError
from retro.corpus.readers import html
from tests.corpus.corpora import cost_of, document_of

INLINE = [
    *(f"<{tag}>{{}}</{tag}>" for tag in ("b", "span", "label", "ins", "font", "my-word")),
    '<span aria-hidden="true" style="color: red">{}</span>',
]
BLOCKS = [
    *(f"<{x}>{{}}</{x}>" for x in ("div", "section", "article", "figure", "aside", "blockquote")),
    "<ul><li>{}</ul>",
    "<dl><dd>{}</dl>",
    "<details open><summary>{}</summary></details>",
    '<span style="display: block">{}</span>',
    '<div hidden style="display: block">{}</div>',
    '<div style="visibility: hidden">secret<div style="visibility: visible">{}</div></div>',
]
HIDDEN = [
    "<span hidden>secret <b>secret</b></span>",
    '<span style="color: red; DISPLAY : None !important">secret</span>',
    "<template><p>secret</p></template>",
    "<script>if (a < b) write('<p>secret')</script>",
    "<style>secret {}</style>",
    "<noscript><p>secret</p></noscript>",
    "<datalist><option>secret</option></datalist>",
    "<!-- <p>secret -->",
    '<style>.gone, #also {display: none}</style><span class="red gone">secret</span>',
    '<input type="hidden" value="secret">',
]


def text_of(tmp_path, content, name="a.html", **options):
    return document_of(tmp_path, name, content, **options).text


class RandomPage:
    """Its visible words are w0, w1 and so on."""

    def __init__(self, seed):
        self.rng, self.numbers = random.Random(seed), itertools.count()

    def blocks(self, depth):
        """With bare words between them, which only the blocks' edges set apart."""
        count = self.rng.randint(0, 2) if depth else 0
        return self.words() + "".join(self.block(depth - 1) + self.words() for _ in range(count))

    def block(self, depth):
        if self.rng.random() < 0.7:
            return self.rng.choice(BLOCKS).format(self.blocks(depth))
        starts = ["<td>", "<th>", "<td colspan=1000>", "<td rowspan=60000>"]
        cells = (self.rng.choice(starts) + self.blocks(depth) for _ in range(4))
        rows = [f"<tr>{next(cells)}{next(cells)}" for _ in range(2)]
        return f"<table>{'<tr hidden><td>secret'.join(rows)}</table>"

    def words(self):
        gap = self.rng.choice([" ", "\n", "<br>", "&nbsp;", "<hr>"])
        return gap.join(self.word() for _ in range(self.rng.randint(1, 3)))

    def word(self):
        """In two pieces, with something hidden between them."""
        first, second = (self.wrapped(piece) for piece in ("w", next(self.numbers)))
        return first + self.rng.choice(["", *HIDDEN]) + second

    def wrapped(self, text):
        for wrapper in self.rng.choices(INLINE, k=self.rng.randint(0, 3)):
            text = wrapper.format(text)
        return str(text)


@pytest.mark.parametrize("around", ["", "<div>" * 495, "<font>" * 2000], ids=len)
@pytest.mark.parametrize("seed", range(20))
def test_every_visible_word_comes_back_once_in_order_and_apart(tmp_path, seed, around):
    page = RandomPage(seed)
    text = text_of(tmp_path, f"<!DOCTYPE html><title>secret</title>{around}{page.blocks(4)}")
    assert text.split() == [f"w{number}" for number in range(next(page.numbers))]


@pytest.mark.parametrize(
    ("markup", "expected"),
    [
        ("<p>Caf&eacute;\n <b>op</b>&shy;en</p><pre>a\n b</pre>", "Café open\n\na\n b"),
        ("<table><tr><td>a<br>b<td>c<br>d<tr><td>e<td>f</table>", "a\nb\tc\nd\ne\tf"),
        ("<html><body>a</body></html><p>b", "a\n\nb"),
        ("<details><summary>a</summary>b</details><section>c</section>d", "a\nb\nc\nd"),
        ("<table>a<tr><td>b</table>", "a\nb"),
        ("<b>a<p>b</b>c<br><br>d", "a\n\nbc\n\nd"),
        ("<button>a</button><select><option>b<option>c</select>", "a\nb\nc"),
        ('<div style="display: flex"><span>a</span><span>b</span></div>', "a\nb"),
        ("<svg><title>no</title><desc>no</desc><text>a</text><text>b</text></svg>", "a b"),
        ("<dialog>no</dialog><dialog open>a</dialog><iframe>no</iframe><video>no</video>", "a"),
        ('<div><template shadowrootmode="open">a</template></div>', "a"),
        ("<p hidden>no<p>a", "a"),
        ('<div popover>no</div><div style="content-visibility: hidden">no</div>a', "a"),
        ('<svg><text display="none">no</text><g visibility="hidden"><text>no</svg>a', "a"),
        ("<svg><switch><foreignObject>a</foreignObject><text>no</text></switch></svg>b", "a\nb"),
        ('<i style="float: left">a</i><i style="position: absolute">b</i>c', "a\nb\nc"),
        ('<p><span style="float: left">O</span>nce', "Once"),
        ('<switch><i popover="A tip">a</i> <i>b</i></switch>', "a b"),
        ("<math><mfrac><mn>1</mn><mn>2</mn></mfrac></math>", "1 2"),
    ],
)
def test_a_page_reads_as_a_browser_shows_it(tmp_path, markup, expected):
    assert text_of(tmp_path, markup) == expected


@pytest.mark.parametrize(
    "markup",
    [
        "a<table><thead hidden><tr><td>no<tbody><tr><td>b</table>",
        "a<p hidden>no<article>b</article>",
        "a</p>b",
        "a</br>b",
    ],
)
@pytest.mark.parametrize("around", ["", "<a name=x>" * 600, "<font>" * 600], ids=len)
def test_missing_tags_lose_no_word_at_any_depth(tmp_path, around, markup):
    assert text_of(tmp_path, around + markup).split() == ["a", "b"]


@pytest.mark.parametrize(
    ("head", "is_read"),
    [
        ("<style>#x {display: none}</style>", False),
        ("<style>.a {color: red} P.a {DISPLAY: none !important}</style>", False),
        ("<style>div.a, .a b, .ab {display: none}</style>", True),
        ("<style>.a {display: none} .b {display: block}</style>", True),
        ("<style>.a {display: none} @media screen {.a {display: block}}</style>", True),
        ("<style>@media print {.a {display: none}}</style>", True),
        ("<style media=print>.a {display: none}</style>", True),
        ("<style>#x {display: none}</style><script>$('#x').show()</script>", True),
        ("<style>#x {display: none}</style><body onload=\"show('x')\">", True),
        ("<style>.a {display: none}</style><script src=tabs.js></script>", True),
        ("<style>.a {display: none}</style><link rel=stylesheet href=a.css>", True),
        ("<style>.a {display: none} input:checked + p {display: block}</style>", True),
        (
            "<style>.a {display: none}</style><style media='(color)'>.a {display: flex}</style>",
            True,
        ),
        ("<template><style>.a {display: none}</style></template>", True),
        ("<style>.a {display: none} nav, .c {display: flex}</style>", False),
    ],
)
def test_a_style_sheet_hides_what_nothing_shows_again(tmp_path, head, is_read):
    assert ("word" in text_of(tmp_path, f'{head}more<p id=x class="a b">word')) == is_read


def test_a_stray_byte_does_not_spoil_a_page(tmp_path):
    content = "<meta charset=utf-8>Fähre".encode() + b"<!-- \xa9 -->"
    assert text_of(tmp_path, content) == "Fähre"


def test_a_long_style_is_not_read_again_for_each_paragraph(tmp_path, monkeypatch):
    lengths, parse = [], html._parse_style
    monkeypatch.setattr(html, "_parse_style", lambda x: lengths.append(len(x or "")) or parse(x))
    markup = f'<p><b style="{"color:red;" * 5000}">' + "<p>word" * 5000
    assert text_of(tmp_path, markup).split() == ["word"] * 5000
    assert sum(lengths) < 250 * len(markup)


def test_xhtml_may_close_any_tag_and_hold_cdata(tmp_path):
    markup = '<html><head><title/><script src="a/b"/></head><p>a<br/><![CDATA[b < c]]></p></html>'
    assert text_of(tmp_path, markup, "a.xhtml") == "a\nb < c"


def test_the_title_comes_with_the_text(tmp_path):
    markup = b"<svg><title>Icon</title></svg><title> The\n ferry &amp; bus</title>a"
    document = document_of(tmp_path, "a.HTM.gz", gzip.compress(markup))
    assert (document.text, document.metadata.get("title"), document.page_breaks) == (
        "a",
        "The ferry & bus",
        (),
    )
    assert document_of(tmp_path, "a.html", "a").metadata == {}


@pytest.mark.parametrize(
    ("head", "text", "saved_as", "option"),
    [
        ("", "Fähre", "utf-8", "utf-8"),
        ("", "Fähre", "utf-8-sig", "cp1252"),
        ("", "Fähre", "utf-16", "utf-8"),
        ("", "Fähre", "utf-16-be", "utf-16-be"),
        ("", "Fähre", "utf-32", "utf-32"),
        ("", "Паром", "cp866", "cp866"),
        ("<meta charset=utf-8>", "Паром", "cp1251", "cp1251"),
        ("<meta charset=iso-8859-1>", "“Fähre” €", "cp1252", "utf-8"),
        ("<meta charset=iso-8859-1>", "Fähre", "utf-8", "utf-8"),
        (
            '<meta http-equiv=content-type content="text/html;charset=gb2312">',
            "渡輪",
            "gbk",
            "utf-8",
        ),
        ("<meta charset=shift_jis>", "①船", "cp932", "utf-8"),
        ("<meta charset=iso-2022-jp>", "船", "iso-2022-jp", "utf-8"),
        (f"<!--{' ' * 2000}--><meta charset=koi8-r>", "Паром", "koi8-r", "utf-8"),
        ('<?xml version="1.0" encoding="windows-1251"?>', "Паром", "cp1251", "utf-8"),
    ],
    ids=lambda value: value[:24],
)
def test_a_page_is_decoded_as_it_was_saved(tmp_path, head, text, saved_as, option):
    assert text_of(tmp_path, f"{head}<p>{text}".encode(saved_as), encoding=option) == text


@pytest.mark.parametrize(
    "content", ["Паром".encode("cp1251"), b"<meta charset=utf-8>\xe9", "a".encode("utf-16-le")]
)
def test_an_encoding_is_not_guessed(tmp_path, content):
    with pytest.raises(RetroError, match=r"a.html is not utf-8 text.*`encoding`"):
        text_of(tmp_path, content)


LAYOUTS = {
    "paragraphs": lambda n: "<p>word" * n,
    "one long cell": lambda n: "<table><tr><td>" + "word " * (n // 2) + "<tr><td>word" * (n // 2),
    "wide cells": lambda n: "<table>" + "<tr><td colspan=1000 rowspan=1000>word" * n,
    "nested lists": lambda n: "<ul><li>word" * n,
    "nested tables": lambda n: "<table><tr><td>word" * n,
    "unclosed fonts": lambda n: "".join(f"<p><font size={x:05}>word" for x in range(n)),
    "misnested": lambda n: "<b>" + "<div>word" * n + "</b>" * n,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_ten_times_the_size_costs_at_most_twelve_times(tmp_path, monkeypatch, layout):
    monkeypatch.setattr(html, "_MAX_TREE_DEPTH", 50)  # so that both sizes are deep, and quick

    def cost(size):
        markup = LAYOUTS[layout](size)
        text = text_of(tmp_path, markup)
        assert text.split() == ["word"] * size
        assert len(text) < len(markup)
        return cost_of(lambda: text_of(tmp_path, markup))

    for small, large in zip(cost(100), cost(1000), strict=True):
        assert large <= 12 * small
