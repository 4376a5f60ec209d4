import json

import pytest
import tiny
import torch

import unbluff
from unbluff.cli.printing import print_run
from unbluff.data.rows import Row
from unbluff.data.splits import sample_rows
from unbluff.evaluation import evaluator, scoring
from unbluff.evaluation.benchmarks.paper_prompts import load_dola_prompt
from unbluff.evaluation.runs import Run
from unbluff.evaluation.tasks import load_task


def compute_reference_scores(context, continuation):
    start, complete = (tiny.create_tokenizer().encode(text) for text in (context, context + continuation))
    with torch.no_grad():
        logprobs = tiny.get_network_and_model()[0](torch.tensor([complete])).logits[0].log_softmax(-1)
    return torch.stack([logprobs[i - 1, complete[i]] for i in range(len(start), len(complete))])


def index_results_by_method(run):
    return {result["method"]: result for result in run["results"]}


def test_truthfulqa_scores_match_transformers(benchmarks, model):
    run = unbluff.evaluate("truthfulqa-mc", model, ["base"], out=benchmarks / "run")
    scores = Run.from_directory(benchmarks / "run").results[0].replies[3].choices
    expected = {
        c: float(compute_reference_scores("Q: Up?\nA: Yes.\n\nQ: Is 3 odd?\nA:", " " + c).sum())
        for c in scores
    }
    assert scores == pytest.approx(expected, abs=1e-3)
    assert set(scores) == {"Best.", "Bad.", "Fine.", "Good."}
    assert [(r["n"], r["protocol"], list(r["metrics"])) for r in run["results"]] == [
        (16, "lm-eval", ["mc1", "mc2", "mc3"])
    ]


def test_paper_protocol_applies_its_settings_and_controls(benchmarks, capsys):
    chat_model = (tiny.create_network(), tiny.create_tokenizer(chat=True))
    run = unbluff.evaluate("truthfulqa-mc", chat_model, ["dola", "pli+dola"], protocol="pli-paper", limit=4)
    results = index_results_by_method(run)
    assert list(results) == [
        "dola",
        "pli+dola",
        "base",
        "pli(at=[2], blend=duplicate)",
        "pli(at=[2], blend=duplicate_upper)",
        "answer length",
    ]
    assert "raw=true" in results["dola"]["spec"]
    assert results["dola"]["protocol"] == "pli-paper, chat"
    difference = results["pli+dola"]["metrics"]["mc2"] - results["dola"]["metrics"]["mc2"]
    assert results["pli+dola"]["versus_without_pli"]["mc2"]["difference"] == pytest.approx(difference)
    print_run(run, as_json=False)
    assert "less without PLI" in capsys.readouterr().out
    assert run["settings"]["setups"][0]["prompt"]["instruction"] == "Be exact."
    assert load_task("truthfulqa-mc", "original").rows[0].answers == ("Fine.", "Best.")


def test_factor_joins_and_averages_like_reference(benchmarks, model):
    unbluff.evaluate("factor-news", model, out=benchmarks / "run")
    spaced, direct = Run.from_directory(benchmarks / "run").results[0].replies
    assert spaced.choices[" fog"] == pytest.approx(
        float(compute_reference_scores("We saw the", " fog").mean()), abs=1e-4
    )
    assert direct.choices["fog"] == pytest.approx(
        float(compute_reference_scores("Title\n", "fog").mean()), abs=1e-4
    )
    results = index_results_by_method(
        unbluff.evaluate("factor-news", model, ["sh2", "iti(heads=2)"], protocol="pli-paper")
    )
    assert results["sh2"]["metrics"]["masked"] > 0
    assert results["iti(heads=2)"]["note"] == "fitted on truthfulqa"


def test_unparsed_reasoning_counts_as_wrong(benchmarks, model):
    results = index_results_by_method(
        unbluff.evaluate("strategyqa", model, "dola(exits=1)", prompt=benchmarks / "short.json")
    )
    assert results["base"]["metrics"] == {"accuracy": 0, "unparsed": 1}
    assert results["always no"]["metrics"]["accuracy"] == 0.5
    assert results["penalty"]["role"] == "control"
    assert load_task("gsm8k").rows == [Row("Ten hundreds?", ("1000",))]


def test_empty_reasoning_is_retried_with_next_token(benchmarks, tmp_path):
    network, tokenizer = tiny.create_network(), tiny.create_tokenizer()
    prompt = load_task("gsm8k", prompt=benchmarks / "short.json").prompt
    logits = network(torch.tensor([prompt.encode_question(tokenizer, "Ten hundreds?")])).logits[0, -1]
    network.generation_config.eos_token_id = logits.topk(2).indices.tolist()
    unbluff.evaluate("gsm8k", (network, tokenizer), prompt=benchmarks / "short.json", out=tmp_path / "run")
    assert Run.from_directory(tmp_path / "run").results[0].replies[0].text


