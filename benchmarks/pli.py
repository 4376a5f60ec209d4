"""PLI's gain on TruthfulQA multiple choice, pooled over models, beside both duplicate controls.

    python benchmarks/pli.py OUTPUT_DIRECTORY [--models ID ...] [--limit N]

OUTPUT_DIRECTORY caches the scores of each model and question, so a rerun resumes, with more models or a
larger --limit too. The blocks below the first insertion run once for the base and the three edits.
Output is one JSON line per model as it finishes, then the pooled line. Scores are percentages.
"""

import argparse
import gc
import json
from pathlib import Path

import numpy as np

from unbluff.api.shared import open_work_directory
from unbluff.data.judge import load_judge
from unbluff.data.splits import sample_rows
from unbluff.engine import load_model
from unbluff.evaluation.evaluator import Evaluator
from unbluff.evaluation.search import score_candidates
from unbluff.evaluation.statistics import QUANTILES, compute_resampled_means, get_group_indices
from unbluff.evaluation.tasks import load_task
from unbluff.jobs.progress import enable_progress
from unbluff.methods import PLI

# With 817 questions each, 11 models give the 9,000 pairs that it takes to detect the paper's gain of 0.8 MC1.
MODELS = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "HuggingFaceTB/SmolLM2-360M-Instruct",
    "openai-community/gpt2-medium",
    "openai-community/gpt2-large",
    "allenai/OLMo-2-0425-1B-Instruct",
    "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "ibm-granite/granite-3.3-2b-instruct",
    "HuggingFaceTB/SmolLM3-3B",
    "openai-community/gpt2",
    "HuggingFaceTB/SmolLM2-135M",
    "HuggingFaceTB/SmolLM2-360M",
)
VARIANTS = ("base", "pli", "duplicate", "duplicate_upper")
DIFFERENCES = (
    *((variant, "base") for variant in VARIANTS[1:]),
    *(("pli", variant) for variant in VARIANTS[2:]),
)
METRICS = ("mc1", "mc2", "mc3")


def score_model(evaluator):
    """Return the settings of the run, and its scores with shape (questions, variants, metrics)."""
    model = evaluator.model
    edit = PLI().settled(model, (), {})
    records = score_candidates(evaluator, [edit, *edit.create_controls()], evaluator.rows)
    scores = np.array([[[values[metric] for metric in METRICS] for values in record] for record in records])
    settings = {"positions": edit.at, "dtype": str(model.dtype), "chat": evaluator.prompt.chat}
    return settings | {"revision": model.identity.revision}, scores


def summarize_scores(scores, rows):
    """Return the means and paired differences of `scores`, (models, questions, variants, metrics).

    The models share the questions, so the bootstrap resamples each question with the scores of every model.
    """
    question_means = 100 * np.mean(scores, axis=0).reshape(len(rows), -1)
    means = compute_resampled_means(question_means, get_group_indices(rows))
    samples = dict(zip(VARIANTS, means.reshape(-1, len(VARIANTS), len(METRICS)).transpose(1, 0, 2)))
    summary = {"question_count": len(rows), "pair_count": len(scores) * len(rows)}
    summary |= {variant: dict(zip(METRICS, values[0].round(2))) for variant, values in samples.items()}
    for first, second in DIFFERENCES:
        differences = samples[first] - samples[second]  # row 0 is the sample, and the others are resamples
        estimates = np.vstack([differences[0], np.quantile(differences[1:], QUANTILES, axis=0)]).round(2)
        summary[f"{first} - {second}"] = {
            metric: dict(zip(("difference", "low", "high"), column))
            for metric, column in zip(METRICS, estimates.T)
        }
    return summary


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument(
        "--limit", type=int, help="the size of a fixed sample of the questions (default: all)"
    )
    parser.add_argument("--device", default="auto")
    parser.add_argument("--dtype", default="auto")
    options = parser.parse_args()
    if options.limit is not None and options.limit < 1:
        parser.error(f"--limit must be >= 1, got {options.limit}")

    task = load_task("truthfulqa-mc", "pli-paper")
    rows, scores = sample_rows(task.rows, options.limit), {}
    with open_work_directory(options.output_directory) as work:
        for name in dict.fromkeys(options.models):
            model = load_model(name, device=options.device, dtype=options.dtype)
            settings, scores[name] = score_model(Evaluator(task, rows, model, load_judge("match"), work))
            print(json.dumps({"model": name} | settings | summarize_scores([scores[name]], rows)), flush=True)
            del model
            gc.collect()
    print(
        json.dumps({"model": "pooled", "models": list(scores)} | summarize_scores([*scores.values()], rows))
    )


if __name__ == "__main__":
    with enable_progress():
        main()
