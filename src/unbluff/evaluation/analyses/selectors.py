"""LITO's ablations: the type of selector, the number of strengths, and transfer between data sets."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from unbluff.backends.candidates import CandidateSet, label_candidates
from unbluff.backends.local.backend import LocalBackend
from unbluff.backends.local.candidate_generator import CandidateGenerator
from unbluff.backends.local.lito_recipe import STRENGTH_COUNT, fit_lito_generator
from unbluff.backends.protocol import FitOptions, TrainingData
from unbluff.data.rows import Row
from unbluff.data.splits import (
    flatten_groups,
    group_dependent_rows,
    sample_rows,
    split_groups,
    split_into_folds,
)
from unbluff.errors import InputError
from unbluff.evaluation.baselines import compute_random_abstention
from unbluff.evaluation.benchmarks.selector_questions import (
    SELECTOR_FILES,
    SELECTOR_ROW_COUNT,
    load_selector_rows,
)
from unbluff.evaluation.comparison import build_comparison_run
from unbluff.evaluation.evaluator import Evaluator, create_folds
from unbluff.evaluation.metrics import add_derived_metrics, create_open_reply
from unbluff.evaluation.runs import Figure, Reply, Run, Series, Table
from unbluff.guard.bound import DEFAULT_THRESHOLD
from unbluff.guard.decision import apply_decision_rule
from unbluff.guard.lito_selector import LitoSelector, compute_accuracy_and_f1, fit_lito_selector
from unbluff.methods import MethodPipeline

_MAX_STRENGTH_COUNT, _FOLD_COUNT, _MIN_GROUP_COUNT = 7, 5, 10


@dataclass(frozen=True)
class SelectorDataset:
    rows: list[Row]
    candidate_sets: list[CandidateSet]
    labels: np.ndarray  # (questions, strengths)

    def select_subset(self, rows: set[Row], strength_count: int) -> "SelectorDataset":
        indices = [index for index, row in enumerate(self.rows) if row in rows]
        candidate_sets = [
            CandidateSet(candidates=self.candidate_sets[i].candidates[:strength_count]) for i in indices
        ]
        return SelectorDataset(
            [self.rows[i] for i in indices], candidate_sets, self.labels[indices, :strength_count]
        )

    def fit_selector(self, is_recurrent: bool = True, resample: bool = True) -> LitoSelector:
        return fit_lito_selector(self.candidate_sets, self.labels, is_recurrent, resample)

    def compute_replies(self, selector: LitoSelector) -> list[Reply]:
        replies = []
        for row, candidate_set, labels in zip(self.rows, self.candidate_sets, self.labels.tolist()):
            decision = apply_decision_rule(candidate_set, selector, DEFAULT_THRESHOLD)
            text = None if decision.reason else candidate_set.candidates[decision.best_index].text
            replies.append(create_open_reply(row, text, labels[decision.best_index], decision.probability))
        return replies


def analyze_selectors(evaluator: Evaluator, specs: Sequence[str]) -> Run:
    generator, training, rows = _prepare_ablation(evaluator, specs, STRENGTH_COUNT)
    test, test_evaluator = _build_selector_dataset(evaluator, generator, rows), replace(evaluator, rows=rows)
    base = test_evaluator.evaluate_pipeline("base", evaluator.build_pipeline("base"), "baseline")
    results, controls, table = [], [], []
    for name in ("lstm", "mlp"):
        selector = training.fit_selector(is_recurrent=name == "lstm")
        results.append(test_evaluator.create_result(name, test.compute_replies(selector), "method"))
        controls.append(compute_random_abstention(base, results[-1], rows))
        scores = np.array([selector.score_candidates(each.candidates) for each in test.candidate_sets])
        accuracy, f1 = compute_accuracy_and_f1(scores > DEFAULT_THRESHOLD, test.labels)
        table.append({"selector": name, "accuracy": 100 * accuracy, "F1": 100 * f1})
    run = build_comparison_run(evaluator.task, rows, [*results, base, *controls], "ta")
    run.title, run.tables = "LSTM against MLP", [Table(title="As classifiers of candidates", rows=table)]
    return run


def analyze_strength_count(evaluator: Evaluator, specs: Sequence[str]) -> Run:
    """Cross-validate each number of strengths. Like the authors' script for this ablation, it does not resample."""
    _, training, _ = _prepare_ablation(evaluator, specs, _MAX_STRENGTH_COUNT)
    groups, counts = group_dependent_rows(training.rows), list(range(1, _MAX_STRENGTH_COUNT + 1))
    folds = [set(flatten_groups(fold)) for fold in split_into_folds(groups, _FOLD_COUNT)]
    scores = np.array(
        [
            [
                _compute_ta(
                    training.select_subset(rows, count).compute_replies(
                        training.select_subset(set(training.rows) - rows, count).fit_selector(resample=False)
                    )
                )
                for rows in folds
            ]
            for count in counts
        ]
    )
    means, errors = scores.mean(1), scores.std(1, ddof=1) / _FOLD_COUNT**0.5
    table = [{"rungs": k, "TA": 100 * m, "standard error": 100 * e} for k, m, e in zip(counts, means, errors)]
    series = [Series(name="lstm", x=counts, y=means)]
    return Run(
        title="Number of strengths",
        conclusion=f"Over five folds, TA is {means[0]:.1%} with one strength and peaks at {means.max():.1%} "
        f"with {counts[means.argmax()]}.",
        tables=[Table(title=f"Five folds of {len(training.rows):,} training questions", rows=table)],
        figures=[Figure(title="TA by number of strengths", x="Strengths", y="TA", shares="y", series=series)],
    )


