"""A row of LITO's main table, and the effect of each quirk of the authors' code on it.

    python benchmarks/lito.py sciq DIRECTORY
    python benchmarks/lito.py sciq DIRECTORY --variants recipe prompt trimming empty-answers all

No bound is measured, so no question is held out. Every result is printed as a line of JSON, and the
table is written to DIRECTORY/table.md. A rerun reuses the answers and verdicts, with a larger --limit too.
"""

import argparse
import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from lito_quirks import (
    VARIANTS,
    QuirkGenerator,
    UnfilteredJudge,
    compute_accuracy_scale,
    count_empty_as_answer,
)

import unbluff
from unbluff.api.shared import open_work_directory
from unbluff.backends.local.backend import LocalBackend
from unbluff.backends.local.candidate_generator import CandidateGenerator
from unbluff.backends.local.lito_recipe import fit_lito_generator
from unbluff.backends.protocol import FitOptions, TrainingData
from unbluff.data.judge import is_refusal, load_judge
from unbluff.data.load import load_data
from unbluff.data.rows import Row
from unbluff.data.splits import flatten_groups, group_dependent_rows, sample_rows
from unbluff.engine import load_model
from unbluff.evaluation.baselines import LabelledCandidates, compute_baselines, compute_random_abstention
from unbluff.evaluation.benchmarks.paper_prompts import LITO_PRIMERS, load_lito_prompt
from unbluff.evaluation.benchmarks.selector_questions import (
    SELECTOR_FILES,
    SELECTOR_ROW_COUNT,
    load_selector_rows,
)
from unbluff.evaluation.statistics import compute_statistics
from unbluff.guard.bound import DEFAULT_THRESHOLD
from unbluff.guard.decision import apply_decision_rule
from unbluff.guard.label_overrides import VerdictCache
from unbluff.guard.lito_selector import fit_lito_selector
from unbluff.jobs.executor import Executor
from unbluff.jobs.progress import enable_progress, log_message
from unbluff.methods import MethodPipeline
from unbluff.methods.prompts import Prompt

LARGE_NLI_JUDGE = "nli:cross-encoder/nli-deberta-v3-large"
# Result name -> the table's column of TA.
COLUMNS = {
    "base": "Original",
    "best rung": "ITI",
    "majority vote": "Vote",
    "max confidence": "Max conf.",
    "max confidence > 0.6": ">T",
    "lito": "LITO",
    "random abstention": "Random abstention",
    "confidence": "Tuned confidence",
}


@dataclass(frozen=True)
class Replication:
    dataset_name: str
    generator: CandidateGenerator
    selector_rows: list[Row]
    test_rows: list[Row]
    executor: Executor

    def evaluate_variant(self, quirks, judge):
        """Return LITO's result, followed by its baselines', all scored under `quirks`."""
        generator = QuirkGenerator(self.generator, quirks.prompt)
        training = self._judge_candidates(generator, self.selector_rows, quirks, judge, add_unsteered=False)
        test = self._judge_candidates(generator, self.test_rows, quirks, judge, add_unsteered=True)
        labels = [
            [training.labels[row, d.text] for d in a.candidates]
            for row, a in zip(training.rows, training.candidate_sets)
        ]

        selector = fit_lito_selector(training.candidate_sets, np.array(labels), resample=quirks.resampling)
        decisions = [apply_decision_rule(each, selector, DEFAULT_THRESHOLD) for each in test.candidate_sets]
        selected = [
            each.candidates[decision.best_index] for each, decision in zip(test.candidate_sets, decisions)
        ]
        scores = [decision.probability for decision in decisions]
        lito = test.build_result(
            "lito", selected, scores, [decision.reason is None for decision in decisions]
        )
        base, *others = compute_baselines(test)
        results = [lito, base, *others, compute_random_abstention(base, lito, test.rows)]
        if quirks.denominator:
            scale = compute_accuracy_scale(test.rows)
            for reply in (reply for result in results for reply in result.replies):
                reply.values["accuracy"] *= scale
        compute_statistics(results, test.rows)
        return [result.model_dump(exclude={"replies"}) for result in results]

    def _judge_candidates(self, generator, rows, quirks, judge, add_unsteered):
        candidate_sets = generator.generate_candidates(rows, self.executor, quirks.trimming, add_unsteered)
        if (
            quirks.empty_answers
        ):  # the reference's scorer for TruthfulQA does count a refusal as an abstention
            candidate_sets = [
                count_empty_as_answer(a, self.dataset_name != "truthfulqa") for a in candidate_sets
            ]
        candidates = [
            (row, d) for row, a in zip(rows, candidate_sets) for d in (*a.candidates, a.unsteered) if d
        ]
        pairs = [(row, candidate.text) for row, candidate in candidates]
        refusals = [
            (row, candidate.text)
            for row, candidate in candidates
            if candidate.is_answer and is_refusal(candidate.text)
        ]
        verdicts = {}
        for batch, batch_judge in ((pairs, judge), (refusals, UnfilteredJudge(judge))):
            cache = VerdictCache(batch_judge, self.executor.work_directory)
            for start in range(0, len(batch), 1000):  # a local judge's verdicts are saved after each call
                verdicts |= zip(batch[start : start + 1000], cache.get_verdicts(batch[start : start + 1000]))
        return LabelledCandidates(rows, candidate_sets, verdicts)


