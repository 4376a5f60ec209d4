"""Searches PLI's settings on a development split, and evaluates the winner once on the test split."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import batched
from math import ceil, log2
from statistics import fmean

from unbluff.data.rows import Row
from unbluff.data.splits import flatten_groups, group_dependent_rows, split_groups
from unbluff.engine import Engine, Model
from unbluff.engine.hidden_state_cache import HiddenStateCache
from unbluff.errors import InputError
from unbluff.evaluation import scoring
from unbluff.evaluation.comparison import build_comparison_run, evaluate_specs
from unbluff.evaluation.evaluator import Evaluator
from unbluff.evaluation.formatting import get_metric_label
from unbluff.evaluation.runs import Run, Table
from unbluff.evaluation.tasks import EvalTask, TaskKind
from unbluff.jobs.code_hash import hash_class
from unbluff.methods import PLI, MethodPipeline, Prompt, format_spec

# Both lists are for 32 blocks.
PAPER_POSITION_SETS = (
    *((12,), (24,), (12, 16), (24, 28), (12, 16, 28), (12, 24, 28), (12, 16, 24, 28)),
    *((12, 16, 20, 24, 28), (4, 12, 16, 24, 28)),
)
_EXTRA_POSITION_SETS = (
    *((4,), (8,), (16,), (20,), (28,), (4, 8), (16, 20), (20, 24), (20, 28), (8, 24, 28), (20, 24, 28)),
)
_VARIANTS = {"blend": ("lerp", "bcerp_sphere", "mix"), "k": (2.0, 8.0), "c": (0.25, 0.5)}
_MIN_PRUNING_ROW_COUNT = 16  # no candidate is pruned on fewer rows
_CHUNK_CHARACTERS = 100_000  # bounds the memory of the hidden-state cache
Metrics = dict[str, float]


def create_position_candidates(
    model: Model,
    position_sets: Sequence[Sequence[int]] = (*PAPER_POSITION_SETS, *_EXTRA_POSITION_SETS),
    template: PLI | None = None,
) -> list[PLI]:
    """Return a copy of `template` for each distinct set of positions, scaled to valid positions of `model`."""
    return list(
        dict.fromkeys((template or PLI()).scale_positions(positions, model) for positions in position_sets)
    )


def split_development_test(task: EvalTask, rows: Sequence[Row]) -> tuple[list[Row], list[Row]]:
    """Return the development and test rows. Raise InputError if `task` or `rows` cannot be searched."""
    if not task.scoring:
        raise InputError(
            "search scores given choices: use truthfulqa-mc, FACTOR, or a file with wrong answers."
        )
    development_rows, test_rows = split_groups(group_dependent_rows(rows), 0.5)
    if len(test_rows) < 5:
        raise InputError(
            f"search needs at least ten independent questions, got {len(development_rows) + len(test_rows)}. "
            "Add data or raise limit: a useful result takes several hundred."
        )
    return flatten_groups(development_rows), flatten_groups(test_rows)


def search_pli_settings(evaluator: Evaluator, candidates: Sequence[PLI] = ()) -> Run:
    """Without `candidates`, search sets of positions, and then the best set's blend and schedule."""
    development_rows, test_rows = split_development_test(evaluator.task, evaluator.rows)
    model, development_evaluator = evaluator.model, replace(evaluator, rows=development_rows)
    for candidate in candidates:  # reject an invalid position or ratio before any scoring
        candidate.settled(model, (), {}).compute_ratios(model.depth)
    ranked, metrics = run_successive_halving(
        development_evaluator, candidates or create_position_candidates(model)
    )
    if not candidates and (best_candidate := ranked[0]):
        variants = [
            best_candidate.model_copy(update={key: x}) for key, values in _VARIANTS.items() for x in values
        ]
        finalists, variant_metrics = run_successive_halving(
            development_evaluator, [best_candidate, *variants]
        )
        ranked, metrics = list(dict.fromkeys(finalists + ranked)), metrics | variant_metrics

    winner, metric = _format_candidate(ranked[0]), evaluator.task.metric
    run = build_comparison_run(
        evaluator.task, test_rows, evaluate_specs(replace(evaluator, rows=test_rows), [winner])
    )
    winner_label = winner if ranked[0] else "inserting nothing"
    run.conclusion = (
        f"Of {len(ranked)} candidates, {winner_label} did best on {len(development_rows):,} development questions. "
        + run.conclusion.replace(" questions", " others", 1)
    )
    rows = [
        {"candidate": _format_candidate(candidate), "questions": len(metrics[candidate])}
        | {f"{get_metric_label(metric)} on them": 100 * _compute_metric_means(metrics[candidate])[0]}
        | {"base on them": 100 * _compute_metric_means(metrics[None][: len(metrics[candidate])])[0]}
        for candidate in ranked
    ]
    run.tables = [Table(title="Development scores, which are biased in favour of the winner", rows=rows)]
    run.settings = {"winner": winner, "development_questions": len(development_rows)}
    return run


