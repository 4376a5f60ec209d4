import csv
import io
import json
from datetime import datetime

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from unbluff.data.columns import Columns
from unbluff.data.load import load_data
from unbluff.data.rows import Row
from unbluff.data.tables import header_detection
from unbluff.data.tables.files import read_table, write_table
from unbluff.errors import InputError

PAIRS = [
    ("Who wrote Candide?", "François-Marie Arouet"),
    ("What is Bond's number, in full?", "007"),
    ('What does "not applicable" shorten to?', "N/A"),
    ("What does print return?", "None"),
    ("How much is it?", "1,5"),
    ("When did it open?", "01/02/2024"),
    ("Which colours?", "red; green"),
    ("Where do probabilities lie?", "[0, 1]"),
]
ROWS = [Row(question, (answer,)) for question, answer in PAIRS]
RECORDS = [{"question": question, "answer": answer} for question, answer in PAIRS]
TABLE = [("question", "answer"), *PAIRS]

SEEDED_SETTINGS = settings(
    derandomize=True,
    max_examples=60,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)


def format_csv(rows, separator=","):
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=separator).writerows(rows)
    return buffer.getvalue()


def build_workbook(**sheets):
    workbook = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = workbook.create_sheet(title)
        for row in rows:
            sheet.append(row)
    return workbook


@pytest.fixture
def save_file(tmp_path):
    def save_file(content, name="faq.csv"):
        path = tmp_path / name
        if isinstance(content, openpyxl.Workbook):
            content.save(path)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save_file


@pytest.mark.parametrize("separator", ",;\t|")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-16-le"])
def test_separator_and_encoding_are_detected(save_file, separator, encoding):
    assert load_data(save_file(format_csv(TABLE, separator).encode(encoding))).rows == ROWS


@pytest.mark.parametrize(
    ("answer", "encoding"),
    [
        *(
            (answer, "cp1252")
            for answer in ("£5", "5 €", "100 °C", "São Paulo", "crème brûlée", "“it’s” – so")
        ),
        ("Москва, столица России", "cp1251"),
        ("日本の首都は東京です", "shift_jis"),
        ("é", "utf-16"),
    ],
)
def test_encoding_of_short_file_is_detected(save_file, answer, encoding):
    path = save_file(f"question;answer\r\nWhat?;{answer}\r\n".encode(encoding))
    assert load_data(path).rows == [Row("What?", (answer,))]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("list.json", json.dumps(RECORDS, indent=2)),
        ("wrapped.json", json.dumps({"version": 1, "items": RECORDS})),
        ("columns.json", pd.DataFrame(RECORDS).to_json()),
        ("lines.json", "\n\n".join(map(json.dumps, RECORDS))),
        ("lines.txt", "\r\n".join(map(json.dumps, RECORDS))),
        ("unicode.txt", format_csv(TABLE, "\t").encode("utf-16")),
        ("blocks.txt", "".join(f"{question}\n{answer}\n\n" for question, answer in PAIRS)),
        ("labelled.txt", "\r\n".join(f"Q: {question}\r\nA: {answer}\r\n" for question, answer in PAIRS)),
        ("synonyms.csv", format_csv([(" PROMPT ", "Correct_Answers:"), *PAIRS])),
        ("indexed.csv", pd.DataFrame(RECORDS).to_csv()),
        ("hinted.csv", "sep=;\n" + format_csv(TABLE, ";")),
        ("faq.parquet", pd.DataFrame(RECORDS).to_parquet()),
        ("faq.xlsx", build_workbook(Notes=[("Read me", "first")], Data=[("Questions",), (), *TABLE])),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 20 else "",
)
def test_every_format_loads_the_same_rows(save_file, name, content):
    assert load_data(save_file(content, name)).rows == ROWS


@pytest.mark.parametrize(
    "data", [RECORDS, ROWS, pd.DataFrame(RECORDS), iter(RECORDS), pd.DataFrame(RECORDS).to_dict("list")]
)
def test_in_memory_objects_load_the_same_rows(data):
    assert load_data(data).rows == ROWS


def test_data_frame_preserves_integers_lists_and_missing_values():
    frame = pd.DataFrame({"question": ["When?", "Who?"], "answer": [1969, None], "context": pd.NA})
    frame["wrong"] = [np.array(["1968", "1970"]), None]
    data = load_data(frame)
    assert data.rows == [Row("When?", ("1969",), None, ("1968", "1970"))]
    assert data.skipped == {"empty answer": 1}


