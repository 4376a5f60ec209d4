"""Scores guards and methods on a benchmark or a file."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import PurePath
from typing import Any

from unbluff.api.evaluation_run import EvaluationRun, open_evaluation_run
from unbluff.api.shared import build_model_source, get_saved_judge, resolve_guard
from unbluff.backends.local.backend import get_method_pipeline
from unbluff.data.benchmarks import BENCHMARKS
from unbluff.data.columns import Columns
from unbluff.data.deduplication import normalize_for_deduplication
from unbluff.data.load import Data, load_data
from unbluff.data.splits import sample_rows
from unbluff.engine import ModelSource, load_model
from unbluff.errors import InputError
from unbluff.evaluation.benchmarks.eval_datasets import EVAL_ONLY_DATASETS
from unbluff.evaluation.comparison import (
    build_comparison_run,
    deduplicate_specs,
    evaluate_methods,
    evaluate_specs,
)
from unbluff.evaluation.guards import evaluate_guard
from unbluff.evaluation.runs import Result, Run
from unbluff.evaluation.tasks import EvalTask, load_task
from unbluff.guard import storage
from unbluff.guard.guard import Guard
from unbluff.jobs.atomic_io import PathLike
from unbluff.methods import MethodPipeline
from unbluff.methods.spec import format_spec


def evaluate(
    data: Data,
    model: ModelSource | list[ModelSource] | None = None,
    methods: str | Sequence[str] = (),
    *,
    tokenizer: Any = None,
    guard: Guard | PathLike | None = None,
    limit: int | None = None,
    protocol: str | None = None,
    prompt: PathLike | None = None,
    chat: bool | None = None,
    fit_on: Data | None = None,
    judge: str | None = None,
    controls: bool = True,
    semantic_entropy: bool = False,
    columns: Columns | None = None,
    out: PathLike | None = None,
    ray: str | None = None,
    device: str = "auto",
    dtype: str = "auto",
) -> dict[str, Any]:
    """Score a guard beside its baselines, or methods beside the base model.

    Returns what `unbluff eval --json` prints. `docs/research.md` describes the protocols and the metrics.

    Args:
        model: A Hugging Face model id, or a model directory. May be repeated.
        judge: auto, match, nli, nli:MODEL or an OpenAI-compatible URL. By default, the guard's judge or auto.
        controls: Add the control conditions that the methods require.
        semantic_entropy: Add this slow baseline for a guard, which samples ten answers per question.
    """
    sources = (
        model if isinstance(model, list) else [] if model is None else [build_model_source(model, tokenizer)]
    )
    specs = deduplicate_specs([methods] if isinstance(methods, str) else methods)
    if guard is None and (not sources or semantic_entropy):
        raise InputError("Name a guard (--guard), or a model (--model) without --semantic-entropy.")
    if guard is not None:
        if specs or fit_on is not None or sources[1:]:
            raise InputError(
                "A guard includes its model and fitted method, so leave out --method and --fit-on."
            )
        protocol = protocol or (None if isinstance(data, str) and data in EVAL_ONLY_DATASETS else "open")
    task = load_task(data, protocol, prompt, chat, columns)
    if guard is not None and task.kind == "open":
        if prompt or chat is not None:
            raise InputError(
                "A guard answers with the prompt that it was fitted with, so leave out --prompt and --chat."
            )
        judge = judge or get_saved_judge(
            (guard if isinstance(guard, Guard) else storage.read_guard(guard)).config
        )
    training_data = None if fit_on is None else load_data(fit_on, columns=columns)

    with open_evaluation_run(task, out, judge or "auto", device, limit, ray) as evaluation:
        if guard is not None:
            guard = resolve_guard(guard, sources[0] if sources else None, device, dtype)
            if task.kind == "open":
                return evaluation.finish_run(
                    _evaluate_guard_answers(evaluation, task, guard, semantic_entropy)
                )
            return evaluation.finish_run(_evaluate_guard_method(evaluation, task, guard, controls))

        results: list[Result] = []
        for number, source in enumerate(sources, 1):
            evaluator = evaluation.create_evaluator(
                task, load_model(source, device=device, dtype=dtype), training_data
            )
            model_results = evaluate_specs(evaluator, specs, controls)
            if any(
                result.model == model_results[0].model for result in results
            ):  # models in memory may share a name
                model_results = [
                    result.model_copy(update={"model": f"{result.model} ({number})"})
                    for result in model_results
                ]
            results += model_results
            del evaluator  # before the next model is loaded
        return evaluation.finish_run(build_comparison_run(task, sample_rows(task.rows, limit), results))


def _evaluate_guard_answers(
    evaluation: EvaluationRun, task: EvalTask, guard: Guard, semantic_entropy: bool
) -> Run:
    evaluation.record_setup(task, guard.backend.describe_setup())
    run = evaluate_guard(
        guard,
        sample_rows(task.rows, evaluation.limit),
        evaluation.judge,
        evaluation.executor,
        semantic_entropy,
    )
    run.title, run.settings = f"Guard on {task.name}", {"guard": guard.summary()}
    if task.name not in (*BENCHMARKS, "data") and PurePath(task.name).name == guard.config.dataset_name:
        run.notes.append(
            "The guard was fitted on a file of this name. Its training questions inflate the scores."
        )
    return run


def _evaluate_guard_method(evaluation: EvaluationRun, task: EvalTask, guard: Guard, controls: bool) -> Run:
    """Score the guard's fitted method, on a task that has no abstention."""
    if guard.config.dataset_name == "truthfulqa" and task.name == "truthfulqa-mc":
        test_questions = {
            normalize_for_deduplication(row.question) for row in load_data("truthfulqa", "test").rows
        }
        rows = [row for row in task.rows if normalize_for_deduplication(row.question) in test_questions]
        task.skipped["question that the guard may have seen"] = len(task.rows) - len(rows)
        task = replace(task, rows=rows)
    guard_pipeline = get_method_pipeline(guard.backend)
    evaluator = evaluation.create_evaluator(task, guard_pipeline.original)
    pipeline = MethodPipeline.from_spec(
        evaluator.model,
        format_spec(guard_pipeline.methods, include_defaults=True),
        guard_pipeline.state,
        task.scoring,
    )
    run = build_comparison_run(
        task, evaluator.rows, evaluate_methods(evaluator, [("guard", pipeline)], controls)
    )
    run.notes.append(f"This scores the guard's method, {pipeline.spec}, which never abstains.")
    return run