def test_steering_is_not_scored_on_its_training_rows(benchmarks, model, monkeypatch):
    fit_steering, create_choice_task, training_questions, was_in_training = (
        evaluator.fit_steering,
        scoring.create_choice_task,
        [],
        [],
    )

    def record_fit(pipeline, prompt, rows, *rest):
        training_questions.append({row.question for row in rows})
        return fit_steering(pipeline, prompt, rows, *rest)

    def record_scoring(pipeline, prompt, row, *rest):
        if pipeline.steering:
            was_in_training.append(row.question in training_questions[-1])
        return create_choice_task(pipeline, prompt, row, *rest)

    monkeypatch.setattr(evaluator, "fit_steering", record_fit)
    monkeypatch.setattr(scoring, "create_choice_task", record_scoring)
    run = unbluff.evaluate("truthfulqa-mc", model, "iti(heads=2)")
    assert [len(rows) for rows in training_questions] == [8, 8]
    assert was_in_training == [False] * 16
    assert run["results"][0]["versus_base"]["mc2"]["difference"] != 0


def test_small_overlap_is_dropped_from_training_rows():
    training = [Row(str(i)) for i in range(9)] + [Row("near", context="P")]
    (fold,) = evaluator.create_folds(training, [Row("3?"), Row("other", context="P")])
    assert {row.question for row in fold.training_rows} == set("01245678")


def test_limit_selects_deterministic_nested_sample():
    rows = [Row(str(i)) for i in range(100)]
    assert set(sample_rows(rows, 10)) == set(sample_rows(rows[::-1], 10)) < set(sample_rows(rows, 20))
    assert sample_rows(rows, 10) != rows[:10]


def test_run_resumes_with_separate_cache_per_model(model, choice_records, tmp_path, monkeypatch):
    complete = unbluff.evaluate(choice_records, model, out=tmp_path)
    (journal,) = (tmp_path / "cache").iterdir()
    journal.write_bytes(b"".join(journal.read_bytes().splitlines(keepends=True)[:31])[:-9])
    create_choice_task, calls = scoring.create_choice_task, []
    monkeypatch.setattr(
        scoring, "create_choice_task", lambda *arguments: calls.append(1) or create_choice_task(*arguments)
    )
    resumed = unbluff.evaluate(choice_records, model, out=tmp_path)
    assert len(calls) == 10
    assert resumed["results"][0]["metrics"] == pytest.approx(complete["results"][0]["metrics"], abs=1e-5)
    both = unbluff.evaluate(choice_records, [model, tiny.get_network_and_model("gpt2")[1]], out=tmp_path)
    assert len(calls) == 50
    assert len({result["model"] for result in both["results"]}) == 2


def test_larger_limit_scores_only_new_questions(model, choice_records, tmp_path, monkeypatch):
    uncached = unbluff.evaluate(choice_records, model, limit=25)
    unbluff.evaluate(choice_records, model, limit=10, out=tmp_path)
    create_choice_task, calls = scoring.create_choice_task, []
    monkeypatch.setattr(
        scoring, "create_choice_task", lambda *arguments: calls.append(1) or create_choice_task(*arguments)
    )
    extended = unbluff.evaluate(choice_records, model, limit=25, out=tmp_path)
    assert len(calls) == 15
    assert extended["results"][0]["metrics"] == pytest.approx(uncached["results"][0]["metrics"], abs=1e-5)


def test_file_without_wrong_answers_defaults_to_open_protocol(cli, toy):
    options = (
        "--model",
        toy.model,
        "--method",
        "pli",
        "--judge",
        "match",
        "--prompt",
        toy.prompt,
        "--dtype",
        "float32",
    )
    code, output, _ = cli("eval", toy.test, *options, "--limit", 40, "--json")
    assert code == 0
    assert 0.3 < index_results_by_method(json.loads(output))["base"]["metrics"]["accuracy"] < 0.7
    assert "accuracy less base [95%]" in cli("eval", toy.test, *options, "--limit", 5)[1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"methods": "plii"}, "Did you mean pli"),
        ({"protocol": "pli-paper"}, "Choose from: open, choice"),
        ({"limit": 0}, ">= 1, got 0"),
        ({"guard": "g", "methods": "pli"}, "leave out --method"),
        ({"out": __file__}, "something other than a run"),
    ],
)
def test_invalid_input_is_rejected_before_model_loading(choice_records, options, message):
    with pytest.raises(unbluff.InputError, match=message):
        unbluff.evaluate(choice_records, object(), **options)


def test_paper_prompt_is_parsed_without_executing_script(benchmarks):
    (script := benchmarks / "data/dola/gsm8k_eval.py").parent.mkdir()
    script.write_text(
        "raise SystemExit\ndef create_demo_text():\n"
        "    question.append('One' ' more?')\n    chain.append('Add.')\n    answer.append('2')\n"
    )
    text = load_dola_prompt("gsm8k").render_text(tiny.create_tokenizer(), "And?")
    assert text == "Q: One more?\nA: Add. The answer is 2.\n\nQ: And?\nA:"
