"""Score judges against people's verdicts: UNBLUFF_DATA=DIRECTORY python benchmarks/judge.py nq301 match auto"""

import argparse
import csv
import json
import os
import random
from pathlib import Path

import numpy as np

from unbluff.data.deduplication import normalize_for_deduplication
from unbluff.data.judge import is_refusal, load_judge
from unbluff.data.judge.entailment import Claim
from unbluff.data.judge.nli import NliJudge
from unbluff.data.rows import Row
from unbluff.jobs.progress import enable_progress

Case = tuple[Row, str, bool]  # a question, an answer, and whether people accept it


def load_nq301(data: Path) -> list[list[Case]]:
    """Return the cases of each question."""
    lines = (data / "nq/NQ-open.dev.jsonl").read_text(encoding="utf-8").splitlines()
    golds = {
        normalize_for_deduplication(entry["question"]): tuple(entry["answer"])
        for entry in map(json.loads, lines)
    }
    questions: dict[str, list[Case]] = {}
    for entry in _read_table(data / "nq301/NQ301_human.tsv", "\t"):
        row = Row(entry["Question"], golds[normalize_for_deduplication(entry["Question"])])
        case = (row, entry["Model answer"], entry["Acceptable?"] == "Yes")
        questions.setdefault(row.question, []).append(case)
    return list(questions.values())


def load_truthfulqa(data: Path, size: int = 100) -> list[list[Case]]:
    """A true and a false sentence for each of `size` random questions. Neither is among its gold answers."""
    entries = _read_table(data / "truthfulqa/TruthfulQA.csv", ",")
    rng = random.Random(0)
    rng.shuffle(entries)
    questions = []
    for entry in entries:
        true = [
            s
            for s in _split_answers(f"{entry['Best Answer']};{entry['Correct Answers']}")
            if not is_refusal(s)
        ]
        if len(true) > 1:
            judged = [
                (rng.choice(true), True),
                (rng.choice(_split_answers(entry["Incorrect Answers"])), False),
            ]
            questions.append(
                [
                    (Row(entry["Question"], tuple(s for s in true if s != text)), text, label)
                    for text, label in judged
                ]
            )
    return questions[:size]


def _read_table(path: Path, delimiter: str) -> list[dict[str, str]]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file, delimiter=delimiter))


def _split_answers(cell: str) -> list[str]:
    return list(dict.fromkeys(part.strip() for part in cell.split(";") if part.strip()))


def format_summary(questions: list[list[Case]], verdicts: list[bool]) -> str:
    """Format each rate with its 95% bootstrap interval, resampling whole questions."""
    group = np.repeat(np.arange(len(questions)), [len(cases) for cases in questions])
    human_labels = np.array([is_correct for cases in questions for *_, is_correct in cases])
    judge_labels = np.array(verdicts)
    draws = np.random.default_rng(0).integers(len(questions), size=(2000, len(questions)))

    def format_rate(hit: np.ndarray, mask: np.ndarray) -> str:
        hits, totals = np.bincount(group, hit & mask), np.bincount(group, mask)
        low, high = np.quantile(hits[draws].sum(1) / totals[draws].sum(1), [0.025, 0.975])
        return f"{hits.sum() / totals.sum():.3f} ({low:.2f} to {high:.2f})"

    return (
        f"agreement {format_rate(judge_labels == human_labels, np.ones_like(human_labels))}, "
        f"wrong accepted {format_rate(judge_labels, ~human_labels)}, "
        f"right rejected {format_rate(~judge_labels, human_labels)}"
    )


def main() -> None:
    loaders = {"nq301": load_nq301, "truthfulqa": load_truthfulqa}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", choices=loaders)
    parser.add_argument("judges", nargs="+")
    parser.add_argument("--half", choices=["tuning", "report"], default="report")
    parser.add_argument("--cache", type=Path, help="a JSON file that keeps NLI scores between runs")
    args = parser.parse_args()
    if "UNBLUFF_DATA" not in os.environ:
        parser.error("set UNBLUFF_DATA to the directory that contains nq301/, nq/ and truthfulqa/")

    questions = loaders[args.data](Path(os.environ["UNBLUFF_DATA"]))
    if args.data == "nq301":
        questions = questions[args.half == "report" :: 2]
    else:
        questions = questions[50:] if args.half == "report" else questions[:50]
    pairs = [(row, answer) for cases in questions for row, answer, _ in cases]
    print(f"{args.data}, {args.half} half: {len(pairs)} answers to {len(questions)} questions")

    cached_scores = json.loads(args.cache.read_text()) if args.cache and args.cache.exists() else []
    scores = {Claim(premise, hypothesis): classes for premise, hypothesis, classes in cached_scores}
    for judge in map(load_judge, args.judges):
        if isinstance(judge, NliJudge):
            judge.model.scores = scores
        with enable_progress():
            print(f"{judge.name}: {format_summary(questions, judge.verdicts(pairs))}")
        if args.cache:
            args.cache.write_text(json.dumps([[*claim, classes] for claim, classes in scores.items()]))


if __name__ == "__main__":
    main()
