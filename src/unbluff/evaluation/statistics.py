"""Confidence intervals of scores and of paired differences, McNemar's exact test and Holm's correction."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import batched
from math import isclose

import numpy as np
from scipy.stats import beta, binomtest

from unbluff.data.rows import Row
from unbluff.data.splits import group_dependent_rows
from unbluff.evaluation.metrics import ERROR_PERCENTAGES, add_derived_metrics, compute_ranking_metrics
from unbluff.evaluation.runs import Comparison, Result, Run

RESAMPLE_COUNT = 10_000
QUANTILES = (0.025, 0.975)
_MAX_BATCH_DRAWS = 2**21  # bounds memory
type Interval = tuple[float, float]
_RANKING_METRICS = ("auroc", *(f"coverage_at_{limit}" for limit in ERROR_PERCENTAGES))


def compute_statistics(
    results: Sequence[Result], rows: Sequence[Row], pli_pairs: Sequence[tuple[Result, Result]] = ()
) -> None:
    """Set each result's metrics, and its differences from its model's base.

    Each of `pli_pairs` is a result with PLI and the result of the same method without it.
    """
    groups = get_group_indices(rows)
    samples = dict(zip(map(id, results), compute_metric_samples(results, groups)))
    # McNemar's test needs independent questions. A repeat counts once, and a shared passage rules the test out.
    first_indices = np.unique(groups, return_index=True)[1]
    is_independent = len(first_indices) == len(rows) or not any(row.context for row in rows)

    def compare_results(result: Result, other: Result) -> dict[str, Comparison]:
        comparisons = {}
        for name, values in samples[id(result)].items():
            differences = values - samples[id(other)].get(name, np.nan)
            if not np.isnan(differences[0]):
                low, high = np.nanquantile(differences[1:], QUANTILES)
                p = compute_mcnemar_p_value(result, other, name, first_indices) if is_independent else None
                comparisons[name] = Comparison(difference=differences[0], low=low, high=high, p=p)
        return comparisons

    bases = {result.model: result for result in results if result.method == "base"}
    for result in results:
        metrics = {name: None if np.isnan(x[0]) else float(x[0]) for name, x in samples[id(result)].items()}
        result.n, result.metrics = len(rows), metrics | result.metrics
        if (base := bases.get(result.model, result)) is not result:
            result.versus_base = compare_results(result, base)
    for result, without_pli in pli_pairs:
        result.versus_without_pli = compare_results(result, without_pli)

    # A family is one metric over all the requested methods. It excludes the baselines and the controls.
    tests = [
        (name, comparison, comparison.p)
        for result in results
        for name, comparison in (*result.versus_base.items(), *result.versus_without_pli.items())
        if result.role == "method" and comparison.p is not None
    ]
    for metric in {name for name, *_ in tests}:
        family, p_values = zip(*((comparison, p) for name, comparison, p in tests if name == metric))
        for comparison, p_holm in zip(family, apply_holm_correction(p_values)):
            comparison.p_holm = p_holm


def compute_metric_samples(results: Sequence[Result], groups: np.ndarray) -> list[dict[str, np.ndarray]]:
    """Return each result's metrics. Index 0 of each is the sample's value, and the rest are the resamples'."""
    values = np.column_stack([r.get_values(name) for r in results for name in r.replies[0].values])
    means = iter(compute_resampled_means(values, groups).T)
    return [add_derived_metrics({name: next(means) for name in r.replies[0].values}) for r in results]


