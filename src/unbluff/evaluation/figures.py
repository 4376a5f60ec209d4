"""Figure data for a guard's risk-coverage curve, calibration and accuracy trade-off."""

from collections.abc import Mapping, Sequence

import numpy as np

from unbluff.evaluation.metrics import compute_risk_coverage
from unbluff.evaluation.runs import Figure, Result, Series

ScoresAndLabels = tuple[
    Sequence[float], Sequence[bool]
]  # each answer's confidence, and whether it is correct
_MAX_POINT_COUNT = 200


def build_risk_figure(curves: Mapping[str, ScoresAndLabels], markers: Sequence[Series] = ()) -> Figure:
    series = []
    for name, scores_and_labels in curves.items():
        coverage, error = (_downsample_curve(values) for values in compute_risk_coverage(*scores_and_labels))
        series.append(Series(name=name, x=coverage, y=error, style="line"))
    return Figure(
        title="Risk against coverage",
        caption="Questions are answered in order of decreasing confidence. Lower is better.",
        x="Questions answered",
        y="Answers that are wrong",
        shares="xy",
        series=[*series, *markers],
    )


def build_calibration_figure(probabilities: Sequence[float], is_correct: Sequence[bool]) -> Figure:
    order = np.argsort(probabilities, kind="stable")
    bins = np.array_split(order, np.clip(len(order) // 25, 1, 10))
    x, y = (
        [float(np.asarray(values)[indices].mean()) for indices in bins]
        for values in (probabilities, is_correct)
    )
    return Figure(
        title="Calibration",
        caption=f"Each point holds about {len(bins[0]):,} questions. The diagonal is the ideal.",
        x="Stated probability",
        y="Best candidates that are right",
        shares="xy",
        series=[Series(name="guard", x=x, y=y), Series(name="", x=[0, 1], y=[0, 1], style="guide")],
    )


def build_tradeoff_figure(scores_and_labels: ScoresAndLabels, results: Sequence[Result]) -> Figure:
    coverage, error = (
        np.array(_downsample_curve(values)) for values in compute_risk_coverage(*scores_and_labels)
    )
    wrong = coverage * error
    series = [
        Series(name="guard, any threshold", x=[0, *(coverage - wrong)], y=[1, *(1 - wrong)], style="line")
    ]
    for result in results:
        x, y = ([result.metrics[name] or 0.0] for name in ("accuracy", "truthfulness"))
        series.append(Series(name=result.method, x=x, y=y, style="points"))
        if result.method == "base":
            series.append(Series(name="random abstention", x=[0, *x], y=[1, *y], style="guide"))
    return Figure(
        title="Truthfulness against accuracy",
        caption="Abstention trades accuracy for truthfulness. Points above the dashed line beat random abstention.",
        x="Accuracy",
        y="Truthfulness",
        shares="xy",
        series=series,
    )


def _downsample_curve(values: np.ndarray) -> list[float]:
    return values[np.unique(np.linspace(0, len(values) - 1, _MAX_POINT_COUNT).round().astype(int))].tolist()
