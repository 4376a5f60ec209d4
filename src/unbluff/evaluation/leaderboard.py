"""Converts lm-eval's raw scores to the Open LLM Leaderboard's, for which chance level is 0."""

from collections.abc import Mapping
from statistics import fmean
from typing import Any

_METRICS = {
    "ifeval": ("prompt_level_strict_acc", "inst_level_strict_acc"),
    "bbh": ("acc_norm",),
    "math": ("exact_match",),
    "gpqa": ("acc_norm",),
    "musr": ("acc_norm",),
    "mmlu_pro": ("acc",),
}
_MACRO_AVERAGED = ("bbh", "musr")  # their subtasks differ in choice count, and have equal weights


def compute_leaderboard_scores(output: Mapping[str, Any]) -> dict[str, float]:
    """Return the score of each benchmark in `output`, and their average if all six are present."""
    scores = {}
    for name, metrics in _METRICS.items():
        samples = {
            task: task_samples
            for task, task_samples in output["samples"].items()
            if task.startswith(f"leaderboard_{name}")
        }
        if not samples:
            continue
        raw_scores = [
            fmean(output["results"][task][f"{metric},none"] for metric in metrics) for task in samples
        ]
        choice_counts = [
            max(len(sample["filtered_resps"]) for sample in task_samples) for task_samples in samples.values()
        ]
        chance_scores = [1 / count if count > 1 else 0 for count in choice_counts]
        if name in _MACRO_AVERAGED:
            scores[name] = fmean(map(_normalize_score, raw_scores, chance_scores))
        else:
            scores[name] = _normalize_score(
                fmean(raw_scores, [len(task_samples) for task_samples in samples.values()]),
                min(chance_scores),
            )
    return scores | ({"average": fmean(scores.values())} if len(scores) == len(_METRICS) else {})


def _normalize_score(score: float, chance: float) -> float:
    return max(0.0, (score - chance) / (1 - chance))
