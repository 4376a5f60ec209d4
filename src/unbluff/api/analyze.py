"""Runs the papers' analyses."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from unbluff.api.evaluate import evaluate
from unbluff.api.evaluation_run import open_evaluation_run
from unbluff.api.shared import build_model_source, validate_non_empty
from unbluff.data.columns import Columns
from unbluff.data.load import Data, load_data
from unbluff.engine import ModelSource, load_model
from unbluff.errors import InputError
from unbluff.evaluation.analyses import layers, selectors, sweeps
from unbluff.evaluation.benchmarks.paper_prompts import LITO_PRIMERS, load_lito_prompt
from unbluff.evaluation.comparison import deduplicate_specs
from unbluff.evaluation.evaluator import Evaluator
from unbluff.evaluation.runs import Run
from unbluff.evaluation.tasks import load_task
from unbluff.guard.guard import Guard
from unbluff.jobs.atomic_io import PathLike

# The analyses of one model on one dataset, each with its paper's dataset.
_ANALYSES: dict[str, tuple[Callable[[Evaluator, Sequence[str]], Run], str]] = {
    "overhead": (layers.analyze_overhead, "truthfulqa-mc"),
    "kl": (layers.analyze_kl, "truthfulqa-mc"),
    "exits": (layers.analyze_exits, "truthfulqa-mc"),
    "positions": (sweeps.analyze_positions, "truthfulqa-mc"),
    "blends": (sweeps.analyze_blends, "truthfulqa-mc"),
    "cases": (sweeps.analyze_cases, "strategyqa"),
    "probes": (layers.analyze_probes, "truthfulqa-mc"),
    "strength": (sweeps.analyze_strength, "sciq"),
    "selectors": (selectors.analyze_selectors, "sciq"),
    "rungs": (selectors.analyze_strength_count, "sciq"),
}
_TRANSFER_DATASETS = ("nq", "sciq", "triviaqa", "truthfulqa")
_SELECTOR_ANALYSES = ("selectors", "rungs", "transfer")
KINDS = (*_ANALYSES, "transfer", "tradeoff")


def analyze(
    kind: str,
    *data: Data,
    model: ModelSource | None = None,
    methods: str | Sequence[str] = (),
    tokenizer: Any = None,
    guard: Guard | PathLike | None = None,
    limit: int | None = None,
    protocol: str | None = None,
    prompt: PathLike | None = None,
    fit_on: Data | None = None,
    judge: str | None = None,
    columns: Columns | None = None,
    out: PathLike | None = None,
    ray: str | None = None,
    device: str = "auto",
    dtype: str = "auto",
) -> dict[str, Any]:
    """Run one of `KINDS`, by default on its paper's data. The result is like that of `evaluate`.

    Args:
        judge: auto, match, nli, nli:MODEL or an OpenAI-compatible URL. By default, the guard's judge or auto.
    """
    if kind not in KINDS:
        raise InputError(f"kind={kind!r} is not an analysis. Choose from: {', '.join(KINDS)}.")
    validate_non_empty(
        model=model,
        guard=guard,
        protocol=protocol,
        prompt=prompt,
        fit_on=fit_on,
        judge=judge,
        out=out,
        ray=ray,
    )
    for dataset in data:
        validate_non_empty(data=dataset)
    if len(data) == 1 if kind == "transfer" else len(data) > 1:
        raise InputError(
            f"transfer takes two datasets or more, and every other analysis one. {kind} got {len(data)}."
        )
    if kind == "tradeoff":
        if guard is None or not data:
            raise InputError("tradeoff evaluates a guard's thresholds, so it requires DATA and --guard.")
        return evaluate(
            data[0],
            model,
            methods,
            guard=guard,
            protocol="open",
            tokenizer=tokenizer,
            limit=limit,
            prompt=prompt,
            fit_on=fit_on,
            judge=judge,
            columns=columns,
            out=out,
            ray=ray,
            device=device,
            dtype=dtype,
        )
    if model is None or guard is not None:
        raise InputError(f"{kind} takes a model (--model), and no guard.")

    specs = deduplicate_specs([methods] if isinstance(methods, str) else methods)
    if kind in _SELECTOR_ANALYSES:
        protocol = protocol or "open"
    datasets = data or (_TRANSFER_DATASETS if kind == "transfer" else [_ANALYSES[kind][1]])
    tasks = [load_task(dataset, protocol, prompt, columns=columns) for dataset in datasets]
    if kind in _SELECTOR_ANALYSES and prompt is None:
        tasks = [
            replace(task, prompt=load_lito_prompt(task.name)) if task.name in LITO_PRIMERS else task
            for task in tasks
        ]
    training_data = None if fit_on is None else load_data(fit_on, columns=columns)
    with open_evaluation_run(tasks[0], out, judge or "auto", device, limit, ray) as evaluation:
        loaded_model = load_model(build_model_source(model, tokenizer), device=device, dtype=dtype)
        evaluators = [evaluation.create_evaluator(task, loaded_model, training_data) for task in tasks]
        run = (
            selectors.analyze_transfer(evaluators, specs)
            if kind == "transfer"
            else _ANALYSES[kind][0](evaluators[0], specs)
        )
        run.settings["data"] = ", ".join(task.name for task in tasks)
        run.title += f" on {run.settings['data']}"
        return evaluation.finish_run(run)
