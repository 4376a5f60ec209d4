"""Layer-level analyses: the cost and KL divergence of inserted blocks, early exits, and head probes."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from unbluff.data.rows import Row
from unbluff.data.splits import sample_rows
from unbluff.engine import Engine, Model, Request, Rule
from unbluff.errors import InputError
from unbluff.evaluation.analyses.sweeps import run_sweep
from unbluff.evaluation.comparison import build_comparison_run, evaluate_methods
from unbluff.evaluation.evaluator import Evaluator
from unbluff.evaluation.formatting import get_metric_label
from unbluff.evaluation.runs import Figure, Run, Series, Table
from unbluff.evaluation.search import create_position_candidates
from unbluff.jobs.executor import Executor
from unbluff.methods import ITI, MethodPipeline, format_spec
from unbluff.methods.iti import PROBE_PROMPT, probe_heads
from unbluff.methods.steering_trainer import attach_wrong_answers

_WARM_UP_ROWS, _KL_ROWS = 4, 100
_MIB = 2**20


def analyze_overhead(evaluator: Evaluator, specs: Sequence[str]) -> Run:
    pli_candidates = (
        [] if specs else create_position_candidates(evaluator.model, [(24,), (24, 28), (8, 24, 28)])
    )
    default_specs = [*(format_spec([pli]) for pli in pli_candidates), "dola", "pli+dola", "icd", "pli+icd"]
    costs = {
        spec: _measure_cost(evaluator, spec) for spec in dict.fromkeys(["base", *(specs or default_specs)])
    }
    base = costs["base"]
    overheads = {spec: 100 * (np.divide(cost[:2], base[:2]) - 1) for spec, cost in costs.items()}
    rows = [
        {"method": spec, "seconds per question": seconds, "more time, %": overheads[spec][0]}
        | {"weights, MiB": weights, "more weights, %": overheads[spec][1]}
        | ({} if peak is None else {"peak on the device, MiB": peak})
        for spec, (seconds, weights, peak) in costs.items()
    ]
    slowest_spec = max(overheads, key=lambda spec: overheads[spec][0])
    return Run(
        title="Overhead",
        conclusion=f"The base takes {base[0]:.3g} s a question, "
        f"and the slowest, {slowest_spec}, {overheads[slowest_spec][0]:.0f}% more.",
        tables=[Table(title=f"Time and memory on {evaluator.model.device}", rows=rows)],
    )


def _measure_cost(evaluator: Evaluator, spec: str) -> tuple[float, float, float | None]:
    """Return the seconds per question, the weights' size in MiB, and the peak CUDA memory in MiB or None."""
    pipeline, on_gpu = evaluator.build_pipeline(spec), evaluator.model.device.type == "cuda"
    if pipeline.steering:
        raise InputError(f"overhead would time the fitting of {spec}. Name methods that need none.")
    for model in (evaluator.model, *pipeline.engine.streams):
        model.prefix_cache.clear(model.prefix_cache.budget)
    if on_gpu:
        torch.cuda.reset_peak_memory_stats(evaluator.model.device)
    # Disable the result cache. Results are copied to the CPU, which synchronizes the device.
    uncached_evaluator = replace(evaluator, executor=Executor())
    uncached_evaluator.compute_replies(spec, pipeline, evaluator.rows[:_WARM_UP_ROWS])
    start = time.perf_counter()
    uncached_evaluator.compute_replies(spec, pipeline, evaluator.rows)
    seconds = (time.perf_counter() - start) / len(evaluator.rows)
    networks = [model.network for model in dict.fromkeys(pipeline.engine.streams)]
    size = sum(x.numel() * x.element_size() for n in networks for x in (*n.parameters(), *n.buffers()))
    peak = torch.cuda.max_memory_allocated(evaluator.model.device) / _MIB if on_gpu else None
    return seconds, size / _MIB, peak


def analyze_kl(evaluator: Evaluator, specs: Sequence[str]) -> Run:
    specs = specs or ["pli", format_spec(create_position_candidates(evaluator.model, [(4, 8)]))]
    run = run_sweep("KL between layers", evaluator, specs)
    means = {
        spec: _compute_mean_divergences(evaluator, evaluator.build_pipeline(spec))
        for spec in (r.method for r in run.results)
    }
    metric = evaluator.task.metric
    rows = [
        {"method": r.method, "KL(second last ‖ last)": means[r.method][0, -1]}
        | {
            "KL(last ‖ second last)": means[r.method][1, -1],
            get_metric_label(metric): 100 * (r.metrics[metric] or 0),
        }
        for r in run.results
    ]
    series = [
        Series(name=spec, x=list(range(1, x.shape[1] + 1)), y=x[0], style="line") for spec, x in means.items()
    ]
    kl_summary = ", ".join(f"{x[0, -1]:.3g} for {spec}" for spec, x in means.items())
    run.conclusion = f"The KL between the last two blocks is {kl_summary}."
    run.tables = [Table(title="The last two blocks", rows=rows)]
    caption = "One normal distribution is fitted to each block's output on a prompt."
    run.figures = [
        Figure(title="KL from the block before", caption=caption, x="Block", y="KL", log=True, series=series)
    ]
    return run


