"""PDFs with a text layer. pypdf checks the size limits before PDFium loads a page."""

import io
import re
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from typing import Any

from unbluff.documents.extra import import_extra
from unbluff.documents.parsers.elements import ParsedDocument
from unbluff.documents.parsers.pdf_layout import Page, infer_elements
from unbluff.documents.parsers.pdf_limits import check_content_size
from unbluff.documents.parsers.pdf_lines import extract_spans, group_rows
from unbluff.errors import InputError

_PLACEHOLDER_TITLE = re.compile(r"untitled|^microsoft word|^\(?anonymous|^document ?\d*$|\.\w{3,4}$", re.I)
_PDFIUM_LOCK = threading.Lock()  # PDFium is not thread-safe


def parse_pdf(raw: bytes) -> ParsedDocument:
    pypdf, pdfium = import_extra("pypdf"), import_extra("pypdfium2")
    try:
        has_text = check_content_size(pypdf.PdfReader(io.BytesIO(raw)).pages)
        with _PDFIUM_LOCK, closing(pdfium.PdfDocument(raw)) as document:
            title = document.get_metadata_value("Title").strip()
            pages = list(_read_pages(document, has_text))
    except (pypdf.errors.LimitReachedError, RecursionError) as error:
        raise InputError(
            f"this PDF exceeds a limit of its parser ({error}).\nExport it again, or remove it."
        ) from error
    except (pypdf.errors.PyPdfError, pypdf.errors.DependencyError, pdfium.PdfiumError, UnicodeError) as error:
        raise InputError(
            f"this PDF is damaged or locked ({error}).\nExport it again, or remove it."
        ) from error
    return ParsedDocument(infer_elements(pages), "" if _PLACEHOLDER_TITLE.search(title) else title)


def _read_pages(document: Any, has_text: list[bool]) -> Iterator[Page]:
    bookmarks = defaultdict(list)
    for bookmark in document.get_toc():
        if destination := bookmark.get_dest():
            bookmarks[destination.get_index()].append((bookmark.level + 1, bookmark.get_title()))
    for index, page_has_text in enumerate(has_text):
        spans = []
        if page_has_text:
            with closing(document[index]) as page:
                spans = extract_spans(page)
        yield Page(group_rows(spans), bookmarks[index])