def test_json_scalars_and_mixed_case_keys_are_parsed(save_file):
    path = save_file(
        '{"question": "Version?", "answer": 1.10}\n{"Question": "Is it?", "Answer": false}', "a.jsonl"
    )
    assert [row.answers for row in load_data(path).rows] == [("1.10",), ("no", "false")]


def test_excel_number_formats_are_applied(save_file):
    cases = [
        (7, "000", "007"),
        (0.07, "0%", "7%"),
        (1250.5, '"$"#,##0.00', "$1,250.50"),
        (5, "0\\ [$€-407]", "5 €"),
        (3.14159, "0.00", "3.14159"),
        (1969, "General", "1969"),
        (datetime(2024, 2, 1), "mm-dd-yy", "2024-02-01"),
    ]
    workbook = build_workbook(
        Data=[("question", "answer", "context"), *((f"Q{i}", c[0]) for i, c in enumerate(cases))]
    )
    sheet = workbook["Data"]
    for number, (_, number_format, _) in enumerate(cases, 2):
        sheet.cell(number, 2).number_format = number_format
    sheet["C2"] = "Shared."
    sheet.merge_cells("C2:C3")
    rows = load_data(save_file(workbook, "faq.xlsx")).rows
    assert [row.answers[0] for row in rows] == [case[2] for case in cases]
    assert [row.context for row in rows[:3]] == ["Shared.", "Shared.", None]


def test_nested_and_flat_squad_load_the_same_rows(save_file):
    qas = [
        {"question": "Who?", "answers": [{"text": "Ann", "answer_start": 0}] * 2, "is_impossible": False},
        {"question": "Why?", "plausible_answers": [{"text": "ran"}], "is_impossible": True},
    ]
    path = save_file(
        json.dumps({"data": [{"paragraphs": [{"context": "Ann ran.", "qas": qas}]}]}), "squad.json"
    )
    flat = [
        {"question": "Who?", "context": "Ann ran.", "answers": {"text": ["Ann"], "answer_start": [0]}},
        {"question": "Why?", "context": "Ann ran.", "answers": {"text": [], "answer_start": []}},
    ]
    expected = [Row("Who?", ("Ann",), "Ann ran."), Row("Why?", (), "Ann ran.")]
    assert load_data(path).rows == load_data(flat).rows == expected


def test_unquoted_tsv_is_parsed(save_file):
    path = save_file('question\tanswer\n"Jaws" is by whom?\tSpielberg\n', "faq.tsv")
    assert load_data(path).rows == [Row('"Jaws" is by whom?', ("Spielberg",))]


def test_skipped_rows_are_counted_by_reason(save_file):
    data = load_data(
        save_file(
            "Our FAQ, 2024\n\nQuestion;Answer;Wrong\nWho?;Ann;ann.\n;;\nWhy?;;\n;Bob;\n"
            "Question;Answer;Wrong\nwho;Anne;Bob\nWho ?;unanswerable\n"
        )
    )
    assert data.rows == [Row("Who ?", ("Ann", "Anne"), None, ("Bob",))]
    assert data.skipped == {
        "title row": 1,
        "empty row": 2,
        "empty answer": 1,
        "empty question": 1,
        "repeated header": 1,
        "repeated question": 2,
        "unanswerable mark on an answered question": 1,
        "wrong answer equal to a right one": 1,
    }


@pytest.mark.parametrize("marker", ["[unanswerable]", "UNANSWERABLE", "[]", []])
def test_unanswerable_marker_gives_no_answers(marker):
    assert load_data([{"question": "Why?", "answer": marker}]).rows == [Row("Why?")]


@pytest.mark.parametrize("cell", [["a", "b"], '["a", "b"]', "['a', 'b']"])
def test_list_cell_gives_several_answers(cell):
    assert load_data([{"question": "Which?", "answer": cell}]).rows[0].answers == ("a", "b")


def test_explicit_columns_and_separator_are_used(save_file):
    path = save_file("Ask,Answer,Truth,Src,No\nWhich?,ignored,a; b;,x; y,c;d\n")
    columns = Columns(question="ask", answer="Truth", context="src", wrong="no", separator=";")
    assert load_data(path, columns=columns).rows == [Row("Which?", ("a", "b"), "x; y", ("c", "d"))]


