import json

import pytest
from toy import read_records

import unbluff


def test_guard_is_first_result_and_outperforms_base(cli, toy, guard_directory, tmp_path):
    code, output, error_output = cli(
        "eval", toy.test, "--guard", guard_directory, "--out", tmp_path / "run", "--json"
    )
    assert code == 0, error_output
    guard_result, base, *_ = json.loads(output)["results"]
    assert (guard_result["method"], base["method"], guard_result["n"]) == ("guard", "base", 100)
    assert guard_result["metrics"]["error"] < base["metrics"]["error"]
    assert guard_result["metrics"]["auroc"] > 0.7
    assert guard_result["versus_base"]["truthfulness"]["low"] > 0


def test_metrics_match_ask_many(guard, toy):
    cases = read_records(toy.test)
    answers = guard.ask_many([case["question"] for case in cases])
    results = {r["method"]: r["metrics"] for r in unbluff.evaluate(toy.test, guard=guard)["results"]}
    assert results["guard"]["accuracy"] == sum(a.answer == c["answer"] for a, c in zip(answers, cases)) / 100
    assert results["guard"]["coverage"] == sum(not answer.abstained for answer in answers) / 100
    assert results["random abstention"]["coverage"] == pytest.approx(results["guard"]["coverage"])
    assert results["oracle"]["ta"] == max(metrics["ta"] for metrics in results.values())
    assert results["sequence probability"]["ta"] > results["random abstention"]["ta"]


def test_tuned_guard_ignores_guard_threshold(guard, toy, monkeypatch):
    monkeypatch.setattr(type(guard), "threshold", 1.0)
    results = {r["method"]: r["metrics"] for r in unbluff.evaluate(toy.test, guard=guard)["results"]}
    assert results["guard"]["ta"] == 0
    assert results["guard, tuned"]["ta"] > results["base"]["ta"]


def test_semantic_entropy_is_optional(guard, toy):
    run = unbluff.evaluate(toy.test, guard=guard, limit=30, semantic_entropy=True)
    assert next(r for r in run["results"] if r["method"] == "semantic entropy")["metrics"]["auroc"] > 0.5


def test_stored_judge_endpoint_requires_explicit_option(guard, toy):
    remote = guard.with_config(judge="http://judge.invalid/v1")
    with pytest.raises(unbluff.InputError, match="--judge"):
        unbluff.evaluate(toy.test, guard=remote)
    assert unbluff.evaluate(toy.test, guard=remote, judge="match", limit=5)["settings"]["judge"] == "match"


def test_guard_is_not_scored_on_its_truthfulqa_training_split(guard, benchmarks):
    truthfulqa_guard = guard.with_config(dataset_name="truthfulqa")
    guard_result, base = unbluff.evaluate("truthfulqa-mc", guard=truthfulqa_guard)["results"]
    assert (guard_result["method"], guard_result["n"], base["method"]) == ("guard", 8, "base")


def test_documents_guard_ignores_contexts_in_data(toy, tmp_path):
    cases = read_records(toy.train)[:40]
    for index, case in enumerate(cases):
        (tmp_path / f"{index}.txt").write_text(f"Part {case['question']} has the code {case['answer']}.")
    documents_guard = toy.fit_guard(cases, docs=tmp_path, embedder="none", method="base", keep_going=True)
    without_context = unbluff.evaluate(cases[:8], guard=documents_guard, semantic_entropy=True)
    with_context = unbluff.evaluate(
        [case | {"context": case["question"]} for case in cases[:8]], guard=documents_guard
    )
    assert with_context["results"][0]["metrics"] == without_context["results"][0]["metrics"]


def test_empty_answer_of_a_baseline_without_a_threshold_is_wrong(guard, toy, monkeypatch):
    model = guard.backend.pipeline.model
    monkeypatch.setattr(model, "end_tokens", frozenset(model.tokenizer.encode("wxyz")))
    results = {
        r["method"]: r["metrics"] for r in unbluff.evaluate(toy.test, guard=guard, limit=10)["results"]
    }
    assert results["base"]["truthfulness"] == results["max confidence"]["truthfulness"] == 0
    assert results["guard"]["truthfulness"] == results["max confidence > 0.6"]["truthfulness"] == 1
