"""Builds DOCX files from their XML."""

import io
import zipfile

_TYPES = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
_NAMESPACES = (
    'xmlns:w="http://schemas.openxmlformats.org/wordprocessingml/2006/main" '
    'xmlns:m="http://schemas.openxmlformats.org/officeDocument/2006/math" '
    'xmlns:a="http://schemas.openxmlformats.org/drawingml/2006/main" '
    'xmlns:mc="http://schemas.openxmlformats.org/markup-compatibility/2006" '
    f'xmlns:r="{_TYPES}" xmlns:x="urn:other"'
)


def docx(body, is_strict=False, files=(), **parts):
    """Each of `parts` is linked by its name, which without a digit is also its kind."""
    xml = {"document": f"<w:body>{body}</w:body>", **parts}
    members = {f"word/{x}.xml": f"<w:{x} {_NAMESPACES}>{xml[x]}</w:{x}>" for x in xml}
    links = [(name, name.rstrip("0123456789"), f"{name}.xml") for name in parts]
    links += [(name, "aFChunk", f"/word/{name}") for name in files]
    members["word/_rels/document.xml.rels"] = _links([*links, ("top", "hyperlink", "#_top")])
    members["_rels/.rels"] = _links(
        [("a", "officeDocument", "Word/Document.xml"), ("b", "core-properties", "core.xml")]
    )
    members["core.xml"] = '<c xmlns:dc="urn:dc"><dc:title> The\n title </dc:title></c>'
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, _strict(content) if is_strict else content)
        for name, content in dict(files).items():
            archive.writestr(f"word/{name}", content)
    return file.getvalue()


def _links(links):
    each = (f'<Relationship Id="{a}" Type="{_TYPES}/{b}" Target="{c}"/>' for a, b, c in links)
    return f"<Relationships>{''.join(each)}</Relationships>"


def _strict(xml):
    for name in ("wordprocessingml", "officeDocument", "drawingml"):
        xml = xml.replace(f"schemas.openxmlformats.org/{name}/2006", f"purl.oclc.org/ooxml/{name}")
    return xml


def run(text="", properties="", content=""):
    text = f'<w:t xml:space="preserve">{text}</w:t>' if text else ""
    return f"<w:r><w:rPr>{properties}</w:rPr>{content}{text}</w:r>"


def paragraph(content, properties=""):
    return f"<w:p><w:pPr>{properties}</w:pPr>{content}</w:p>"


def line(text, properties=""):
    return paragraph(run(text), properties)


def cell(content, properties=""):
    return f"<w:tc><w:tcPr>{properties}</w:tcPr>{content}</w:tc>"


def row(cells, properties=""):
    return f"<w:tr><w:trPr>{properties}</w:trPr>{cells}</w:tr>"


def table(rows, properties=""):
    return f"<w:tbl><w:tblPr>{properties}</w:tblPr>{rows}</w:tbl>"


def text_box(blocks, properties=""):
    box = f"<w:txbxContent>{blocks}</w:txbxContent>"
    choice = f"<mc:Choice><w:drawing>{box}</w:drawing></mc:Choice>"
    fallback = f"<mc:Fallback><w:pict>{box}</w:pict></mc:Fallback>"
    return run("", properties, f"<mc:AlternateContent>{choice}{fallback}</mc:AlternateContent>")


def field(instruction, result):
    begin, separate, end = (
        run(content=f'<w:fldChar w:fldCharType="{kind}"/>') for kind in ("begin", "separate", "end")
    )
    code = run(content="<w:instrText>IF</w:instrText>")
    return begin + code + instruction + separate + result + end


def style(name, content, attributes=""):
    return f'<w:style w:styleId="{name}" {attributes}>{content}</w:style>'
