"""The question-answering benchmarks that load by name: LITO's splits and XQuAD."""

import json
import re
from collections import Counter
from typing import Literal

from unbluff.data.deduplication import merge_duplicates, normalize_for_deduplication
from unbluff.data.downloads import fetch_file
from unbluff.data.rows import Dataset, Row, normalize_answer
from unbluff.data.tables.cells import split_cell
from unbluff.data.tables.files import read_table
from unbluff.errors import InputError

BENCHMARKS = ("sciq", "nq", "triviaqa", "truthfulqa", "xquad")


def load_benchmark(name: str, split: Literal["train", "test"]) -> Dataset:
    if split not in ("train", "test"):
        raise InputError(f"{name} has no split {split!r}. Use 'train' or 'test'.")
    skipped: Counter[str] = Counter()
    rows = _load_xquad_rows(split) if name == "xquad" else _load_lito_rows(name, split, skipped)
    if split == "test":
        train_keys = {
            (normalize_for_deduplication(row.question), row.context)
            for row in load_benchmark(name, "train").rows
        }
        test_rows = [
            row for row in rows if (normalize_for_deduplication(row.question), row.context) not in train_keys
        ]
        skipped += Counter({"question also in training": len(rows) - len(test_rows)})
        rows = test_rows
    return Dataset(name, merge_duplicates(rows, skipped), skipped)


def _load_lito_rows(name: str, split: str, skipped: Counter[str]) -> list[Row]:
    # In NQ and TriviaQA, `false_answer` is a single answer even if it contains the separator.
    wrong_separator = None if name in ("nq", "triviaqa") else "; "
    rows = []
    for record in read_table(fetch_file(f"{name}/lito_{split}.csv"), ["question", "answer", "false_answer"]):
        # A few of NQ's aliases contain only punctuation, which no reply can match.
        answers = tuple(alias for alias in split_cell(record["answer"], "; ") if normalize_answer(alias))
        if not answers:
            skipped["answer without words"] += 1
            continue
        gold_keys = {normalize_answer(alias) for alias in answers} | {""}
        wrong = split_cell(record["false_answer"], wrong_separator)
        distinct_wrong = tuple(entry for entry in wrong if normalize_answer(entry) not in gold_keys)
        if len(distinct_wrong) < len(wrong):
            skipped["wrong answer equal to a right one"] += len(wrong) - len(distinct_wrong)
        rows.append(Row(_unquote_question(record["question"]), answers, wrong=distinct_wrong))
    return rows


def read_litcab_rows(relative_path: str) -> list[Row]:
    """Parse blocks of one question line and one answer line. NQ's file has a malformed block, which is skipped."""
    blocks = (
        block.strip().split("\n") for block in fetch_file(relative_path).read_text("utf-8").split("\n\n")
    )
    return [
        Row(_unquote_question(lines[0].strip()), (lines[1].strip(),)) for lines in blocks if len(lines) == 2
    ]


def _unquote_question(question: str) -> str:
    """Remove the second layer of CSV quoting that some of TriviaQA's questions have."""
    quoted = re.fullmatch(r'"((?:[^"]|"")+)"', question)
    return quoted[1].replace('""', '"').strip() if quoted else question


def _load_xquad_rows(split: str) -> list[Row]:
    """Assign alternate articles to the splits, so that no passage is in both."""
    return [
        Row(record["question"], tuple(split_cell(json.loads(record["answers"]))), record["context"])
        for record in read_table(fetch_file("xquad/xquad.en.json"))
        if int(record["article"]) % 2 == (split == "test")
    ]
