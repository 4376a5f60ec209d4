"""The result of parsing documents."""

import re
from dataclasses import dataclass
from posixpath import basename, splitext
from typing import Literal

_UNINFORMATIVE_NAME = re.compile(r"(?:^|(?<=/))(?:(?:index|readme|\d+)$|\d{1,3}[-_. ])", re.IGNORECASE)


@dataclass(frozen=True)
class Block:
    """A structural unit of a passage. `text` is readable as plain text and as Markdown.

    A list has one item per line, with its marker and indentation. A table has its header line and then one line
    per row, with " | " between cells. Code includes its fence.
    """

    kind: Literal["paragraph", "list", "table", "code"]
    text: str


@dataclass(frozen=True)
class Passage:
    """In a FAQ entry, `heading` is the question and `text` is its answer."""

    file: str  # relative to the documents directory
    heading: str
    text: str  # the texts of `blocks`, separated by blank lines
    title: str = ""  # empty for a table's rows, and in guards that were saved without titles
    page: int | None = None  # in a PDF, the 1-based page on which the passage starts
    blocks: tuple[Block, ...] = ()  # by default, `text` as one paragraph
    is_faq_entry: bool = False

    def __post_init__(self) -> None:
        if self.text and not self.blocks:
            object.__setattr__(self, "blocks", (Block("paragraph", self.text),))

    @property
    def content(self) -> str:
        """The text that is indexed and passed to a model: the file name, title and heading, and then `text`."""
        prefix, path = self.heading, splitext(self.file)[0]
        path_label = re.sub(r"[-_/]+", " ", _UNINFORMATIVE_NAME.sub("", path)).strip()
        for label in (self.title * (self.title != basename(path)), path_label) if self.title else ():
            if not set(re.findall(r"\w+", label.casefold())) <= set(re.findall(r"\w+", prefix.casefold())):
                prefix = f"{label} > {prefix}" if prefix else label
        return f"{prefix}: {self.text}" if prefix else self.text


@dataclass(frozen=True)
class Documents:
    passages: list[Passage]
    is_faq: bool = False  # all passages are FAQ entries