def compute_resampled_means(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return the column means of `values`, (questions, columns), for the sample and then for each resample."""
    return compute_bootstrap_samples(lambda weights: weights @ values / weights.sum(1)[:, None], groups)


def compute_bootstrap_samples(
    statistic: Callable[[np.ndarray], np.ndarray], groups: np.ndarray
) -> np.ndarray:
    """Return `statistic` of the sample, followed by that of each resample of whole `groups`.

    `statistic` maps question multiplicities, (resamples, questions), to an array (resamples, columns).
    Every call draws the same resamples, so its results are paired.
    """
    group_count, rng = groups.max() + 1, np.random.default_rng(0)
    samples = [statistic(np.ones((1, len(groups))))]
    for size in map(len, batched(range(RESAMPLE_COUNT), max(1, _MAX_BATCH_DRAWS // len(groups)))):
        draws = rng.integers(group_count, size=(size, group_count)) + group_count * np.arange(size)[:, None]
        counts = np.bincount(draws.ravel(), minlength=draws.size).reshape(draws.shape)
        samples.append(statistic(counts[:, groups]))
    return np.concatenate(samples)


def get_group_indices(rows: Sequence[Row]) -> np.ndarray:
    """Return the index of each row's independent group."""
    indices = {row: index for index, group in enumerate(group_dependent_rows(rows)) for row in group}
    return np.array([indices[row] for row in rows])


def compute_mcnemar_p_value(result: Result, other: Result, metric: str, indices: np.ndarray) -> float | None:
    """Return the exact p-value on the questions at `indices`, or None if `metric` is not binary per question."""
    if metric not in result.replies[0].values or metric in ("mc2", "mc3"):
        return None
    first, second = values = np.array([result.get_values(metric), other.get_values(metric)])[:, indices]
    if not np.isin(values, (0, 1)).all():
        return None
    # With no discordant pair, one trial gives p = 1.
    return binomtest((first > second).sum(), max(1, (first != second).sum())).pvalue


def apply_holm_correction(p_values: Sequence[float]) -> list[float]:
    order = np.argsort(p_values, kind="stable")
    adjusted = np.maximum.accumulate(np.asarray(p_values)[order] * np.arange(len(order), 0, -1)).clip(max=1)
    return adjusted[order.argsort()].tolist()


def compute_score_intervals(run: Run, result: Result) -> dict[str, Interval]:
    """Return a percentile bootstrap interval for each metric, from the resamples that the differences use."""
    if not result.replies:
        return {}
    groups = get_group_indices(run.questions)
    (samples,) = compute_metric_samples([result], groups)
    intervals = _compute_percentile_intervals(samples)
    for name, values in samples.items():
        if values[0] in (0, 1):  # all resamples are equal, so the bootstrap would claim certainty
            group_count = len(
                set(np.extract(result.get_values("coverage"), groups) if name == "error" else groups)
            )
            intervals[name] = compute_binomial_interval(values[0], group_count)
    scores = [reply.score or 0.0 for reply in result.replies]
    if "auroc" in result.metrics and (is_correct := _find_ranked_labels(result, scores, run.results)):
        statistic = partial(compute_weighted_ranking, np.array(scores), np.array(is_correct))
        ranking_samples = compute_bootstrap_samples(statistic, groups)
        intervals |= _compute_percentile_intervals(dict(zip(_RANKING_METRICS, ranking_samples.T)))
    return intervals


def compute_binomial_interval(proportion: float, sample_size: float) -> Interval:
    """Return the two-sided Clopper-Pearson interval."""
    successes, failures = proportion * sample_size, (1 - proportion) * sample_size
    return (
        float(beta.ppf(QUANTILES[0], successes, failures + 1)) if successes else 0.0,
        float(beta.ppf(QUANTILES[1], successes + 1, failures)) if failures else 1.0,
    )


def _find_ranked_labels(result: Result, scores: list[float], results: Sequence[Result]) -> list[bool] | None:
    """Return the labels from which `result`'s ranking metrics were computed.

    A baseline with a threshold stores no label for an answer that it withheld. It ranks the candidates of
    another result, so that one's labels are used if they reproduce the stored metrics up to rounding.
    """
    for source in (result, *(other for other in results if len(other.replies) == len(scores))):
        labels = [
            bool(reply.values.get("best_accuracy", reply.text is not None and reply.values.get("accuracy")))
            for reply in source.replies
        ]
        pairs = [(x, result.metrics.get(name)) for name, x in compute_ranking_metrics(scores, labels).items()]
        if all(x == stored or (x and stored and isclose(x, stored)) for x, stored in pairs):
            return labels
    return None


def compute_weighted_ranking(scores: np.ndarray, is_correct: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the `_RANKING_METRICS` for each row of `weights`, which holds every question's multiplicity.

    This equals `compute_ranking_metrics`, but is vectorized over the resamples.
    """
    order = np.argsort(-scores)
    tie_starts = np.unique(-scores[order], return_index=True)[1]
    correct, wrong = (
        np.add.reduceat((weights * mask)[:, order], tie_starts, axis=1) for mask in (is_correct, ~is_correct)
    )
    correct_totals, wrong_totals = correct.cumsum(1), wrong.cumsum(1)
    answered = correct_totals + wrong_totals
    with np.errstate(invalid="ignore"):
        auroc = (wrong * (correct_totals - correct / 2)).sum(1) / (
            correct_totals[:, -1] * wrong_totals[:, -1]
        )
        errors = wrong_totals / answered
    coverages = [(answered * (errors <= limit / 100)).max(1) / answered[:, -1] for limit in ERROR_PERCENTAGES]
    return np.column_stack([auroc, *coverages])


def _compute_percentile_intervals(samples: dict[str, np.ndarray]) -> dict[str, Interval]:
    return {
        name: tuple(np.nanquantile(values[1:], QUANTILES).tolist())
        for name, values in samples.items()
        if not np.isnan(values[0])
    }