def compute_gaussian_kl(states: Tensor) -> Tensor:
    """Return the KL between adjacent exits of `states`, (tokens, exits, width), both ways: (2, exits - 1)."""
    std, mean = torch.std_mean(states.double(), (0, 2), correction=0)
    lower, upper = (
        torch.distributions.Normal(mean[exit_slice], std[exit_slice])
        for exit_slice in (slice(-1), slice(1, None))
    )
    return torch.stack(
        [torch.distributions.kl_divergence(*pair) for pair in ((lower, upper), (upper, lower))]
    )


def _compute_mean_divergences(evaluator: Evaluator, pipeline: MethodPipeline) -> np.ndarray:
    model, prompt = pipeline.model, evaluator.prompt

    def compute_divergences(batch: Sequence[Row]) -> Iterator[list[list[float]]]:
        prompts = (prompt.encode_question(model.tokenizer, row.question, row.context) for row in batch)
        exits = tuple(range(1, model.depth + 1))
        results = Engine([model]).score_requests(
            Request(ids[:1], [*ids[1:], 0], exits=exits) for ids in prompts
        )
        return (compute_gaussian_kl(result.exits).tolist() for result in results if result.exits is not None)

    rows, key = sample_rows(evaluator.rows, _KL_ROWS), ("kl", pipeline.cache_key, prompt)
    divergences = evaluator.executor.map_items(
        f"KL of {pipeline.spec}", compute_divergences, rows, list[list[float]], key
    )
    return np.mean(list(divergences), 0)


def analyze_exits(evaluator: Evaluator, specs: Sequence[str]) -> Run:
    depth, metric = evaluator.model.depth, evaluator.task.metric
    indices = sorted({max(1, round(depth * paper_index / 32)) for paper_index in (16, 22, 26, 30, 32)})
    pipelines = {spec: evaluator.build_pipeline(spec) for spec in ["base", *(specs or ["pli"])]}
    if any(pipeline.contrast for pipeline in pipelines.values()):
        raise InputError("A contrast sets the scores itself, so it cannot be read at an early exit.")
    names = {(spec, i): spec if i == depth else f"{spec}, exit {i}" for spec in pipelines for i in indices}
    named_pipelines = (
        (name, _build_early_exit_pipeline(pipelines[spec], index, evaluator.model))
        for (spec, index), name in names.items()
    )
    run = build_comparison_run(
        evaluator.task, evaluator.rows, evaluate_methods(evaluator, named_pipelines, controls=False)
    )
    scores = {result.method: result.metrics[metric] for result in run.results}
    series = [Series(name=spec, x=indices, y=[scores[names[spec, i]] for i in indices]) for spec in pipelines]
    caption = "An inserted block moves the exits above it. They keep their original numbers here."
    run.title = "Early exits"
    run.figures = [
        Figure(
            title="Score by exit",
            caption=caption,
            x="Exit",
            y=get_metric_label(metric),
            shares="y",
            series=series,
        )
    ]
    return run


def _build_early_exit_pipeline(pipeline: MethodPipeline, index: int, original: Model) -> MethodPipeline:
    if index == original.depth:
        return pipeline
    edited_index = pipeline.edit.map_exit_index(index, original.depth) if pipeline.edit else index
    rule = Rule(lambda readings: readings[0].at_exit(edited_index), exits=(edited_index,))
    return replace(pipeline, engine=Engine([pipeline.model], rule))


def analyze_probes(evaluator: Evaluator, specs: Sequence[str]) -> Run:
    rows = sample_rows(evaluator.training_data.rows, min(len(evaluator.rows), ITI().questions))
    figures, best_head_summaries = [], []
    for spec in specs or ["base"]:
        pipeline = evaluator.build_pipeline(spec).with_steering(None)
        labelled_rows = attach_wrong_answers(
            pipeline, evaluator.prompt, rows, evaluator.judge, evaluator.executor
        )
        probes = probe_heads(pipeline.model, PROBE_PROMPT, labelled_rows)
        accuracy, true_fraction = probes.accuracy, float(probes.is_true.float().mean())
        block, head = divmod(int(accuracy.argmax()), accuracy.shape[1])
        best_head_summaries.append(f"{accuracy.max():.0%} under {spec} (block {block}, head {head})")
        majority_accuracy = max(true_fraction, 1 - true_fraction)
        caption = f"On held-out questions. Predicting the majority label gives about {majority_accuracy:.0%}."
        title = f"Probe accuracy, {spec}"
        figures.append(Figure(title=title, caption=caption, x="Head", y="Block", grid=accuracy.tolist()))
    conclusion = (
        f"The best head tells true answers from false ones with accuracy {', '.join(best_head_summaries)}."
    )
    return Run(title="Head probes", conclusion=conclusion, figures=figures)
