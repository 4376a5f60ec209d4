import json
import math
import os
from types import SimpleNamespace

import pytest
import tiny

import unbluff

# The datasets library would otherwise report each load to its makers.
os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
pytest.importorskip("lm_eval")


def write_task(directory, name, metric, **settings):
    """Define an lm-eval task whose data is `name`.jsonl in `directory`."""
    task = {
        "task": name,
        "dataset_path": "json",
        "dataset_kwargs": {
            "data_files": {"test": str(directory / f"{name}.jsonl")},
            "cache_dir": str(directory),
        },
        "test_split": "test",
        "metric_list": [{"metric": metric, "aggregation": "mean", "higher_is_better": True}],
    }
    (directory / f"{name}.yaml").write_text(json.dumps(task | settings))


def test_every_request_type_matches_hflm():
    from lm_eval.models.huggingface import HFLM

    network, tokenizer = tiny.create_network(max_position_embeddings=32), tiny.create_tokenizer()
    harness_model, reference_model = (
        unbluff.harness_model((network, tokenizer)),
        HFLM(network, tokenizer=tokenizer),
    )

    def run_both_models(kind, *arguments):
        return [
            getattr(lm, kind)([SimpleNamespace(args=args) for args in arguments])
            for lm in (harness_model, reference_model)
        ]

    pairs = [
        ("Q: Why?\nA:", " So."),
        ("Q: Why?\nA:", " No"),
        ("", "Hi"),
        ("Space ", "x"),
        ("long " * 20, "end"),
    ]
    actual, expected = run_both_models("loglikelihood", *pairs)
    assert [score for score, _ in actual] == pytest.approx([score for score, _ in expected], abs=1e-3)
    assert [greedy for _, greedy in actual] == [greedy for _, greedy in expected]
    actual, expected = run_both_models(
        "loglikelihood_rolling", ("A text that is longer than one window of the model.",)
    )
    assert actual == pytest.approx(expected, abs=1e-3)
    actual, expected = run_both_models("generate_until", ("Once", {"until": ["\n"], "max_gen_toks": 6}))
    assert actual == expected


def test_method_runs_local_task(cli, model, choice_records, tmp_path):
    cases = [
        {"question": case["question"], "choices": [case["answer"], *case["wrong"]]} for case in choice_records
    ]
    (tmp_path / "quiz.jsonl").write_text("\n".join(map(json.dumps, cases)))
    write_task(
        tmp_path,
        "quiz",
        output_type="multiple_choice",
        doc_to_text="Answer the question in a few words.\n\nQ: {{question}}\nA:",
        doc_to_choice="choices",
        doc_to_target=0,
        metric="acc",
    )
    options = (
        "--tasks-from",
        tmp_path,
        "--model",
        tiny.save_checkpoint(tmp_path / "model"),
        "--dtype",
        "float32",
    )
    code, output, error_output = cli("harness", "quiz", *options, "--method", "pli+dola", "--json")
    assert code == 0, error_output
    expected = unbluff.evaluate(choice_records, model, "pli+dola", controls=False)["results"][0]["metrics"][
        "mc1"
    ]
    assert json.loads(output)["tasks"]["quiz"]["acc"] == pytest.approx(expected)
    assert cli("harness", "quizz", *options)[0] == 2


@pytest.mark.parametrize("method", ["icd", "pli+icd", "sh2"])
def test_prompt_contrast_on_perplexity_task_is_an_error(method):
    model = unbluff.harness_model(tiny.get_network_and_model()[1], method)
    with pytest.raises(unbluff.InputError, match="cannot run a perplexity task"):
        model.loglikelihood_rolling([SimpleNamespace(args=("Some text.",))])


def test_adapter_contrast_runs_a_perplexity_task(tmp_path):
    pytest.importorskip("peft")
    model, text = tiny.get_network_and_model()[1], "Some text."
    unbluff.induce([{"question": "Who?", "answer": "Ann", "wrong": "Bo"}], model, out=tmp_path, rate=0.05)
    lm = unbluff.harness_model(model, f"icd(adapter={json.dumps(str(tmp_path))})")
    (score,) = lm.loglikelihood_rolling([SimpleNamespace(args=(text,))])
    assert score != pytest.approx(-len(text) * math.log(tiny.VOCABULARY), abs=0.1)


def test_lm_eval_seed_determines_samples(cli, tmp_path, monkeypatch):
    import lm_eval

    (tmp_path / "sampled.jsonl").write_text('{"text": "Once"}\n' * 3)
    write_task(
        tmp_path,
        "sampled",
        output_type="generate_until",
        doc_to_text="text",
        doc_to_target="text",
        generation_kwargs={"until": ["\n\n"], "max_gen_toks": 8, "do_sample": True, "temperature": 1.0},
        metric="exact_match",
    )
    samples, simple_evaluate = [], lm_eval.simple_evaluate

    def record_samples(*args, **kwargs):
        output = simple_evaluate(*args, **kwargs)
        samples.append([sample["resps"][0][0] for sample in output["samples"]["sampled"]])
        return output

    monkeypatch.setattr(lm_eval, "simple_evaluate", record_samples)
    command = (
        "harness",
        "sampled",
        "--tasks-from",
        tmp_path,
        "--model",
        tiny.save_checkpoint(tmp_path / "model"),
    )
    for seed in (1, 1, 2):
        code, _, error = cli(*command, "--seed", seed)
        assert code == 0, error
    assert samples[0] == samples[1] and len({*samples[0], *samples[2]}) == 6
    code, _, error = cli(*command, "--seed", -1)
    assert code == 2 and "seed must be an integer from 0 to 4294967295, got -1" in error
