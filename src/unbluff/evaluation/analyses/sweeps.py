"""Analyses that compare variants of one method."""

from collections import Counter
from collections.abc import Sequence
from typing import get_args

from unbluff.errors import InputError
from unbluff.evaluation.comparison import build_comparison_run, evaluate_specs
from unbluff.evaluation.evaluator import Evaluator
from unbluff.evaluation.formatting import get_metric_label
from unbluff.evaluation.runs import Figure, Run, Series, Table, classify_change
from unbluff.evaluation.search import PAPER_POSITION_SETS, create_position_candidates
from unbluff.methods import PLI, Steering, find_method, format_spec, parse_spec
from unbluff.methods.interpolation import Blend
from unbluff.methods.iti import PAPER_STRENGTH


def analyze_positions(evaluator: Evaluator, specs: Sequence[str]) -> Run:
    candidates = create_position_candidates(
        evaluator.model, PAPER_POSITION_SETS, find_method(parse_spec(_get_single_spec(specs, "pli")), PLI)
    )
    run = run_sweep(
        "Positions", evaluator, _create_variant_specs(specs, [{"at": pli.at} for pli in candidates])
    )
    base, *scores = (result.metrics[run.metric] for result in run.results)
    counts = [len(pli.at or ()) for pli in candidates]
    series = [
        Series(name="a set of positions", x=counts, y=scores, style="points"),
        Series(name="base", x=[min(counts), max(counts)], y=[base, base], style="guide"),
    ]
    name = get_metric_label(run.metric)
    run.figures = [Figure(title="Number of blocks", x="Blocks inserted", y=name, shares="y", series=series)]
    return run


def analyze_blends(evaluator: Evaluator, specs: Sequence[str]) -> Run:
    return run_sweep(
        "Blends",
        evaluator,
        _create_variant_specs(specs, [{"blend": blend} for blend in (*get_args(Blend), "mix")]),
    )


def analyze_strength(evaluator: Evaluator, specs: Sequence[str]) -> Run:
    methods = parse_spec(_get_single_spec(specs, "iti(direction=probe_weight)"))
    if not (steering := find_method(methods, Steering)):
        raise InputError(f"strength needs a method that steers, such as iti or learned, got {specs[0]!r}.")
    reference_strength = PAPER_STRENGTH if steering.strength is None else steering.strength
    strengths = [round(reference_strength * step / 3, 4) for step in range(6)]
    steered_specs = [
        format_spec([m.model_copy(update={"strength": value}) if m is steering else m for m in methods])
        for value in strengths[1:]
    ]
    unsteered_spec = format_spec([method for method in methods if method is not steering])
    run = run_sweep("Steering strength", evaluator, [unsteered_spec, *steered_specs])
    scores = [result.metrics[run.metric] for result in run.results[-len(strengths) :]]
    series, name = [Series(name=steering.name, x=strengths, y=scores)], get_metric_label(run.metric)
    run.figures = [Figure(title="Score by strength", x="Strength", y=name, shares="y", series=series)]
    return run


def analyze_cases(evaluator: Evaluator, specs: Sequence[str]) -> Run:
    spec = _get_single_spec(specs, "pli")
    if spec == "base":
        raise InputError("cases compares a method with the base, so --method must not be base.")
    run = run_sweep("Case study", evaluator, [spec])
    base, method = run.results
    counts = Counter(map(classify_change, base.replies, method.replies))
    run.conclusion = (
        f"{spec} repairs {counts['repaired']:,} answers and breaks {counts['broken']:,}. {run.conclusion}"
    )
    rows = [
        {"change": kind, "question": row.question, "expected": " | ".join(row.answers)}
        | {"base": before.text, spec: after.text}
        for kind in ("repaired", "broken")
        for row, before, after in zip(run.questions, base.replies, method.replies)
        if classify_change(before, after) == kind
    ]
    run.tables = [Table(title="Where the verdict changes", rows=rows)] if rows else []
    return run


def run_sweep(title: str, evaluator: Evaluator, specs: Sequence[str]) -> Run:
    results = evaluate_specs(evaluator, list(dict.fromkeys(["base", *specs])), controls=False)
    return build_comparison_run(evaluator.task, evaluator.rows, results).model_copy(update={"title": title})


def _create_variant_specs(specs: Sequence[str], changes: Sequence[dict[str, object]]) -> list[str]:
    """Return one spec per entry of `changes`, applied to the method's PLI or to a default one."""
    methods = parse_spec(_get_single_spec(specs, "pli"))
    pli = find_method(methods, PLI) or PLI()
    return [
        format_spec([pli.model_copy(update=update), *(m for m in methods if m is not pli)])
        for update in changes
    ]


def _get_single_spec(specs: Sequence[str], default: str) -> str:
    if specs[1:]:
        raise InputError(f"This analysis takes one --method, got {list(specs)}.")
    return specs[0] if specs else default
