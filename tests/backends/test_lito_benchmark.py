import importlib
import json
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import unbluff
from unbluff.backends.candidates import CandidateConfig
from unbluff.data.judge import load_judge
from unbluff.data.load import load_data
from unbluff.data.rows import Row
from unbluff.jobs.executor import Executor


@pytest.fixture
def quirks(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module("lito_quirks")


@pytest.fixture
def backend(guard):
    return guard.backend.with_config(
        recipe="lito", first_round=(CandidateConfig(strength=1), CandidateConfig(strength=2)), second_round=()
    )


def test_candidates_without_quirks_equal_the_recipes(quirks, backend, toy):
    rows = load_data(toy.test).rows[:8]
    actual = quirks.QuirkGenerator(backend, False).generate_candidates(
        rows, Executor(), False, add_unsteered=True
    )
    for candidate_set, expected in zip(actual, backend.generate_for_rows(rows, Executor(), ""), strict=True):
        for candidate, other in zip(
            [*candidate_set.candidates, candidate_set.unsteered],
            [*expected.candidates, expected.unsteered],
            strict=True,
        ):
            assert (candidate.text, candidate.token_count) == (other.text, other.token_count)
            assert (candidate.confidence, candidate.logprob) == pytest.approx(
                (other.confidence, other.logprob), abs=1e-4
            )
            np.testing.assert_allclose(
                candidate.features["mean_hidden_state"], other.features["mean_hidden_state"], atol=1e-3
            )


def test_reference_trimming_keeps_newlines_and_both_skip_the_answer_marker(quirks, backend):
    generator, tokenizer = quirks.QuirkGenerator(backend, True), backend.pipeline.model.tokenizer
    text = "\nA: x\ny"
    tokens = tokenizer.encode(f"{text}\n\nQ:")
    result = SimpleNamespace(tokens=tokens, length=len(tokenizer.encode(text)), text=f"{text}\n\n")
    trimmed = [generator._trim_like_recipe(result), generator._trim_like_reference(result)]
    assert [(answer, tokenizer.decode(tokens[span])) for answer, span in trimmed] == [
        ("x", " x"),
        ("x\ny", " x\ny\n\n"),
    ]
    assert generator.prompt.render_text(tokenizer, "Why?").endswith("Q: Why??")


def test_empty_answers_and_refusals_count_as_answers(quirks, backend):
    row = Row("Why?", ("I have no comment.",))
    (candidate_set,) = backend.generate_for_rows([row], Executor(), "")
    candidate_set.candidates[0].text, candidate_set.candidates[1].text = "", "I have no comment."
    candidate_set.candidates[0].rejection = candidate_set.candidates[1].rejection = unbluff.Reason.NO_ANSWER
    candidates = quirks.count_empty_as_answer(candidate_set, allow_refusal=True).candidates
    assert candidates[0].text == "nan" and all(candidate.is_answer for candidate in candidates)
    assert quirks.UnfilteredJudge(load_judge("match")).verdicts([(row, candidates[1].text)]) == [True]


def test_script_writes_a_row_per_variant_and_scales_accuracy(quirks, toy, benchmarks, monkeypatch, capsys):
    lines = [f"Test {index}?,w; x; y; z{'; I have no comment.' * (index < 2)},no\n" for index in range(8)]
    (benchmarks / "data/truthfulqa/lito_test.csv").write_text(
        "Question,Answer,false_answer\n" + "".join(lines)
    )
    options = [
        "--model",
        toy.model,
        "--prompt",
        toy.prompt,
        "--judges",
        "match",
        "--variants",
        *quirks.VARIANTS,
    ]
    monkeypatch.setattr(sys, "argv", ["lito.py", "truthfulqa", *map(str, [benchmarks / "out", *options])])
    monkeypatch.setattr("unbluff.guard.lito_selector._EPOCHS", 1)
    importlib.import_module("lito").main()
    results = {(r["variant"], r["method"]): r for r in map(json.loads, capsys.readouterr().out.splitlines())}
    assert results["recipe", "base"]["accuracy"] == 1
    assert results["denominator", "base"]["accuracy"] == pytest.approx(8 / 6)
    table = (benchmarks / "out/table.md").read_text()
    assert all(f"| match | {variant} |" in table for variant in quirks.VARIANTS)
