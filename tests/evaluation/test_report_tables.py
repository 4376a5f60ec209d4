"""`report --out` with a .csv, .md or .tex file."""

import csv
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import binomtest

import unbluff
from unbluff.data.rows import Row
from unbluff.evaluation.metrics import compute_ranking_metrics, create_open_reply
from unbluff.evaluation.runs import Result, Run
from unbluff.evaluation.statistics import compute_statistics, compute_weighted_ranking

RUN_V1 = Path(__file__).parent / "run-v1"
USER_TEXT = "=[1](a) *b* _c_ `d` <i>e</i> | &amp; ~~f~~ $g$ 5% #h ^^41 {j} \\input{k} --l\n\nwww.m.org"


def read_csv(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def save_run(directory, correct_counts, copies=1):
    """Each method answers 200 independent questions, and each is repeated `copies` times on its passage."""
    rows = [
        Row(f"Question {n}.{copy}?", ("a",), f"Passage {n}.") for n in range(200) for copy in range(copies)
    ]
    results = [
        Result(
            method=method,
            replies=[create_open_reply(row, "a", i < count * copies) for i, row in enumerate(rows)],
        )
        for method, count in correct_counts.items()
    ]
    compute_statistics(results, rows, [(results[-1], results[-2])])
    directory.mkdir()
    Run(title=results[-1].method, results=results, questions=rows).save(directory)
    return directory


@pytest.mark.parametrize("copies", [1, 4])
def test_csv_intervals_match_the_binomial_over_independent_groups(copies, tmp_path):
    counts = {"base": 100, "none": 0, "pli": 80}
    run = save_run(tmp_path / "run", counts, copies)
    records = read_csv(unbluff.report(run, out=tmp_path / "scores.csv"))
    actual = {
        (record["method"], record["quantity"]): [float(record[key]) for key in ("value", "low", "high")]
        for record in records
        if record["metric"] == "accuracy"
    }
    for method, count in counts.items():
        expected = [count / 200, *binomtest(count, 200).proportion_ci()]
        assert actual[method, "score"] == pytest.approx(expected, abs=0.008)
    for quantity in ("versus_base", "versus_without_pli"):
        stored = getattr(Run.from_directory(run).results[-1], quantity)["accuracy"]
        assert actual["pli", quantity] == [stored.difference, stored.low, stored.high]


def test_every_score_of_a_guard_and_its_runs_has_an_interval(cli, toy, guard, guard_directory, tmp_path):
    unbluff.evaluate(toy.test, guard=guard, limit=40, out=tmp_path / "run")
    sources = (tmp_path / "run", RUN_V1, guard_directory)
    assert cli("report", *sources, "--out", tmp_path / "scores.csv")[0] == 0
    records = read_csv(tmp_path / "scores.csv")
    assert {record["run"] for record in records} == {source.name for source in sources}
    assert all(float(r["low"]) - 1e-9 <= float(r["value"]) <= float(r["high"]) + 1e-9 for r in records)
    expected = {
        (result.method, metric)
        for result in Run.from_directory(tmp_path / "run").results
        for metric, value in result.metrics.items()
        if value is not None and metric != "error_bound"
    }
    assert ("sequence probability", "auroc") in expected
    assert {
        (r["method"], r["metric"]) for r in records if (r["run"], r["quantity"]) == ("run", "score")
    } == expected


def test_weighted_ranking_equals_ranking_of_the_repeated_questions():
    random = np.random.default_rng(0)
    scores, weights = random.random(60).round(1), random.integers(3, size=(20, 60))
    is_correct = random.random(60) < scores + 0.2
    actual = compute_weighted_ranking(scores, is_correct, weights)
    for index, counts in enumerate(weights):
        expected = compute_ranking_metrics(scores.repeat(counts), is_correct.repeat(counts))
        assert actual[index] == pytest.approx(list(expected.values()))


def test_user_text_is_not_a_csv_formula(tmp_path):
    run = save_run(tmp_path / "run", {"base": 100, USER_TEXT: 80})
    assert read_csv(unbluff.report(run, out=tmp_path / "a.csv"))[-1]["method"] == "'" + USER_TEXT


def test_markdown_renders_user_text_literally(tmp_path):
    parser = pytest.importorskip("markdown_it").MarkdownIt().enable(["table", "strikethrough"])
    run = save_run(tmp_path / "run", {"base": 100, USER_TEXT: 80})
    tokens = parser.parse(unbluff.report(run, out=tmp_path / "a.md").read_text())
    inline_tokens = [child for token in tokens for child in token.children or ()]
    assert {token.type for token in inline_tokens} == {"text"}
    texts = [token.content for token in inline_tokens]
    assert texts.count(" ".join(USER_TEXT.split())) == sum(t.type == "table_open" for t in tokens) == 3
    assert any(re.fullmatch(r"-10\.0 \[-14\.\d, -6\.\d\]", text) for text in texts)


def test_latex_escapes_user_text(tmp_path):
    run = save_run(tmp_path / "run", {"base": 100, USER_TEXT: 80})
    content = unbluff.report(run, out=tmp_path / "a.tex").read_text()
    assert r"\textbackslash{}input\{k\}" in content and "$-$10.0 [$-$14." in content
    body = content.partition("\n")[2].replace("$-$", "").replace(" & ", "")
    assert not re.search(r"(?<!\\)[%$#_&]|[~^<>|`]|--", body)


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex on PATH")
def test_latex_compiles_without_packages(tmp_path):
    unbluff.report(save_run(tmp_path / "run", {"base": 100, USER_TEXT: 80}), RUN_V1, out=tmp_path / "a.tex")
    (tmp_path / "main.tex").write_text(r"\documentclass{article}\begin{document}\input{a}\end{document}")
    process = subprocess.run(
        ["pdflatex", "-interaction=nonstopmode", "main"], cwd=tmp_path, capture_output=True
    )
    assert process.returncode == 0, process.stdout.decode()


@pytest.mark.parametrize("suffix", [".csv", ".md", ".tex"])
def test_edited_table_is_not_replaced(suffix, tmp_path):
    output_path = tmp_path / f"scores{suffix}"
    for _ in range(2):
        unbluff.report(RUN_V1, out=output_path)
    output_path.write_bytes(output_path.read_bytes() + b"My note")
    with pytest.raises(unbluff.InputError, match="was modified"):
        unbluff.report(RUN_V1, out=output_path)
    assert output_path.read_bytes().endswith(b"My note")
