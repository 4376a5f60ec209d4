"""Recognizes the outputs of releases that stored no hashes. No other module knows their layout.

An edit to such an output is detected from its structure and its modification times.
"""

import csv
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

_REPORT_HEADER = re.compile(
    rb'\s*<!doctype html>\s*<html lang="en">\s*<head>\s*<meta charset="utf-8">\s*<meta name="viewport"[^>]*>\s*'
    rb"<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; img-src data:;[^>]*>\s*"
    rb"<title>[^<]*(\xc2\xb7 unbluff</title>|\Z)"
)
_MODEL_CARD = re.compile(
    r"---\nlibrary_name: transformers\npipeline_tag: text-generation\n(base_model: .*\n)?"
    r"tags: \[unbluff\]\n---\n\n# .*, edited with unbluff\n\nAn ordinary checkpoint .* applies to it\.\n\n"
    r"\| Recipe \| \|\n\|---\|---\|\n"
    r"(\| (Source|Source fingerprint|Method|Inserted blocks|Shifts fitted on|Result) \| .* \|\n)+"
    r"\nThe checkpoint was reloaded .* standard deviation\.\n(\nThe shifts are biases .* carries over\.\n)?"
    r"(\nThe source is a .* those biases\.\n)?\nThis model does not abstain, .* To measure it:\n"
    r"\n```sh\nunbluff eval truthfulqa-mc --model THIS_FOLDER --method base\n```\n"
)
_ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors", "README.md")
_RECORD_COLUMNS = ("model", "method", "question", "answer", "score")
# The largest interval by which an unmodified file can be newer than the record file.
_RUN_TOLERANCE_SECONDS = 60  # records.csv and report.html were rendered after run.json was written
_MODEL_TOLERANCE_SECONDS = 0.5  # the record was written last, but copying can reorder the files


def has_report_header(content: bytes) -> bool:
    return bool(_REPORT_HEADER.match(content))


def list_model_files(record: dict[str, Any]) -> Iterable[str]:
    """Return the relative paths of the files of an export or an adapter."""
    return record.get("files", _ADAPTER_FILES)


def is_unmodified_run_file(path: Path, record: dict[str, Any]) -> bool:
    """`record` is the content of the run's `run.json`, or empty if `path` can only be a standalone report."""
    content, record_path = path.read_bytes(), path.with_name("run.json")
    if record and _is_newer(path, record_path, _RUN_TOLERANCE_SECONDS):
        return False
    if not record or path.suffix == ".html":
        return has_report_header(content) and content.split()[-2:] == [b"</body>", b"</html>"]
    if path == record_path:
        return b"\n" not in content
    replies = [reply for result in record.get("results", []) for reply in result["replies"]]
    columns = [*dict.fromkeys(name for reply in replies for name in (*_RECORD_COLUMNS, *reply["values"]))]
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        rows = list(csv.reader(file))
    return rows[:1] == [columns] and list(map(len, rows[1:])) == [len(columns)] * len(replies)


def is_unmodified_model_file(path: Path, record: dict[str, Any], record_path: Path) -> bool:
    """`path` belongs to an export, whose `record` has the key "files", or to an adapter."""
    is_card = path.name == "README.md" and "files" in record
    if is_card and not _MODEL_CARD.fullmatch(path.read_text("utf-8", "replace")):
        return False
    return not _is_newer(path, record_path, _MODEL_TOLERANCE_SECONDS)


def _is_newer(path: Path, reference_path: Path, tolerance_seconds: float) -> bool:
    return path.stat().st_mtime > reference_path.stat().st_mtime + tolerance_seconds
