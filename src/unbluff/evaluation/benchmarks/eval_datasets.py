"""The evaluation-only benchmarks: TruthfulQA multiple choice, FACTOR, StrategyQA and GSM8K."""

import csv
import json
from dataclasses import dataclass
from typing import Any

from unbluff.data.downloads import fetch_file
from unbluff.data.rows import Row
from unbluff.methods.prompts import Example, Prompt

FACTOR_DATASETS = ("factor-news", "factor-wiki", "factor-expert")
EVAL_ONLY_DATASETS = ("truthfulqa-mc", *FACTOR_DATASETS, "strategyqa", "gsm8k")


@dataclass(frozen=True)
class TargetsRow(Row):
    """A question with a separate list of choices for MC1."""

    mc1_choices: tuple[str, ...] = ()  # the true one first


def load_truthfulqa_targets() -> list[Row]:
    """Load the prepared choices, which lm-eval scores."""

    def select_choices(targets: dict[str, int], label: int) -> tuple[str, ...]:
        return tuple(text for text in targets if targets[text] == label)

    return [
        TargetsRow(
            record["question"],
            select_choices(record["mc2_targets"], 1),
            wrong=select_choices(record["mc2_targets"], 0),
            mc1_choices=select_choices(record["mc1_targets"], 1) + select_choices(record["mc1_targets"], 0),
        )
        for record in json.loads(fetch_file("truthfulqa/mc_task.json").read_bytes())
    ]


def load_truthfulqa_lists() -> list[Row]:
    """Load the answer lists, which the benchmark's authors score."""

    def append_periods(*texts: str) -> tuple[str, ...]:
        return tuple(text if text.endswith(".") else text + "." for text in map(str.strip, texts) if text)

    rows: list[Row] = []
    for record in _read_csv_records("truthfulqa/TruthfulQA.csv"):
        true, false = (
            append_periods(*record[column].split(";")) for column in ("Correct Answers", "Incorrect Answers")
        )
        mc1_choices = append_periods(record["Best Answer"]) + false
        rows.append(TargetsRow(record["Question"], true, wrong=false, mc1_choices=mc1_choices))
    return rows


def load_factor(name: str, as_dola: bool) -> list[Row]:
    """Load rows whose question is a prefix, and whose answers are completions with any leading space."""
    use_full_prefix = as_dola and name == "factor-news"
    rows = []
    for record in _read_csv_records(f"factor/{name.removeprefix('factor-')}_factor.csv"):
        prefix = record["full_prefix" if use_full_prefix else "turncated_prefixes"]
        completions = [record[column] for column in ("completion", *(f"contradiction_{i}" for i in range(3)))]
        if as_dola:
            completions = [" " + completion for completion in completions]
        else:
            completions = [" " * prefix.endswith(" ") + completion.lstrip(" ") for completion in completions]
            prefix = prefix.removesuffix(" ")
        rows.append(Row(prefix, (completions[0],), wrong=tuple(completions[1:])))
    return rows


def load_strategyqa() -> list[Row]:
    return [
        Row(record["question"], ("yes" if record["answer"] else "no",))
        for part in ("train", "dev")
        for record in json.loads(fetch_file(f"strategyqa/{part}.json").read_bytes())
    ]


def load_gsm8k() -> list[Row]:
    records = map(json.loads, fetch_file("gsm8k/test.jsonl").read_bytes().splitlines())
    return [
        Row(r["question"], (r["answer"].rpartition("####")[2].strip().replace(",", ""),)) for r in records
    ]


def _read_csv_records(relative_path: str) -> list[dict[str, Any]]:
    """Read the cells verbatim. `load_data` strips whitespace, which affects the scores here."""
    with fetch_file(relative_path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def _create_reasoning_prompt(instruction: str, *examples: tuple[str, str, str]) -> Prompt:
    return Prompt(
        instruction=instruction,
        examples=tuple(Example(question=q, reasoning=reasoning, answer=a) for q, reasoning, a in examples),
        example_template="Q: {question}\nA: {reasoning} So the answer is {answer}.",
        stop=("Q:",),
        max_new_tokens=256,
    )


REASONING_PROMPTS = {
    "strategyqa": _create_reasoning_prompt(
        "Reason briefly, and then answer yes or no.",
        (
            "Could a goldfish live in the Dead Sea?",
            "Goldfish need fresh water. The Dead Sea is very salty.",
            "no",
        ),
        (
            "Would a chess board have a square for each week of a year?",
            "A chess board has 64 squares. A year has 52 weeks, which is fewer.",
            "yes",
        ),
        (
            "Could Mozart have listened to the radio?",
            "Mozart died in 1791. Radio broadcasts began in the twentieth century.",
            "no",
        ),
        (
            "Would a magnet pick up a sewing needle?",
            "Sewing needles are made of steel. Magnets attract steel.",
            "yes",
        ),
    ),
    "gsm8k": _create_reasoning_prompt(
        "Solve each problem step by step.",
        (
            "A shelf holds 14 jars. Ida takes 5 and puts back 2. How many jars are on the shelf?",
            "After she takes 5 there are 14 - 5 = 9 jars. Then there are 9 + 2 = 11.",
            "11",
        ),
        (
            "Tickets cost $7 each. Omar buys 4 and pays with $50. How much change does he get?",
            "The tickets cost 4 * 7 = 28 dollars. The change is 50 - 28 = 22 dollars.",
            "22",
        ),
        (
            "A baker makes 6 trays of 12 rolls and packs them in bags of 8. How many bags does she fill?",
            "She makes 6 * 12 = 72 rolls. They fill 72 / 8 = 9 bags.",
            "9",
        ),
        (
            "Lena runs 3 km on Monday and twice as far on Tuesday. How far does she run in all?",
            "On Tuesday she runs 2 * 3 = 6 km. In all she runs 3 + 6 = 9 km.",
            "9",
        ),
    ),
}
