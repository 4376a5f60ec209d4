"""Size limits of a PDF, checked on pypdf's objects before any drawing command is interpreted."""

import re
from collections import Counter
from typing import Any

from unbluff.documents.extra import import_extra
from unbluff.errors import InputError

MAX_PAGES = 20_000
MAX_PAGE_BYTES = 10_000_000  # of decompressed drawing commands
MAX_PAGE_TEXT_BYTES = 1_000_000
MAX_CONTENT_BYTES = 200_000_000
_TEXT_OPERATOR = re.compile(rb"""BT|Do|T[jJ]|['"]""")
_FORM_INVOCATION = re.compile(rb"(/[^\s/]++)\s++Do\b")
_TEXT_OPERAND = re.compile(rb"""(?:\([^()]*+\)|<[0-9A-Fa-f\s]*+>)(?=\s*+(?:Tj|['"\](<\d.-]))""")


def check_content_size(pages: Any) -> list[bool]:
    """Enforce the limits, and return whether each page can have text.

    Streams are compressed, and pages and forms can share them, so the file's size does not bound the work.
    """
    if len(pages) > MAX_PAGES:
        raise InputError(f"more than {MAX_PAGES:,} pages, which is the limit.\nSplit the file.")
    meter, has_text = _ContentMeter(), []
    for number, page in enumerate(pages, 1):
        contents = page.get_contents()
        data = b"" if contents is None else contents.get_data()
        page_bytes, text_bytes = meter.measure_stream(data, page.get_inherited("/Resources"))
        has_text.append(bool(_TEXT_OPERATOR.search(data)))
        if has_text[-1] and page_bytes > MAX_PAGE_BYTES:
            raise InputError(
                f"page {number} has more than {MAX_PAGE_BYTES // 10**6} MB of drawing commands, which is the limit.\n"
                "Remove that page, or replace its figure by an image."
            )
        if text_bytes > MAX_PAGE_TEXT_BYTES:
            raise InputError(
                f"page {number} has more than {MAX_PAGE_TEXT_BYTES // 10**6} MB of text, which is the limit.\n"
                "Export the document again with smaller pages."
            )
        meter.add_bytes(page_bytes - len(data))
    return has_text


class _ContentMeter:
    def __init__(self) -> None:
        self._total_bytes = 0
        # By the form's `id`, which is stable because the reader keeps its objects alive.
        self._form_bytes: dict[int, tuple[int, int]] = {}

    def add_bytes(self, byte_count: int) -> None:
        self._total_bytes += byte_count
        if self._total_bytes > MAX_CONTENT_BYTES:
            raise InputError(
                f"more than {MAX_CONTENT_BYTES // 10**6} MB of drawing commands, which is the limit.\nSplit the file."
            )

    def measure_stream(self, data: bytes, resources: Any) -> tuple[int, int]:
        """Return the size of `data` with its forms, and that of its text. A form counts per invocation."""
        self.add_bytes(len(data))
        byte_count = len(data)
        text_bytes = (
            sum(len(match[0]) for match in _TEXT_OPERAND.finditer(data))
            if byte_count <= MAX_PAGE_BYTES
            else 0
        )
        forms = _get_entry(resources, "/XObject")
        for raw_name, invocation_count in Counter(_FORM_INVOCATION.findall(data)).items():
            name = import_extra("pypdf.generic").NameObject.unnumber(raw_name).decode(errors="replace")
            form = _get_entry(forms, name)
            if _get_entry(form, "/Subtype") == "/Form" and hasattr(form, "get_data"):
                if id(form) not in self._form_bytes:
                    self._form_bytes[id(form)] = (0, 0)  # PDFium skips a form that invokes itself
                    form_resources = _get_entry(form, "/Resources") or resources
                    self._form_bytes[id(form)] = self.measure_stream(form.get_data(), form_resources)
                form_bytes, form_text_bytes = self._form_bytes[id(form)]
                byte_count += invocation_count * form_bytes
                text_bytes += invocation_count * form_text_bytes
        return byte_count, text_bytes


def _get_entry(dictionary: Any, key: str) -> Any:
    """Return the resolved value of `key`, or None if it is absent or `dictionary` is malformed."""
    dictionary = None if dictionary is None else dictionary.get_object()
    return dictionary[key] if isinstance(dictionary, dict) and key in dictionary else None
