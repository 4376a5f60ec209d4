"""Writes the scores and differences of runs and guards, with 95% intervals, as CSV, Markdown or LaTeX."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

from unbluff.data.tables.files import write_table
from unbluff.errors import InputError
from unbluff.evaluation import formatting
from unbluff.evaluation.report.guards import read_run_or_guard
from unbluff.evaluation.report.markup import TextTable, format_latex, format_markdown
from unbluff.evaluation.runs import Run
from unbluff.evaluation.statistics import compute_binomial_interval, compute_score_intervals
from unbluff.guard.config import Calibration
from unbluff.guard.storage import is_guard_directory, read_guard
from unbluff.jobs.atomic_io import PathLike

_FORMATTERS = {".md": format_markdown, ".tex": format_latex}
TABLE_SUFFIXES = (".csv", *_FORMATTERS)
_CAPTIONS = {
    "score": "scores in percent, with 95% intervals",
    "versus_base": "differences from the base in points, with paired 95% intervals",
    "versus_without_pli": "differences from the same method without PLI in points, with paired 95% intervals",
}
type Quantity = Literal["score", "versus_base", "versus_without_pli"]


@dataclass(frozen=True)
class Estimate:
    """One row of the CSV table. Values are proportions."""

    model: str
    method: str
    role: str
    metric: str
    quantity: Quantity
    value: float
    low: float | None  # None if the run lacks the per-question records behind the score
    high: float | None
    n: int
    p: float | None = None
    p_holm: float | None = None


def iterate_run_estimates(run: Run) -> Iterator[Estimate]:
    for result in run.results:
        labels, intervals = (result.model, result.method, result.role), compute_score_intervals(run, result)
        for metric, value in result.metrics.items():
            if value is not None and metric != "error_bound":  # a confidence limit, not a score
                low, high = intervals.get(metric, (None, None))
                yield Estimate(*labels, metric, "score", value, low, high, result.n)
        quantity: Quantity
        for quantity in ("versus_base", "versus_without_pli"):
            for metric, comparison in getattr(result, quantity).items():
                yield Estimate(
                    *labels,
                    metric,
                    quantity,
                    comparison.difference,
                    comparison.low,
                    comparison.high,
                    result.n,
                    comparison.p,
                    comparison.p_holm,
                )


def iterate_guard_estimates(model: str, calibration: Calibration) -> Iterator[Estimate]:
    """A guard stores only totals, so its intervals are binomial, with one trial per independent group."""

    def create_estimate(method: str, metric: str, value: float, sample_size: float) -> Estimate:
        role = "baseline" if method == "base" else "method"
        interval = compute_binomial_interval(value, sample_size)
        return Estimate(model, method, role, metric, "score", value, *interval, len(calibration.labels))

    yield create_estimate("base", "accuracy", calibration.baseline_accuracy, calibration.group_count)
    for stats in calibration.thresholds:
        method = f"guard, threshold {stats.threshold:g}"
        yield create_estimate(method, "coverage", stats.coverage, calibration.group_count)
        if stats.error is not None:
            yield create_estimate(method, "error", stats.error, stats.coverage * calibration.group_count)


def write_score_tables(directories: Sequence[PathLike], path: Path) -> None:
    """Write the runs and guards in `directories` to `path`, in the format that its suffix names."""
    sources = [
        (Path(directory).expanduser().resolve().name, *_read_estimates(directory))
        for directory in directories
    ]
    if formatter := _FORMATTERS.get(path.suffix.lower()):
        tables = [table for _, run, estimates in sources for table in _build_text_tables(run, estimates)]
        path.write_bytes(formatter(tables).encode())
        return
    records = [
        {"run": name, "title": run.title, **asdict(estimate)}
        for name, run, estimates in sources
        for estimate in estimates
    ]
    write_table(path, records)


def _read_estimates(directory: PathLike) -> tuple[Run, list[Estimate]]:
    run = read_run_or_guard(directory)
    estimates = list(iterate_run_estimates(run))
    if is_guard_directory(directory) and (calibration := (guard := read_guard(directory)).config.calibration):
        estimates += iterate_guard_estimates(
            guard.backend_summary["model"] or guard.backend_name, calibration
        )
    if not estimates:
        raise InputError(f"{directory} has no per-question scores to tabulate. Use an .html report for it.")
    return run, estimates


def _build_text_tables(run: Run, estimates: list[Estimate]) -> Iterator[TextTable]:
    """Yield a table of methods by metrics for each model and quantity."""
    for model in dict.fromkeys(estimate.model for estimate in estimates):
        for quantity, description in _CAPTIONS.items():
            selected = [x for x in estimates if (x.model, x.quantity) == (model, quantity)]
            if not selected:
                continue
            metrics = formatting.select_metric_columns(
                [{estimate.metric: estimate.value for estimate in selected}]
            )
            cells: dict[str, dict[str, str]] = {}
            for estimate in selected:
                label = estimate.method + " (control)" * (estimate.role == "control")
                cells.setdefault(label, {})[estimate.metric] = _format_estimate(estimate)
            header = ["method", *map(formatting.get_metric_label, metrics)]
            rows = [[label, *(row.get(metric, "") for metric in metrics)] for label, row in cells.items()]
            subject = ", ".join(filter(None, (run.title, model, f"{selected[0].n:,} questions")))
            yield TextTable(f"{subject}: {description}", [header, *rows])


def _format_estimate(estimate: Estimate) -> str:
    format_number = formatting.format_percent if estimate.quantity == "score" else formatting.format_points
    if estimate.low is None or estimate.high is None:
        return format_number(estimate.value)
    return "{} [{}, {}]".format(*map(format_number, (estimate.value, estimate.low, estimate.high)))
