"""Compares methods with the base and with their controls."""

from collections.abc import Iterable, Sequence

from unbluff.data.rows import Row
from unbluff.errors import InputError
from unbluff.evaluation import scoring
from unbluff.evaluation.baselines import compute_random_abstention
from unbluff.evaluation.evaluator import Evaluator
from unbluff.evaluation.formatting import format_points, get_metric_label
from unbluff.evaluation.runs import Result, Run
from unbluff.evaluation.statistics import compute_statistics
from unbluff.evaluation.tasks import EvalTask
from unbluff.methods import PLI, Edit, MethodPipeline, Penalty, format_spec, parse_spec
from unbluff.methods.pli import DUPLICATE_RATIOS


def deduplicate_specs(specs: Iterable[str]) -> list[str]:
    """Keep the first spelling of each distinct spec. Raise InputError for an invalid one."""
    specs_by_canonical_form: dict[str, str] = {}
    for spec in specs:
        specs_by_canonical_form.setdefault(
            format_spec(parse_spec(spec)), spec.strip() if parse_spec(spec) else "base"
        )
    return list(specs_by_canonical_form.values())


def evaluate_methods(
    evaluator: Evaluator, pipelines: Iterable[tuple[str, MethodPipeline]], controls: bool = True
) -> list[Result]:
    """Return the results of the named `pipelines`, then of the base if it is missing, then of the controls."""
    results, control_notes, has_raw_scores = [], {}, False
    for name, pipeline in pipelines:  # lazily, since each may allocate blocks or a model
        results.append(
            evaluator.evaluate_pipeline(name, pipeline, "baseline" if name == "base" else "method")
        )
        has_raw_scores |= not pipeline.engine.rule.normalised
        if isinstance(pipeline.edit, PLI) and pipeline.edit.blend not in DUPLICATE_RATIOS:
            for control, neighbour in zip(pipeline.edit.create_controls(), ("lower", "upper")):
                control_notes[format_spec([control])] = (
                    f"copies of the {neighbour} neighbours instead of interpolated blocks"
                )
        if not pipeline.scoring and (factor := pipeline.engine.rule.penalty) != 1:
            control_notes[format_spec([Penalty(factor=factor)])] = "the repetition penalty alone"
    if (base := next((result for result in results if result.method == "base"), None)) is None:
        base = evaluator.evaluate_pipeline("base", evaluator.build_pipeline("base"), "baseline")
        results.append(base)
    if not controls:
        return results

    requested_results, task, rows = list(results), evaluator.task, evaluator.rows
    for spec, note in control_notes.items():
        if all(_parse_result_methods(result) != parse_spec(spec) for result in requested_results):
            results.append(evaluator.evaluate_pipeline(spec, evaluator.build_pipeline(spec), "control", note))
    if has_raw_scores:
        length_replies = [
            scoring.score_choices(r, {c: len(c) for c in scoring.get_choices(r)}, task.kind) for r in rows
        ]
        results.append(
            evaluator.create_result(
                "answer length", length_replies, "control", "raw contrast favours long answers"
            )
        )
    if task.kind == "yes-no":
        no_replies = [scoring.score_reasoning(row, "The answer is no.", task.kind) for row in rows]
        results.append(evaluator.create_result("always no", no_replies, "control"))
    if task.kind == "open":
        results += [
            compute_random_abstention(base, result, rows)
            for result in requested_results
            if sum(result.get_values("coverage")) < sum(base.get_values("coverage"))
        ]
    return results


def evaluate_specs(evaluator: Evaluator, specs: Sequence[str], controls: bool = True) -> list[Result]:
    for spec in specs[1:]:  # reject an invalid position or exit before any scoring
        methods = parse_spec(spec)
        for method in methods:
            method.settled(evaluator.model, methods, {})
    return evaluate_methods(evaluator, ((spec, evaluator.build_pipeline(spec)) for spec in specs), controls)


def build_comparison_run(task: EvalTask, rows: Sequence[Row], results: list[Result], metric: str = "") -> Run:
    """Compute the statistics and the conclusion of `results`, which may come from several models."""
    by_methods = {(result.model, _parse_result_methods(result)): result for result in results}
    pli_pairs = [
        (result, by_methods[model, methods[1:]])
        for (model, methods), result in by_methods.items()
        if methods and methods[1:] and isinstance(methods[0], Edit) and (model, methods[1:]) in by_methods
    ]
    compute_statistics(results, rows, pli_pairs)
    metric = metric or task.metric
    conclusion = f"On {len(rows):,} questions, {_format_conclusion(results, metric)}."
    return Run(title=task.name, conclusion=conclusion, metric=metric, results=results, questions=list(rows))


def _format_conclusion(results: Sequence[Result], metric: str) -> str:
    metric_label, has_several_models = get_metric_label(metric), len({r.model for r in results}) > 1

    def format_label(result: Result) -> str:
        return f"{result.method} on {result.model}" if has_several_models else result.method

    def get_difference(result: Result) -> float:
        return result.versus_base[metric].difference

    compared_results = [r for r in results if r.role == "method" and metric in r.versus_base]
    if not compared_results:
        best = max((r for r in results if r.role != "control"), key=lambda r: r.metrics[metric] or 0)
        return f"{format_label(best)} has {metric_label} {best.metrics[metric]:.1%}"
    improved_results = [
        r for r in compared_results if r.versus_base[metric].is_significant and r.versus_base[metric].low > 0
    ]
    best = max(improved_results or compared_results, key=get_difference)
    comparison = best.versus_base[metric]
    effect = "{} points (95% interval {} to {})".format(
        *map(format_points, (comparison.difference, comparison.low, comparison.high))
    )
    # State when Holm's correction overrides the interval.
    if not comparison.is_significant and (comparison.low > 0 or comparison.high < 0):
        effect += (
            f", which may be chance (p = {comparison.p_holm:.2f} by McNemar's test with Holm's correction)"
        )
    if not improved_results:
        if compared_results[1:]:
            return f"no method clearly raises {metric_label}: the best, {format_label(best)}, is at {effect}"
        verb = "lowers" if comparison.is_significant else "does not clearly change"
        return f"{format_label(best)} {verb} {metric_label}: {effect}"
    controls = [r for r in results if r.role == "control" and r.model == best.model]
    if (control := max(controls, key=get_difference, default=None)) and get_difference(
        control
    ) >= comparison.low:
        effect += f", but the control {control.method} is at {format_points(get_difference(control))}"
    return f"{format_label(best)} raises {metric_label} by {effect}"


def _parse_result_methods(result: Result) -> tuple[object, ...] | None:
    try:
        return parse_spec(result.method)
    except InputError:  # a control or a guard, whose name is no spec
        return None