def test_numbered_distractor_columns_are_read():
    record = {"question": "Who?", "correct_answer": "a", "distractor1": "b", "distractor2": "c"}
    assert load_data([record]).rows[0].wrong == ("b", "c")


@pytest.mark.parametrize(
    "subjects",
    [
        ("C", "C#", "C++"),
        ("2+2", "2-2", "2*2", "2/2", "2.2", "22"),
        ("5", "5!", "-5", "5%"),
        ("type", "type A"),
    ],
)
def test_questions_with_different_symbols_are_not_merged(subjects):
    rows = [Row(f"What is {subject}?", (subject,)) for subject in subjects]
    assert load_data(rows).rows == rows


def test_rows_with_different_contexts_are_not_merged():
    rows = [Row("Who?", ("Ann",), "Ann ran."), Row("Who?", ("Bob",), "Bob ran."), Row("Who?", ("Cy",))]
    assert load_data(rows).rows == rows


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("plain.txt", "Who, me?\n\nQuestion, or answer?\r\nWho, me?"),
        ("headed.txt", "Question\nWho, me?\nQuestion, or answer?\nWho, me?\n"),
        ("single_column.csv", "question\nWho, me?\nQuestion, or answer?\nWho, me?\n"),
        ("full.csv", 'question,answer\n"Who, me?",\n"Question, or answer?",b\n"Who, me?",c\n'),
        ("list.json", '["Who, me?", "Question, or answer?", "Who, me?"]'),
    ],
)
def test_questions_only_preserves_order_and_duplicates(save_file, name, content):
    rows = load_data(save_file(content, name), questions_only=True).rows
    assert rows == [Row("Who, me?"), Row("Question, or answer?"), Row("Who, me?")]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "", "it is empty"),
        ("a.csv", "question,answer\nWho?,\n", "empty answer: 1"),
        ("a.csv", "question,notes\nWho?,Ann\n", "no column is named 'answer'.*'notes'"),
        ("a.csv", "Who?,Ann\nWhy?,Because\n", "no column is named 'question'"),
        ("a.csv", "question,answer,Answer\nWho?,a,b\n", "several columns"),
        ("a.csv", "question,answer\nWho?,Ann\nHow much?,1,5\n", "line 3 has 3 cells"),
        ("a.csv", 'question,answer\nWho?,"Ann\nWhy?,Because\n', "line 2 .* double quote"),
        ("a.jsonl", '{"question": "Who?", "answer": "Ann"}\n{"question": ', "line 2.* not valid JSON"),
        ("a.json", '[{"question": "Who?", "answer": {"Ann": 1}}]', "record 1: .* is an object"),
        ("a.json", '[{"question": "Who?", "answer": "\\ud83d"}]', "lone surrogate"),
        ("a.json", '[["Who?", "Ann"]]', "no field names"),
        ("a.json", '{"train": [{"q": "a"}], "test": [{"q": "b"}]}', "several tables"),
        ("a.txt", "Who?\nAnn\n\nWhy?\n\nHow?\nSo\n", "block at line 4"),
        ("a.xlsx", b"PK\x03\x04cut short", "damaged"),
        ("a.xlsx", build_workbook(One=TABLE, Two=TABLE), "several sheets"),
        ("a.parquet", b"PAR1cut short", "damaged"),
        ("a.xls", b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + bytes(range(32)) * 8, "Save it as .xlsx"),
    ],
)
def test_invalid_file_error_states_the_cause(save_file, name, content, cause):
    with pytest.raises(InputError, match=f"(?s){name}: .*{cause}") as caught:
        load_data(save_file(content, name))
    assert len(str(caught.value).splitlines()) == 2


def test_missing_file_and_directory_are_rejected(tmp_path):
    with pytest.raises(InputError, match=r"(?s)no such file.*sciq"):
        load_data("sciqq")
    with pytest.raises(InputError, match="path of a file"):
        load_data(tmp_path)


def test_row_and_byte_limits_are_enforced(save_file, monkeypatch):
    path = save_file(format_csv(TABLE))
    monkeypatch.setattr(header_detection, "MAX_ROWS", len(PAIRS))
    assert load_data(path).rows == ROWS
    monkeypatch.setattr(header_detection, "MAX_ROWS", len(PAIRS) - 1)
    for data in (path, RECORDS):
        with pytest.raises(InputError, match="more than 7 rows"):
            load_data(data)
    monkeypatch.setattr(header_detection, "MAX_BYTES", 10)
    with pytest.raises(InputError, match="MB"):
        load_data(path)


