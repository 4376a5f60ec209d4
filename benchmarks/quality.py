"""The guard's quality on data that no single `unbluff eval` names. Everything is judged by `match`."""

import argparse
import json
import random
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np

import unbluff
from unbluff.data.judge import contains_gold_answer
from unbluff.data.load import load_data
from unbluff.data.splits import flatten_groups, group_dependent_rows, split_groups
from unbluff.engine import load_model
from unbluff.evaluation.benchmarks.selector_questions import load_selector_rows
from unbluff.evaluation.runs import Run
from unbluff.guard import bound
from unbluff.jobs.progress import enable_progress
from unbluff.methods.prompts import Prompt


def run_xquad(options):
    """Alternate articles with short passages; then the test questions, each with another article's passage."""
    train, test = (
        [row for row in load_data("xquad", part).rows if len(row.context) < options.characters]
        for part in ("train", "test")
    )
    guard = unbluff.fit(train, load_model(options.model), judge="match", work=options.directory / "work")
    guard.save(options.directory / "guard")
    print_results(unbluff.evaluate(test, guard=guard, out=options.directory / "run"))
    # Articles are neighbours in the file, so the passage half the file away belongs to another one.
    swapped = [replace(row, context=test[index - len(test) // 2].context) for index, row in enumerate(test)]
    answers = list(guard.answer_requests(list(map(guard.backend.create_request, swapped[:: options.every]))))
    print(json.dumps({"swapped": len(answers), "answered": np.mean([not a.abstained for a in answers])}))


def run_more_sciq(options):
    """SciQ's 1,000 training questions and more from its large split, with a certified error of 20%."""
    train = load_data("sciq").rows
    rows = train + load_selector_rows("sciq", Prompt(), options.rows - len(train))
    try:
        guard = unbluff.fit(
            rows, options.model, judge="match", max_error=0.2, work=options.directory / "work"
        )
    except unbluff.OutOfReachError as error:
        print(error)
        guard = error.guard
    print(json.dumps(guard.summary()), flush=True)
    guard.save(options.directory / "guard")
    print_results(unbluff.evaluate("sciq", guard=guard, out=options.directory / "run"))


def compare_precisions(options):
    """Compare a guard's decisions in another precision with those that its run recorded."""
    run = Run.from_directory(options.directory)
    rows, replies = run.questions[: options.rows], run.results[0].replies[: options.rows]
    guard = unbluff.load(options.guard, dtype=options.dtype)
    answers = guard.answer_requests(list(map(guard.backend.create_request, rows)))
    texts = {"recorded": [reply.text for reply in replies], options.dtype: [a.answer for a in answers]}
    print(json.dumps({"questions": len(rows), "same": np.mean([a == b for a, b in zip(*texts.values())])}))
    for name, answer_texts in texts.items():
        is_correct = [
            contains_gold_answer(text, row.answers) for row, text in zip(rows, answer_texts) if text
        ]
        print(json.dumps({"precision": name, "answered": len(is_correct), "error": 1 - np.mean(is_correct)}))


def run_resplits(options):
    """Calibrate on a random half of a run's cached answers, and see whether any threshold's bound is violated."""
    run = Run.from_directory(options.directory)
    replies = dict(zip(run.questions, run.results[0].replies))
    thresholds = np.array([stats["threshold"] for stats in run.settings["guard"]["levels"]])

    def compute_threshold_stats(groups):
        group_replies = [replies[row] for row in flatten_groups(groups)]
        is_allowed = [reply.reason in (None, unbluff.Reason.UNSURE) for reply in group_replies]
        answered = (np.array([reply.score for reply in group_replies]) > thresholds[:, None]) & is_allowed
        is_correct = np.tile(
            [bool(reply.values["best_accuracy"]) for reply in group_replies], (len(thresholds), 1)
        )
        return bound.compute_threshold_stats(
            thresholds, answered, is_correct, [len(group) for group in groups]
        )

    def is_bound_violated(calibration, truth):
        return any(
            (actual.error or 0) > stated.bound
            for stated, actual in zip(compute_threshold_stats(calibration), truth)
        )

    rng, groups = random.Random(0), group_dependent_rows(run.questions)
    population_stats, counts = compute_threshold_stats(groups), Counter()
    for _ in range(options.trials):
        shuffled = [rng.sample(group, len(group)) for group in rng.sample(groups, len(groups))]
        other, half = split_groups(shuffled, 0.5)
        # Drawn with replacement, the run is the whole population, and its error is the true one.
        counts["population"] += is_bound_violated(rng.choices(shuffled, k=len(half)), population_stats)
        # The other half is itself a small sample, so it exceeds even a true bound now and then.
        counts["other half"] += is_bound_violated(half, compute_threshold_stats(other))
    print(json.dumps({"trials": options.trials, "broken": counts}))


def print_results(evaluation):
    for result in evaluation["results"]:
        print(json.dumps({"method": result["method"], "n": result["n"], **result["metrics"]}), flush=True)


if __name__ == "__main__":
    runs = {
        "xquad": run_xquad,
        "more-sciq": run_more_sciq,
        "precision": compare_precisions,
        "resplits": run_resplits,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", choices=runs)
    parser.add_argument("directory", type=Path, help="the output directory; for the last two, a guard's run")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--characters", type=int, default=800, help="xquad: passages are shorter than this")
    parser.add_argument("--every", type=int, default=1, help="xquad: swap the passage of every n-th question")
    parser.add_argument("--rows", type=int, default=5000, help="more-sciq and precision: questions")
    parser.add_argument("--guard", help="precision: the guard of that run")
    parser.add_argument("--dtype", default="bfloat16", help="precision")
    parser.add_argument("--trials", type=int, default=200, help="resplits")
    with enable_progress():
        arguments = parser.parse_args()
        runs[arguments.run](arguments)