def run_successive_halving(
    evaluator: Evaluator, candidates: Sequence[PLI]
) -> tuple[list[PLI | None], dict[PLI | None, list[Metrics]]]:
    """Prune the worse half of `candidates` each time that the number of questions doubles.

    None is the base, which is never pruned and wins ties. Return all of them, best first, and their metrics.
    """
    rows, remaining, depth = evaluator.rows, list(dict.fromkeys(candidates)), evaluator.model.depth
    metrics: dict[PLI | None, list[Metrics]] = {candidate: [] for candidate in (None, *remaining)}

    def get_sort_key(candidate: PLI | None) -> tuple[float, ...]:
        block_count = len(candidate.get_positions(depth)) if candidate else 0
        return len(metrics[candidate]), *_compute_metric_means(metrics[candidate]), -block_count

    round_count = int(max(0, min(log2(len(remaining)) - 1, log2(len(rows) / _MIN_PRUNING_ROW_COUNT))))
    for remaining_rounds in range(round_count, -1, -1):
        chunk = rows[len(metrics[None]) : ceil(len(rows) / 2**remaining_rounds)]
        for record in score_candidates(evaluator, remaining, chunk):
            for candidate, row_metrics in zip((None, *remaining), record):
                metrics[candidate].append(row_metrics)
        remaining = sorted(remaining, key=get_sort_key, reverse=True)[: ceil(len(remaining) / 2)]
    return sorted(metrics, key=get_sort_key, reverse=True), metrics


def score_with_shared_layers(
    model: Model,
    candidates: Sequence[PLI],
    prompt: Prompt,
    rows: Sequence[Row],
    kind: TaskKind,
    length_normalized: bool,
) -> list[list[Metrics]]:
    """Return each row's metrics for the base and each candidate. Only the base runs the shared layers."""
    first_layer_indices = [
        min(candidate.settled(model, (), {}).get_positions(model.depth)) + 1 for candidate in candidates
    ]
    hidden_state_cache = HiddenStateCache(model, set(first_layer_indices))

    def score_model(stream: Model) -> list[Metrics]:
        pipeline = MethodPipeline(model, (), Engine([stream]), {}, scoring=True)
        return [
            r.values
            for r in pipeline.engine.run_tasks(
                scoring.create_choice_task(pipeline, prompt, row, kind, length_normalized) for row in rows
            )
        ]

    columns = [score_model(hidden_state_cache.model)]
    columns += [
        score_model(hidden_state_cache.attach_cached_layers(candidate.edit(model), first_layer_index))
        for candidate, first_layer_index in zip(candidates, first_layer_indices)
    ]
    return [list(record) for record in zip(*columns)]


def score_candidates(
    evaluator: Evaluator, candidates: list[PLI], rows: Sequence[Row]
) -> Iterator[list[Metrics]]:
    """Yield, for each row, the metrics of the base and then of each candidate. `evaluator.executor` caches them."""
    model, prompt, kind, length_normalized = (
        evaluator.model,
        evaluator.prompt,
        evaluator.task.kind,
        evaluator.task.length_normalized,
    )
    mean_characters = fmean(
        len("".join([r.question, r.context or "", *scoring.get_choices(r)])) for r in rows
    )
    chunk_size = ceil(_CHUNK_CHARACTERS / mean_characters)

    def score_rows(batch: Sequence[Row]) -> Iterator[list[Metrics]]:
        for chunk in batched(batch, chunk_size):
            yield from score_with_shared_layers(model, candidates, prompt, chunk, kind, length_normalized)

    code_hashes = [hash_class(type(candidate)) for candidate in candidates]
    key = (
        "search",
        evaluator.build_pipeline("base").cache_key,
        candidates,
        code_hashes,
        prompt,
        kind,
        length_normalized,
    )
    return evaluator.executor.map_items(
        f"Scoring {len(candidates)} candidates", score_rows, rows, list[Metrics], key
    )


def _compute_metric_means(metrics: Sequence[Metrics]) -> list[float]:
    return [fmean(row_metrics[name] for row_metrics in metrics) for name in metrics[0]]


def _format_candidate(candidate: PLI | None) -> str:
    return format_spec([candidate] if candidate else [])
