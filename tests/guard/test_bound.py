"""The bound may fail in at most 5% of trials, at any threshold, however the questions cluster."""

import numpy as np
import pytest
from scipy.stats import binom

from unbluff.data.rows import Row
from unbluff.data.splits import group_dependent_rows, split_groups
from unbluff.guard import bound


def measure_failure_rate(groups, size, declared_size, trials=600):
    """A group's probability is uniform and is its true chance of being right, so the error above t is (1-t)/2."""
    generator, failures = np.random.default_rng(0), 0
    thresholds = bound.select_thresholds(generator.random(1000), groups)
    for _ in range(trials):
        p = generator.random(groups)
        is_correct = np.repeat(
            generator.random(groups) < p, size
        )  # a group's rows are right or wrong together
        answered = np.repeat(p, size) > np.array(thresholds)[:, None]
        sizes = [declared_size] * (groups * size // declared_size)
        threshold_stats = bound.compute_threshold_stats(
            thresholds, answered, np.broadcast_to(is_correct, answered.shape), sizes
        )
        failures += any(stats.bound < (1 - stats.threshold) / 2 for stats in threshold_stats)
    return failures / trials


@pytest.mark.parametrize(("groups", "size"), [(30, 1), (300, 1), (2000, 1), (60, 8)])
def test_bound_is_violated_in_at_most_5_percent_of_trials(groups, size):
    assert measure_failure_rate(groups, size, size) <= 0.05


@pytest.mark.parametrize("is_correlated", [True, False])
@pytest.mark.parametrize("groups", [10, 200])
def test_pooled_bound_is_violated_in_at_most_5_percent_of_trials(groups, is_correlated):
    """Large groups are the easy ones, and the promise is for groups that count equally: an error of 0.3."""
    generator, limits = np.random.default_rng(0), []
    for _ in range(400):
        sizes = generator.choice([3, 9], groups)
        noise = np.repeat(generator.random(groups), sizes) if is_correlated else generator.random(sizes.sum())
        is_correct = (noise > np.repeat(np.where(sizes == 3, 0.5, 0.1), sizes))[None]
        answered = generator.random(is_correct.shape) < 0.7
        limits.append(
            bound.compute_threshold_stats([0.5], answered, is_correct, sizes, is_pooled=True)[0].bound
        )
    assert np.mean(np.array(limits) < 0.3) <= 0.05


def test_pooling_is_tighter_where_a_groups_rows_are_independent():
    is_correct = np.random.default_rng(0).random((8, 500)) > 0.25  # eight thresholds, and 100 groups of five
    first, pooled = (
        [
            stats.bound
            for stats in bound.compute_threshold_stats(
                [0.5] * 8, np.ones_like(is_correct), is_correct, [5] * 100, pooled
            )
        ]
        for pooled in (False, True)
    )
    assert 0.25 < np.mean(pooled) < np.mean(first) - 0.02


def test_bound_is_violated_if_groups_are_ignored():
    assert measure_failure_rate(60, 8, declared_size=1) > 0.3


def test_more_groups_select_more_thresholds():
    assert [len(bound.select_thresholds(np.linspace(0, 1, 100) ** 2, groups)) for groups in (300, 2000)] == [
        8,
        18,
    ]


def test_binomial_bound_is_exact():
    assert binom.cdf(7, 100, bound.compute_binomial_bound(7, 100, test_count=5)) == pytest.approx(0.01)
    assert bound.compute_binomial_bound(0, 0, 5) == bound.compute_binomial_bound(3, 3, 5) == 1


def create_stats(threshold, answered, wrong):
    limit = bound.compute_binomial_bound(wrong, answered, 2)
    return bound.ThresholdStats(
        threshold=threshold, coverage=0.5, error=None, answered=answered, wrong=wrong, bound=limit
    )


def test_threshold_selection_and_growth_estimate_match_the_bounds():
    threshold_stats = [create_stats(0.8, 100, 5), create_stats(0.5, 200, 40)]
    assert [bound.find_certified_threshold(threshold_stats, e).threshold for e in (0.15, 0.3)] == [0.8, 0.5]
    assert bound.find_certified_threshold(threshold_stats, 0.08) is None
    factor = bound.estimate_required_growth(threshold_stats, 0.08)
    assert (
        bound.compute_binomial_bound(5 * factor, 100 * factor, 2)
        <= 0.08
        < bound.compute_binomial_bound(4 * factor, 80 * factor, 2)
    )
    assert "More rows alone would not" in bound.describe_unreachable_error(threshold_stats, 0.04, 1000)


def test_split_keeps_duplicates_and_shared_passages_together():
    rows = [Row(f"Question {i}?", ("a",), f"Passage {i // 4}") for i in range(80)]
    rows += [Row("QUESTION 0", ("a",), "passage 7."), Row("question 3?", ("a",))]
    groups = group_dependent_rows(rows)
    assert sorted(map(len, groups)) == [4] * 18 + [10]
    assert split_groups(group_dependent_rows(rows[::-1]), 0.3) == split_groups(groups, 0.3)
