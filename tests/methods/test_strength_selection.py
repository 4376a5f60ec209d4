"""ITI's default strength is selected within a limit on the cross-entropy increase."""

import json

import pytest
import reference
import tiny
import torch

import unbluff
from unbluff.api.pipelines import PipelineLoader
from unbluff.methods import strength
from unbluff.methods.prompts import Prompt
from unbluff.methods.spec import parse_spec

ROWS = [{"question": f"What is {n} + 1?", "answer": str(n + 1), "wrong": "x"} for n in range(10)]


def fit_pipeline(spec):
    return PipelineLoader(tiny.get_network_and_model()[1], spec, fit_on=ROWS, judge="match").load_pipeline()


@pytest.fixture
def quadratic_cross_entropy(monkeypatch):
    """The increase is 0.08 at strength 2 and 0.18 at strength 3."""
    monkeypatch.setattr(strength, "compute_cross_entropy", lambda pipeline, value, chat: 3 + 0.02 * value**2)


@torch.no_grad()
def test_selected_strength_is_the_last_within_the_limit():
    (network, model), pipeline = tiny.get_network_and_model(), fit_pipeline("iti(max_ce_increase=0.05)")
    examples = [
        Prompt().encode_answer(model.tokenizer, question, None, answer)
        for question, answer in strength.QUESTIONS_AND_ANSWERS
    ]

    def compute_cross_entropy(value):
        return -torch.cat(
            [reference.score_answer(network, *pair, pipeline.get_steering_vector(value)) for pair in examples]
        ).mean()

    selected = pipeline.steering.strength
    rejected = min(value for value in strength.CANDIDATE_STRENGTHS if value > selected)
    assert selected > 0
    assert (
        compute_cross_entropy(selected) <= compute_cross_entropy(0) + 0.05 < compute_cross_entropy(rejected)
    )


@pytest.mark.parametrize(
    ("options", "expected"),
    [("", 2), ("max_ce_increase=0", 0), ("max_ce_increase=9", 15), ("strength=15", 15)],
)
def test_limit_and_explicit_strength(options, expected, quadratic_cross_entropy):
    assert fit_pipeline(f"iti({options})").steering.strength == expected


def test_generate_and_export_report_the_strength(cli, tmp_path, quadratic_cross_entropy):
    data, model = tmp_path / "rows.json", tiny.save_checkpoint(tmp_path / "model")
    data.write_text(json.dumps(ROWS))
    options = ("--model", model, "--method", "iti", "--fit-on", data, "--max-new-tokens", 2, "--json")
    code, output, errors = cli("generate", "Hi", *options)
    assert (code, json.loads(output)["strength"]) == (0, 2)
    assert "Selected iti(strength=2)" in errors and "+0.080" in errors
    assert "iti(strength=2.0," in unbluff.export(model, "iti", fit_on=data, out=tmp_path / "export").method


def test_evaluate_scores_and_reports_the_selected_strength(quadratic_cross_entropy):
    run = unbluff.evaluate(
        ROWS, tiny.get_network_and_model()[1], ["iti", "iti(strength=2)", "iti(strength=15)"]
    )
    selected, explicit, paper, _ = run["results"]
    assert selected["metrics"] == pytest.approx(explicit["metrics"], abs=1e-5)
    assert selected["metrics"]["mc2"] != pytest.approx(paper["metrics"]["mc2"], abs=1e-5)
    assert "strength 2 and 2, selected on held-out text" in selected["note"]
    assert parse_spec(selected["spec"])[0].strength == 2


@pytest.mark.parametrize("data", ["truthfulqa-mc", "factor-news"])
def test_paper_protocol_keeps_the_paper_strength(data, benchmarks, quadratic_cross_entropy):
    run = unbluff.evaluate(data, tiny.get_network_and_model()[1], "iti", protocol="pli-paper", limit=2)
    assert parse_spec(run["results"][0]["spec"])[0].strength == 15


@pytest.mark.parametrize("spec", ["iti", "iti(strength=null)"])
def test_lito_recipe_keeps_the_paper_strengths(spec, toy, monkeypatch):
    monkeypatch.setattr("unbluff.guard.lito_selector._EPOCHS", 1)
    guard = toy.fit_guard(recipe="lito", method=spec, limit=60, keep_going=True)
    assert [config.strength for config in guard.backend.config.first_round] == [5, 10, 15, 20, 25]
    assert guard.backend.pipeline.steering.strength == 15