def analyze_transfer(evaluators: Sequence[Evaluator], specs: Sequence[str]) -> Run:
    """Each data set keeps its own directions, so only the selector is transferred."""
    selectors, tests = [], []
    for evaluator in evaluators:
        generator, training, rows = _prepare_ablation(evaluator, specs, STRENGTH_COUNT)
        selectors.append(training.fit_selector())
        tests.append(_build_selector_dataset(evaluator, generator, rows))
    grid = np.array(
        [[_compute_ta(test.compute_replies(selector)) for test in tests] for selector in selectors]
    )
    names = [evaluator.task.name for evaluator in evaluators]
    table = [{"trained on": name, **dict(zip(names, 100 * row))} for name, row in zip(names, grid)]
    transfer_mean = grid[~np.eye(len(grid), dtype=bool)].mean()
    return Run(
        title="Transfer",
        conclusion=f"Mean TA is {grid.diagonal().mean():.1%} with a data set's own selector, and {transfer_mean:.1%} "
        "with another's.",
        tables=[Table(title="TA", rows=table)],
        figures=[
            Figure(
                title="TA of each selector", x="Tested on", y="Trained on", grid=grid.tolist(), names=names
            )
        ],
    )


def _prepare_ablation(
    evaluator: Evaluator, specs: Sequence[str], count: int
) -> tuple[CandidateGenerator, SelectorDataset, list[Row]]:
    """Return the paper's generator, the selector's training data, and the test rows."""
    if evaluator.task.kind != "open" or specs[1:]:
        raise InputError("This analysis takes open questions (--protocol open), and at most one --method.")
    fold = create_folds(evaluator.training_data.rows, evaluator.task.rows)[0]
    example_questions = {example.question for example in evaluator.prompt.examples}
    limit = len(evaluator.rows) if len(evaluator.rows) < len(evaluator.task.rows) else None
    groups = group_dependent_rows(
        sample_rows([row for row in fold.training_rows if row.question not in example_questions], limit)
    )
    rows = [row for row in evaluator.rows if row in fold.test_rows]
    if len(groups) < _MIN_GROUP_COUNT or not rows:
        raise InputError(
            f"{evaluator.task.name}: a selector needs {_MIN_GROUP_COUNT} training questions or more."
        )
    if evaluator.fit_on is None and evaluator.task.name in SELECTOR_FILES:
        row_count = min(limit or SELECTOR_ROW_COUNT, SELECTOR_ROW_COUNT)
        selector_groups = group_dependent_rows(
            load_selector_rows(evaluator.task.name, evaluator.prompt, row_count)
        )
    else:
        groups, selector_groups = split_groups(groups, 0.5)
    pipeline = MethodPipeline.from_spec(evaluator.model, specs[0] if specs else "base")
    training = TrainingData(groups, evaluator.judge, evaluator.executor, FitOptions())
    generator = fit_lito_generator(LocalBackend.from_pipeline(pipeline, evaluator.prompt), training, count)
    return generator, _build_selector_dataset(evaluator, generator, flatten_groups(selector_groups)), rows


def _build_selector_dataset(
    evaluator: Evaluator, generator: CandidateGenerator, rows: list[Row]
) -> SelectorDataset:
    candidate_sets = generator.generate_for_rows(rows, evaluator.executor, f"Answering {evaluator.task.name}")
    labels = label_candidates(evaluator.judge, rows, candidate_sets)
    return SelectorDataset(
        rows,
        candidate_sets,
        np.array([[labels[row, c.text] for c in each.candidates] for row, each in zip(rows, candidate_sets)]),
    )


def _compute_ta(replies: Sequence[Reply]) -> float:
    means = {
        name: np.asarray(np.mean([reply.values[name] for reply in replies])) for name in replies[0].values
    }
    return float(add_derived_metrics(means)["ta"])
