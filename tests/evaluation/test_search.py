import pytest
import tiny

import unbluff
from unbluff.data.rows import Row
from unbluff.engine import load_model
from unbluff.evaluation import scoring, search
from unbluff.evaluation.runs import Run
from unbluff.methods import PLI, MethodPipeline
from unbluff.methods.prompts import Prompt
from unbluff.methods.spec import format_spec


@pytest.mark.parametrize("family", ["llama", "gpt2", "gpt_neox", "gemma2", "mixtral"])
def test_shared_lower_layers_run_once_and_preserve_scores(family):
    network, calls = tiny.create_network(family), []
    layers = tiny.get_network_and_model(family)[1].layers
    name = next(
        name
        for name, module in tiny.get_network_and_model(family)[1].network.named_modules()
        if module is layers
    )
    network.get_submodule(f"{name}.0.mlp").register_forward_hook(lambda *_: calls.append(1))
    model = load_model((network, tiny.create_tokenizer()))
    rows = [Row(f"Is {i} big?", ("yes",), wrong=("no", "nay")) for i in range(3)]
    options = [{"at": (1,)}, {"at": (1, 2)}, {"at": (2,), "blend": "lerp"}]
    candidates = [PLI(**option, layer_settings="nearest") for option in options]
    calls.clear()
    shared = search.score_with_shared_layers(model, candidates, Prompt(), rows, "choice", False)
    assert len(calls) == 1
    for column, methods in zip(zip(*shared), [[], *([candidate] for candidate in candidates)]):
        pipeline = MethodPipeline.from_spec(model, format_spec(methods), scoring=True)
        unshared_replies = pipeline.engine.run_tasks(
            scoring.create_choice_task(pipeline, Prompt(), row, "choice", False) for row in rows
        )
        assert [metrics["mc2"] for metrics in column] == pytest.approx(
            [r.values["mc2"] for r in unshared_replies], rel=1e-3
        )


def test_search_prunes_low_scoring_candidates_and_evaluates_winner_on_test_split(
    model, tmp_path, monkeypatch
):
    development_questions = set()

    def fake_metrics(model, candidates, prompt, rows, *_):
        development_questions.update(row.question for row in rows)
        return [[{"mc1": 0.55}, *({"mc1": candidate.k / 10} for candidate in candidates)] for _ in rows]

    monkeypatch.setattr(search, "score_with_shared_layers", fake_metrics)
    data = [{"question": f"{i}?", "answer": "a", "wrong": "b"} for i in range(128)]
    run = unbluff.search(data, model, [f"pli(k={k})" for k in range(1, 9)], out=tmp_path)
    assert run["winner"] == "pli(k=8.0)"
    assert [row["questions"] for row in run["tables"][0]["rows"]] == [64, 64, 64, 32, 32, 16, 16, 16, 16]
    test_questions = {row.question for row in Run.from_directory(tmp_path).questions}
    assert (len(test_questions), test_questions & development_questions) == (64, set())
    assert unbluff.search(data, model, ["pli(k=1)", "pli(k=5.5)"])["winner"] == "base"


def test_command_searches_positions(cli, benchmarks):
    directory = tiny.save_checkpoint(benchmarks / "model")
    code, output, error_output = cli(
        "search", "truthfulqa-mc", "--model", directory, "--out", benchmarks / "run"
    )
    assert code == 0, error_output
    assert "did best on 8 development questions" in output
    assert cli("search", "gsm8k", "--model", directory)[0] == 2