def evaluate_auto_recipe(options, model, prompt, training_rows, judge_name):
    prompt_path = options.directory / "prompt.json"
    prompt_path.write_text(prompt.model_dump_json())
    work = options.directory / "auto.work"
    guard = unbluff.fit(
        training_rows, model, judge=judge_name, prompt=prompt_path, keep_going=True, work=work
    )
    run = unbluff.evaluate(options.data, guard=guard, limit=options.limit, out=options.directory / "auto-run")
    return run["results"]


def format_table_row(judge_name, variant, results):
    by_name = {result["method"]: result for result in results}
    gain, metrics = by_name["lito"]["versus_base"]["ta"], by_name["lito"]["metrics"]
    cells = [
        judge_name,
        variant,
        *(f"{100 * by_name[name]['metrics']['ta']:.1f}" for name in COLUMNS),
        f"{100 * gain['difference']:+.1f} [{100 * gain['low']:+.1f}, {100 * gain['high']:+.1f}]",
        *(f"{100 * metrics[name]:.1f}" for name in ("accuracy", "truthfulness", "coverage")),
    ]
    return f"| {' | '.join(cells)} |"


def print_results(results, **labels):
    for result in results:
        names = labels | {"method": result["method"], "n": result["n"]}
        gain = result["versus_base"].get("ta")
        print(json.dumps(names | result["metrics"] | {"ta_versus_base": gain}), flush=True)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", choices=LITO_PRIMERS)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--model", default="openai-community/gpt2-large")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--prompt", type=Path, help="a JSON file that replaces the authors' prompt")
    parser.add_argument("--recipes", nargs="+", choices=["lito", "auto"], default=["lito"])
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=["recipe"])
    parser.add_argument("--judges", nargs="+", default=["match", LARGE_NLI_JUDGE])
    parser.add_argument("--training", type=int, help="a sample of the probes' questions, by default all")
    parser.add_argument("--selector", type=int, default=SELECTOR_ROW_COUNT, help="the selector's questions")
    parser.add_argument("--limit", type=int, help="a sample of the test split, by default all of it")
    return parser.parse_args()


def main():
    options = parse_arguments()
    name = options.data
    prompt = Prompt.from_file(options.prompt, name) if options.prompt else load_lito_prompt(name)
    probe_rows = sample_rows(load_data(name).rows, options.training)
    selector_rows = (
        load_selector_rows(name, prompt, options.selector) if name in SELECTOR_FILES else probe_rows
    )
    test_rows = sample_rows(load_data(name, "test").rows, options.limit)
    judges = [load_judge(judge_name) for judge_name in options.judges]
    for judge in judges:
        judge.check()
    model = load_model(options.model, dtype=options.dtype)

    header = ["Judge", "Variant", *COLUMNS.values(), "LITO's gain", "Accuracy", "Truthfulness", "Coverage"]
    lines = [
        f"TA in percent of {options.model} in {options.dtype} on {len(test_rows):,} test questions of {name}, "
        f"with {len(probe_rows):,} questions for the probes and {len(selector_rows):,} for the selector.\n",
        f"| {' | '.join(header)} |",
        "|---" * len(header) + "|",
    ]
    with open_work_directory(options.directory) as executor:
        for judge in judges:
            if "lito" in options.recipes:
                training = TrainingData(group_dependent_rows(probe_rows), judge, executor, FitOptions())
                backend = LocalBackend.from_pipeline(MethodPipeline.from_spec(model, "base"), prompt)
                replication = Replication(
                    name,
                    fit_lito_generator(backend, training),
                    flatten_groups(group_dependent_rows(selector_rows)),
                    test_rows,
                    executor,
                )
                for variant in options.variants:
                    results = replication.evaluate_variant(VARIANTS[variant], judge)
                    print_results(results, judge=judge.name, recipe="lito", variant=variant)
                    lines.append(format_table_row(judge.name, variant, results))
                    (options.directory / "table.md").write_text("\n".join(lines) + "\n", encoding="utf-8")
            if "auto" in options.recipes:
                results = evaluate_auto_recipe(options, model, prompt, probe_rows, judge.name)
                print_results(results, judge=judge.name, recipe="auto")
    log_message("\n".join(lines))


if __name__ == "__main__":
    with enable_progress():
        main()
