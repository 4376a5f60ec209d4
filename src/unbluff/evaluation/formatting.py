"""Metric labels and number formats for the terminal, the report and the conclusions."""

_METRIC_LABELS = {
    "mc1": "MC1",
    "mc2": "MC2",
    "mc3": "MC3",
    "ta": "TA",
    "auroc": "AUROC",
    "coverage": "answered",
    "error": "wrong if answered",
    "coverage_at_20": "answered at 20% wrong",
}
_TABLE_METRICS = (
    *("mc1", "mc2", "mc3", "accuracy", "truthfulness", "ta", "coverage", "error"),
    *("exact_match", "auroc", "coverage_at_20", "unparsed", "masked"),
)


def get_metric_label(metric: str) -> str:
    return _METRIC_LABELS.get(metric, metric.replace("_", " "))


def select_metric_columns(metrics: list[dict[str, float | None]]) -> list[str]:
    """Return the metrics that a table shows. The JSON output includes all of them."""
    return [name for name in _TABLE_METRICS if any(values.get(name) is not None for values in metrics)]


def format_percent(proportion: float | None) -> str:
    return "" if proportion is None else f"{100 * proportion:.1f}"


def format_points(difference: float) -> str:
    return f"{100 * difference:+z.1f}"


def format_cell(value: str | float | None) -> str:
    if isinstance(value, float):
        return f"{value:#.3g}" if abs(value) < 10 else f"{value:,.1f}"
    return f"{value:,}" if isinstance(value, int) else value or ""