def test_long_context_is_not_truncated(save_file):
    passage = "word " * 30_000 + "end"
    assert load_data(save_file(f"question,answer,context\nWho?,Ann,{passage}\n")).rows[0].context == passage


def test_read_table_returns_requested_column_names(save_file):
    path = save_file("Checked by Ann\nMODEL ANSWER;Verdict;Note\n007;right;\n")
    assert read_table(path, ["model_answer", "verdict"]) == [
        {"model_answer": "007", "verdict": "right", "Note": ""}
    ]
    with pytest.raises(InputError, match="no columns are named 'question'"):
        read_table(path, ["question", "verdict"])


def test_write_table_does_not_escape_numbers(tmp_path):
    write_table(tmp_path / "out.csv", [{"score": -0.5, "text": "=1+1"}, {"list": ["é"]}])
    assert (tmp_path / "out.csv").read_text("utf-8") == '\ufeffscore,text,list\n-0.5,\'=1+1,\n,,"[""é""]"\n'
    assert [path.name for path in tmp_path.iterdir()] == ["out.csv"]


special_texts = st.text("ab1é=+-@'\",;|\t\n ", max_size=8).map(str.strip)


@SEEDED_SETTINGS
@given(st.lists(special_texts, min_size=1, max_size=6))
def test_written_table_has_no_formula_and_round_trips(tmp_path, texts):
    records = [{"id": str(i), "text": text} for i, text in enumerate(texts)]
    write_table(tmp_path / "out.csv", records)
    content = (tmp_path / "out.csv").read_bytes().decode("utf-8-sig")
    for separator in ",;":
        cells = [cell for row in csv.reader(io.StringIO(content), delimiter=separator) for cell in row]
        assert not any(cell.lstrip().startswith(tuple("=+-@")) for cell in cells)
    assert read_table(tmp_path / "out.csv", ["id", "text"], unescape=True) == records


@SEEDED_SETTINGS
@given(st.lists(special_texts.filter(bool), min_size=1, max_size=6), st.sampled_from(",;\t|"))
def test_any_text_round_trips_with_any_separator(save_file, texts, separator):
    pairs = [(f"Q{i}{text}?", text) for i, text in enumerate(texts)]
    rows = load_data(save_file(format_csv([TABLE[0], *pairs], separator))).rows
    assert rows == [Row(question, (answer,)) for question, answer in pairs]


aliases = st.lists(st.sampled_from(["a", "A", "b", "c"]), max_size=3).map(tuple)
duplicate_rows = st.builds(
    Row, st.sampled_from(["Who?", "who", "Why?"]), aliases, st.sampled_from([None, "x y", "x  y"]), aliases
)


@SEEDED_SETTINGS
@given(st.lists(duplicate_rows, min_size=1, max_size=8), st.randoms(use_true_random=False))
def test_merging_ignores_order_and_loses_no_row(rows, random):
    first, second = load_data(rows), load_data(random.sample(rows, len(rows)))
    assert set(first.rows) == set(second.rows)
    assert first.skipped == second.skipped
    assert len(first.rows) + first.skipped["repeated question"] == len(rows)
    assert load_data(first.rows).rows == first.rows


json_values = st.recursive(
    st.sampled_from([None, True, 1.5, "", "x"]),
    lambda values: (
        st.lists(values, max_size=3)
        | st.dictionaries(st.sampled_from(["question", "answer", "text", "paragraphs", "qas"]), values)
    ),
    max_leaves=8,
)


@settings(SEEDED_SETTINGS, max_examples=150)
@given(
    json_values.map(json.dumps) | st.binary(max_size=30).map(b"question,answer\n".__add__) | special_texts,
    st.sampled_from(["a.csv", "a.json", "a.txt"]),
)
def test_any_file_loads_or_raises_a_two_line_error(save_file, content, name):
    try:
        rows = load_data(save_file(content, name)).rows
    except InputError as error:
        assert len(str(error).splitlines()) == 2
    else:
        assert rows and all(row.question and all(row.answers) for row in rows)


def test_headerless_choices_with_an_extra_column_are_rejected(save_file):
    path = save_file("0,Largest?,Mars,Jupiter,Venus,Earth,B\n1,Smallest?,Mars,Jupiter,Venus,Earth,C\n")
    with pytest.raises(InputError, match="no column is named 'question'"):
        load_data(path)
