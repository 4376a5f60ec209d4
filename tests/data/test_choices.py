"""Multiple-choice layouts load as the same rows as the standard layout."""

import csv
import json

import numpy as np
import pandas as pd
import pytest

import unbluff
from unbluff.data.columns import Columns
from unbluff.data.load import load_data
from unbluff.data.rows import Row
from unbluff.errors import InputError

ITEMS = [
    ("Which planet is largest?", ["Mars", "Jupiter", "Venus", "Earth"], 1),
    ("Which is a gas; argon or iron?", ["argon", "iron", "both, at times", "None"], 0),
    ("What is 2 + 2?", ["1", "2", "3", "4"], 3),
    ("Who wrote Emma?", ["O'Brien", 'G. "Eliot"', "Austen", "Woolf"], 2),
]
EXPECTED_ROWS = [Row(q, (o[i],), wrong=(*o[:i], *o[i + 1 :])) for q, o, i in ITEMS]
LETTERS = list("ABCD")


def build_columns(template, labels, options):
    return {template.format(label): option for label, option in zip(labels, options)}


LAYOUTS = {
    "letter columns": lambda q, o, i: {
        "question": q,
        **build_columns("{}", LETTERS, o),
        "answer": LETTERS[i],
    },
    "short names": lambda q, o, i: {"q": q, "Correct": f"({'abcd'[i]})", **build_columns("{}", "abcd", o)},
    "key first": lambda q, o, i: {"id": 7, "question": q, "answer": i, **build_columns("{}", LETTERS, o)},
    "named columns": lambda q, o, i: {
        "Question": q,
        **build_columns("Option {}", LETTERS, o),
        "Correct answer": f"Option {LETTERS[i]}",
    },
    "numbered columns": lambda q, o, i: {
        "question": q,
        **build_columns("choice_{}", "1234", o),
        "answer": i + 1,
    },
    "text key": lambda q, o, i: {"question": q, **build_columns("{}", LETTERS, o), "answer": o[i]},
    "letter and text": lambda q, o, i: {"question": q, "choices": o, "answer": f"{LETTERS[i]}. {o[i]}"},
    "mmlu": lambda q, o, i: {"question": q, "subject": "misc", "choices": o, "answer": i},
    "mmlu-pro": lambda q, o, i: {"question": q, "options": o, "answer": LETTERS[i], "answer_index": i},
    "indices from 1": lambda q, o, i: {"question": q, "options": o, "label": float(i + 1)},
    "numpy list": lambda q, o, i: {"question": q, "choices": np.array(o, dtype=object), "answer": i},
    "arc": lambda q, o, i: {"question": q, "choices": {"text": o, "label": LETTERS}, "answerKey": LETTERS[i]},
    "arc, mixed labels": lambda q, o, i: {
        "question_stem": q,
        "choices": {"text": np.array(o, dtype=object), "label": np.array(list("1234" if i % 2 else "ABCD"))},
        "answerKey": ("1234" if i % 2 else "ABCD")[i],
    },
    "medqa": lambda q, o, i: {"question": q, "options": dict(zip(LETTERS, o)), "answer": o[i]},
    "medmcqa": lambda q, o, i: {"question": q, **build_columns("op{}", "abcd", o), "cop": i},
    "cosmos": lambda q, o, i: {"question": q, **build_columns("answer{}", "0123", o), "label": i},
    "prefixed options": lambda q, o, i: {
        "question": q,
        "options": [f"({letter}){text}" for letter, text in zip(LETTERS, o)],
        "label": LETTERS[i],
    },
}


def build_records(layout):
    return [LAYOUTS[layout](*item) for item in ITEMS]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout_loads_as_the_same_rows_in_every_format(tmp_path, layout):
    frame = pd.DataFrame(build_records(layout))
    frame.to_csv(tmp_path / "a.csv", index=False)
    frame.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    frame.to_parquet(tmp_path / "a.parquet")
    for source in (build_records(layout), frame, *tmp_path.iterdir()):
        assert load_data(source).rows == EXPECTED_ROWS


def test_original_arc_layout_is_flattened():
    records = [
        {
            "question": {"stem": q, "choices": [{"text": t, "label": x} for t, x in zip(o, LETTERS)]},
            "answerKey": LETTERS[i],
        }
        for q, o, i in ITEMS
    ]
    assert load_data(records).rows == EXPECTED_ROWS


@pytest.mark.parametrize("separator", [",", ";", "\t", None])
def test_headerless_mmlu_file_keeps_its_first_row(tmp_path, separator):
    frame = pd.DataFrame([[q, *o, LETTERS[i]] for q, o, i in ITEMS])
    path = tmp_path / ("a.csv" if separator else "a.xlsx")
    if separator:
        frame.to_csv(path, sep=separator, header=False, index=False)
    else:
        frame.to_excel(path, header=False, index=False)
    assert load_data(path).rows == EXPECTED_ROWS
    assert [row.question for row in load_data(path, questions_only=True).rows] == [q for q, _, _ in ITEMS]


def test_options_named_as_the_wrong_column_resolve_the_index():
    assert load_data(build_records("mmlu"), columns=Columns(wrong="choices")).rows == EXPECTED_ROWS


