import io
import zipfile

import pytest

from unbluff.errors import InputError

NAMESPACE = 'xmlns:w="http://schemas.openxmlformats.org/wordprocessingml/2006/main"'
STYLES = (
    '<w:style w:styleId="Titel"><w:name w:val="Title"/></w:style>'
    '<w:style w:styleId="Kop1"><w:name w:val="heading 1"/></w:style>'
    '<w:style w:styleId="Step"><w:pPr><w:numPr><w:numId w:val="1"/></w:numPr></w:pPr></w:style>'
)
NUMBERING = (
    '<w:abstractNum w:abstractNumId="0"><w:lvl w:ilvl="0"><w:start w:val="3"/><w:numFmt w:val="decimal"/></w:lvl>'
    '<w:lvl w:ilvl="1"><w:numFmt w:val="bullet"/></w:lvl></w:abstractNum>'
    '<w:num w:numId="1"><w:abstractNumId w:val="0"/></w:num>'
)


def build_docx(body):
    output = io.BytesIO()
    with zipfile.ZipFile(output, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, xml in {
            "document": f"<w:body>{body}</w:body>",
            "styles": STYLES,
            "numbering": NUMBERING,
        }.items():
            archive.writestr(f"word/{name}.xml", f"<w:{name} {NAMESPACE}>{xml}</w:{name}>")
    return output.getvalue()


def build_run(text, properties=""):
    return f"<w:r><w:rPr>{properties}</w:rPr><w:t>{text}</w:t></w:r>"


def build_paragraph(text, style="", properties=""):
    return f'<w:p><w:pPr><w:pStyle w:val="{style}"/>{properties}</w:pPr>{build_run(text)}</w:p>'


def build_row(*cells):
    xml = (f"<w:tc><w:tcPr>{properties}</w:tcPr>{build_paragraph(text)}</w:tc>" for text, properties in cells)
    return f"<w:tr>{''.join(xml)}</w:tr>"


def test_docx_is_rendered(parse_passages):
    runs = [
        build_run("It costs "),
        f"<w:del>{build_run('$40')}</w:del>",
        build_run("$35", "<w:strike/>"),
        build_run("draft", "<w:vanish/>"),
        f"<w:ins>{build_run('$25 per m', '<w:strike w:val="0"/>')}</w:ins>",
        build_run("2", '<w:vertAlign w:val="superscript"/>'),
    ]
    body = [
        build_paragraph("Heron", "Titel"),
        build_paragraph("Shipping", "Kop1"),
        f"<w:p>{''.join(runs)}</w:p>",
        build_paragraph("Seal it.", "Step"),
        build_paragraph("Use tape.", "Step", '<w:numPr><w:ilvl w:val="1"/></w:numPr>'),
        build_paragraph("Wait."),
        build_paragraph("Send it.", "Step"),
        "<w:tbl>",
        build_row(("Country", ""), ("Days", "")),
        build_row(("Norway", '<w:vMerge w:val="restart"/>'), ("6", "")),
        build_row(("", "<w:vMerge/>"), ("2", "")),
        "</w:tbl>",
    ]
    (passage,) = parse_passages("a.docx", build_docx("".join(body)))
    assert (passage.title, passage.heading) == ("Heron", "Shipping")
    assert [block.text for block in passage.blocks] == [
        "It costs $25 per m²",
        "3. Seal it.\n   - Use tape.",
        "Wait.",
        "4. Send it.",
        "Country | Days\nNorway | 6\nNorway | 2",
    ]


@pytest.mark.parametrize(
    ("build_body", "message"),
    [
        (lambda: "<w:p>", "damaged"),
        (lambda: "<w:sdt>" * 5000 + "</w:sdt>" * 5000, "damaged"),
        (lambda: "<w:p/>" * 2_000_000, "2,000,000 tags"),
        (
            lambda: f"<w:tbl>{build_row(('a', '<w:gridSpan w:val="999999999"/>'), ('b', '')) * 2}</w:tbl>",
            "merged",
        ),
    ],
)
def test_malformed_or_oversized_docx_is_rejected(parse_passages, build_body, message):
    with pytest.raises(InputError, match=message):
        parse_passages("a.docx", build_docx(build_body()))
