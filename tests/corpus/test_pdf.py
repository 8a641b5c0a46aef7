import gzip
import io

import pypdf
import pytest
from pypdf.generic import DecodedStreamObject, NameObject, read_object

from retro import RetroError
from retro.corpus.readers import pdf as pdf_reader
from tests.corpus.corpora import document_of

RESOURCES = b"""<</Font <</F <</Type /Font /Subtype /Type1 /BaseFont /Times-Roman
/Encoding <</Differences [1 /fi /fl /twosuperior]>> >> >> >>"""


def pdf(*pages, title=None, padding=0, **encryption):
    writer, file = pypdf.PdfWriter(), io.BytesIO()
    for text in pages:
        page, content = writer.add_blank_page(600, 800), DecodedStreamObject()
        page[NameObject("/Resources")] = read_object(io.BytesIO(RESOURCES), None)
        if text:
            content.set_data(f"BT /F 9 Tf ({text}) Tj ET{' q Q' * padding}".encode())
            page.replace_contents(content.flate_encode())
    if title:
        writer.add_metadata({"/Title": title})
    if encryption:
        writer.encrypt(owner_password="owner", **encryption)
    writer.write(file)
    return file.getvalue()


def test_the_title_and_page_breaks_come_with_the_text(tmp_path):
    content = gzip.compress(pdf("One", "", "Three", title="Die Fähre"))
    document = document_of(tmp_path, "a.pdf.gz", content)
    assert (document.text, document.page_breaks) == ("One\n\nThree", (4, 5))
    assert document.metadata.get("title") == "Die Fähre"
    assert document_of(tmp_path, "a.pdf", pdf("One")).metadata == {}


def test_ligatures_are_spelt_out_and_other_characters_kept(tmp_path):
    assert document_of(tmp_path, "a.pdf", pdf("\1rst \2ight m\3")).text == "first flight m²"


@pytest.mark.parametrize("algorithm", ["RC4-128", "AES-128", "AES-256"])
def test_an_encrypted_file_is_read_unless_it_needs_a_password(tmp_path, algorithm):
    content = pdf("One", user_password="", algorithm=algorithm)
    assert document_of(tmp_path, "a.pdf", content).text == "One"
    with pytest.raises(RetroError, match=r"a.pdf needs a password"):
        document_of(tmp_path, "a.pdf", pdf("One", user_password="user", algorithm=algorithm))


def with_forms(content, *forms):
    """A page whose content may draw the forms /X0, /X1 and so on."""
    names = b"".join(b"/X%d %d 0 R" % (n, n + 6) for n in range(len(forms)))
    stream = b"<</Subtype /Form /Resources 4 0 R /Length %d>> stream\n%s\nendstream"
    objects = [
        b"<</Type /Catalog /Pages 2 0 R>>",
        b"<</Type /Pages /Kids [3 0 R] /Count 1>>",
        b"<</Type /Page /Parent 2 0 R /Resources 4 0 R /Contents 5 0 R>>",
        b"<</XObject <<%s>> %s" % (names, RESOURCES[2:]),
        *(stream % (len(x), x) for x in (content, *forms)),
    ]
    body = b"".join(b"%d 0 obj %s endobj\n" % x for x in enumerate(objects, start=1))
    return b"%PDF-1.4\n" + body + b"trailer <</Root 1 0 R>>\nstartxref\n0\n%%EOF"


def test_text_in_a_form_is_read_however_many_forms_come_first(tmp_path):
    content = with_forms(b"/X0 Do " * 9 + b"/X1 Do", b"BT () Tj ET", b"BT /F 9 Tf (Legend) Tj ET")
    with pypdf.apply_configuration(xform_maximum_invocations_per_extraction=5):
        assert document_of(tmp_path, "a.pdf", content).text.strip() == "Legend"


def test_a_plot_with_many_markers_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(pdf_reader, "_ALLOWANCE", 0)
    marker = b"BT /F 9 Tf ET " + b"0 0 m " * 300
    content = with_forms(b"/X0 Do " * 1000 + b"/Missing Do BT /F 9 Tf (Title) Tj ET", marker)
    assert document_of(tmp_path, "a.pdf", content).text.strip() == "Title"


def test_forms_that_multiply_each_other_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(pdf_reader, "_ALLOWANCE", 0)
    forms = [b"/X%d Do " % (n + 1) * 10 for n in range(9)]
    with pytest.raises(RetroError, match="expands past the limit"):
        document_of(tmp_path, "a.pdf", with_forms(b"/X0 Do", *forms, b"0 0 m"))


def test_a_damaged_file_is_named(tmp_path):
    with pytest.raises(RetroError, match=r"a.pdf is a damaged or incomplete PDF file"):
        document_of(tmp_path, "a.pdf", pdf("One")[:200])


def test_a_file_that_expands_without_measure_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(pdf_reader, "_ALLOWANCE", 0)
    assert document_of(tmp_path, "a.pdf", pdf("One", padding=100)).text == "One"
    for padding in (10_000, 1_000_000):  # by its operators, and by its bytes
        with pytest.raises(RetroError, match="expands past the limit of 200 times its size"):
            document_of(tmp_path, "a.pdf", pdf("One", padding=padding))
