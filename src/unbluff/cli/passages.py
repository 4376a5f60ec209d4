"""`unbluff list-passages`."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument

import unbluff
from unbluff.cli.options import add_options
from unbluff.cli.printing import replace_control_characters


@add_options()
def list_passages(
    paths: Annotated[list[Path], Argument(metavar="PATH...", help="Documents, directories or tables.")],
    *,
    as_json: bool = False,
) -> None:
    """Show the passages that `fit --docs` would index."""
    for passage in unbluff.list_passages(paths):
        if as_json:
            print(json.dumps(passage, default=vars, ensure_ascii=False))
        else:
            location = filter(None, (passage.file, passage.page and f"page {passage.page}", passage.heading))
            suffix = " (FAQ entry)" if passage.is_faq_entry else ""
            print(
                replace_control_characters(f"=== {', '.join(map(str, location))}{suffix}\n{passage.text}\n")
            )