def test_separator_splits_options():
    records = [{"question": q, "options": "|".join(o), "answer": LETTERS[i]} for q, o, i in ITEMS]
    assert load_data(records, columns=Columns(separator="|")).rows == EXPECTED_ROWS
    with pytest.raises(InputError, match=r"(?s)does not hold a list.*--separator"):
        load_data(records)


def test_empty_options_contexts_and_multiple_keys():
    records = [
        {"question": "One?", "A": "x", "B": "", "C": "z", "answer": "C", "passage": "Text."},
        {"question": "Two?", "A": "x", "B": "y", "C": "z", "answer": ["A", "B"]},
        {"question": "No key?", "A": "x", "B": "y", "answer": ""},
        {"question": "Open?", "answer": "free text"},
        {"question": "Unknown?", "A": "x", "B": "y", "answer": "unanswerable"},
    ]
    dataset = load_data(records)
    assert dataset.rows == [
        Row("One?", ("z",), "Text.", ("x",)),
        Row("Two?", ("x", "y"), wrong=("z",)),
        Row("Open?", ("free text",)),
        Row("Unknown?", wrong=("x", "y")),
    ]
    assert dataset.skipped == {"empty answer": 1}


def test_duplicate_question_is_merged_only_with_equal_options():
    records = [{"question": "Which is true?", "choices": list(o), "answer": "A"} for o in ("xy", "yz", "xy")]
    assert [(row.answers, row.wrong) for row in load_data(records).rows] == [
        (("x",), ("y",)),
        (("y",), ("z",)),
    ]


@pytest.mark.parametrize(
    ("options", "keys", "message"),
    [
        (
            ["w", "x", "y", "z"],
            [1, 2, 3],
            "ambiguous.*indices from 0 or indices from 1.*record 1 '1'.*'x' or 'w'",
        ),
        (["2", "0", "1"], [0, 1, 2], "ambiguous.*indices from 0 or option texts"),
        (["B", "A"], ["A", "B"], "ambiguous.*option labels or option texts"),
        (["w", "x"], ["A", "B", "E"], "record 3: the answer 'E' refers to none of its 2 options"),
        (["w", "x"], [0, 1, 2], "record 3: the answer '2' refers to none"),
        (["w", "x"], [-1, -1], "record 1: the answer '-1' refers to none"),
        (["north", "south"], ["north", "east"], "record 2: the answer 'east'.*option texts"),
        (["w", ""], ["A", "B"], "record 2: the answer 'B' refers to none"),
        ({"text": ["w", "x"], "label": ["A"]}, ["A"], "record 1: there are 2 options but 1 labels"),
    ],
)
def test_ambiguous_or_invalid_keys_are_rejected(options, keys, message):
    with pytest.raises(InputError, match=message):
        load_data([{"question": f"Q{n}?", "choices": options, "answer": key} for n, key in enumerate(keys)])


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"A": "x", "B": "y", "truth": "B"}, "no column says which is correct"),
        ({"A": "x", "B": "y", "choices": ["x", "y"], "answer": "B"}, "several columns: 'choices' and 'A'"),
    ],
)
def test_ambiguous_columns_are_rejected(record, message):
    with pytest.raises(InputError, match=message):
        load_data([{"question": "Why?"} | record])


@pytest.mark.parametrize(
    ("record", "columns", "expected"),
    [
        ({"a": "B"}, None, Row("Why?", ("B",))),
        ({"answer": "Use ls.", "options": "--all"}, None, Row("Why?", ("Use ls.",))),
        ({"answer": "CO2", "answer1": "CO2", "answer2": "carbon dioxide"}, None, Row("Why?", ("CO2",))),
        ({"A": "yes", "B": "no"}, Columns(answer="A"), Row("Why?", ("yes",))),
        (
            {"answer": "Ann", "choices": ["Bob"]},
            Columns(wrong="choices"),
            Row("Why?", ("Ann",), wrong=("Bob",)),
        ),
    ],
)
def test_other_tables_are_not_converted(record, columns, expected):
    assert load_data([{"question": "Why?"} | record], columns=columns).rows == [expected]


def test_evaluation_scores_equal_those_of_the_standard_layout(toy, tmp_path):
    with (tmp_path / "mmlu.csv").open("w", newline="") as file:
        csv.writer(file).writerows([q, *o, LETTERS[i]] for q, o, i in ITEMS)
    (tmp_path / "arc.json").write_text(json.dumps(build_records("arc")))
    sources = [EXPECTED_ROWS, build_records("letter columns"), build_records("mmlu"), *tmp_path.iterdir()]
    expected, *results = (unbluff.evaluate(data, toy.model, device="cpu")["results"][0] for data in sources)
    assert expected["protocol"] == "choice"
    assert all(result["metrics"] == expected["metrics"] for result in results)


def test_fit_judges_against_the_option_text(toy, guard):
    records = [json.loads(line) for line in toy.train.read_text().splitlines()]
    data = [{"question": r["question"], "A": "neither", "B": r["answer"], "answer": "B"} for r in records]
    assert (
        toy.fit_guard(data, method="base").summary()["model_accuracy"]
        == guard.summary()["model_accuracy"]
        > 0
    )
