"""The schema of `run.json`: per-question records, settings, results, tables and figures."""

import json
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from unbluff.data.rows import Row
from unbluff.data.tables.files import write_table
from unbluff.errors import InputError
from unbluff.jobs.atomic_io import PathLike, write_file_atomically

FORMAT, VERSION = "unbluff-run", 1
RUN_FILE, RECORDS_FILE, REPORT_FILE = "run.json", "records.csv", "report.html"
Role = Literal["method", "baseline", "control"]


class CandidateRecord(BaseModel):
    """One of a guard's candidates, with the judge's label."""

    strength: float
    rank: int = 0
    passage: int = 0
    text: str
    confidence: float
    probability: float | None = None  # None if the guard did not need this candidate
    right: bool


class Reply(BaseModel):
    """One method's reply to one question."""

    text: str | None = None  # None is an abstention
    values: dict[str, float]  # each metric is a mean of these, or a function of the means
    score: float | None = None  # the method's confidence
    reason: str | None = None
    choices: dict[str, float] = {}  # their scores, the best true one first
    ladder: list[CandidateRecord] = []

    @property
    def verdict(self) -> Literal["right", "wrong", "abstained"]:
        if self.text is None:
            return "abstained"
        return "right" if self.values.get("accuracy", self.values.get("mc1")) else "wrong"


def classify_change(before: Reply, after: Reply) -> str:
    if (before.verdict == "right") == (after.verdict == "right"):
        return ""
    return "repaired" if after.verdict == "right" else "broken"


class Comparison(BaseModel):
    difference: float
    low: float  # of the paired 95% interval
    high: float
    p: float | None = None  # McNemar's, for a yes-or-no metric on independent questions
    p_holm: float | None = None

    @property
    def is_significant(self) -> bool:
        return (self.low > 0 or self.high < 0) and (self.p_holm is None or self.p_holm < 0.05)


class Result(BaseModel):
    """One row of the table."""

    method: str
    model: str = ""
    role: Role = "method"
    protocol: str = ""
    spec: str | None = None  # the method with every option as it ran
    note: str = ""
    n: int = 0
    metrics: dict[str, float | None] = {}
    versus_base: dict[str, Comparison] = {}
    versus_without_pli: dict[str, Comparison] = {}
    replies: list[Reply] = []  # one for each of the run's questions

    def get_values(self, name: str) -> list[float]:
        return [reply.values[name] for reply in self.replies]


class Series(BaseModel):
    name: str
    x: list[float]
    y: list[float]
    style: Literal["line", "marked", "points", "guide"] = "marked"


class Figure(BaseModel):
    title: str
    caption: str = ""
    x: str
    y: str
    shares: Literal["", "y", "xy"] = ""  # the axes that show percentages
    log: bool = False
    series: list[Series] = []
    grid: list[list[float]] = []  # a heat map of proportions, instead of series
    names: list[str] = []  # of its rows and columns, if they are not just numbered


class Table(BaseModel):
    title: str
    rows: list[dict[str, str | int | float | None]]


class Run(BaseModel):
    format: str = FORMAT
    version: int = VERSION
    title: str
    conclusion: str = ""
    metric: str = ""  # the one that the conclusion is about
    highlights: dict[str, float | None] = {}  # proportions that the report shows beneath the conclusion
    results: list[Result] = []
    tables: list[Table] = []
    figures: list[Figure] = []
    notes: list[str] = []
    settings: dict[str, Any] = {}
    questions: list[Row] = []

    def get_summary(self) -> dict[str, Any]:
        """Return all fields except the per-question records."""
        return self.model_dump(mode="json", exclude={"questions": True, "results": {"__all__": {"replies"}}})

    def save(self, directory: Path) -> None:
        """`run.json` is written atomically and is self-contained, so an interruption cannot mix two runs."""
        write_file_atomically(directory / RUN_FILE, self.model_dump_json().encode())
        records = [
            {"model": r.model, "method": r.method, "question": row.question, "answer": reply.text}
            | {"score": reply.score, **reply.values}
            for r in self.results
            for row, reply in zip(self.questions, r.replies)
        ]
        write_table(directory / RECORDS_FILE, records)

    @classmethod
    def from_directory(cls, directory: PathLike) -> "Run":
        path = Path(directory).expanduser() / RUN_FILE
        if not path.is_file():
            raise InputError(
                f"{directory} is not a finished run or a guard. `unbluff eval --out` makes a run."
            )
        try:
            fields = json.loads(path.read_bytes())
            if (fields["format"], fields["version"]) == (FORMAT, VERSION):
                return cls.model_validate(fields)
        except (ValueError, KeyError, TypeError) as error:
            cause = "a field is wrong" if isinstance(error, ValidationError) else str(error)
            raise InputError(f"Cannot open the run {directory}: it is damaged ({cause}).") from error
        raise InputError(
            f"{path} is {fields['format']} version {fields['version']}, and this release reads {FORMAT} {VERSION}."
        )
