"""The scripts that reproduce the PLI paper, on tiny models."""

import json
import runpy
import sys
from pathlib import Path

import pytest
import tiny

import unbluff
from unbluff.evaluation import search


@pytest.fixture
def run_script(monkeypatch, capsys):
    def run_main(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / name))["main"]()
        return [json.loads(line) for line in capsys.readouterr().out.splitlines()]

    return run_main


def test_pooled_gain_equals_mean_of_evaluations_and_resumes(benchmarks, run_script, monkeypatch):
    models = [tiny.save_checkpoint(benchmarks / f"model{seed}", seed=seed) for seed in (0, 1)]
    arguments = ("pli.py", benchmarks / "output", "--limit", 6, "--models", *models)
    *_, pooled = run_script(*arguments)
    results = unbluff.evaluate("truthfulqa-mc", models, "pli", protocol="pli-paper", limit=6)["results"]
    for index, variant in enumerate(["pli", "base", "duplicate", "duplicate_upper"]):
        expected = 50 * sum(result["metrics"]["mc2"] for result in results[index::4])
        assert pooled[variant]["mc2"] == pytest.approx(expected, abs=0.01)
    gain = pooled["pli - base"]["mc2"]
    assert gain["difference"] == pytest.approx(pooled["pli"]["mc2"] - pooled["base"]["mc2"], abs=0.02)
    assert pooled["pair_count"] == 12

    monkeypatch.setattr(
        search, "score_with_shared_layers", lambda *_: pytest.fail("cached scores were recomputed")
    )
    assert run_script(*arguments)[-1] == pooled


def test_identical_models_do_not_narrow_the_pooled_interval(benchmarks, run_script):
    models = [tiny.save_checkpoint(benchmarks / name) for name in ("first", "second")]
    first, _, pooled = run_script("pli.py", benchmarks / "output", "--models", *models)
    assert first["pli - base"]["mc2"]["low"] < first["pli - base"]["mc2"]["high"]
    assert pooled["pli - base"] == first["pli - base"]


def test_table_pairs_every_method_with_pli(benchmarks, run_script):
    pytest.importorskip("peft")
    model, amateur = (tiny.save_checkpoint(benchmarks / f"model{seed}", seed=seed) for seed in (0, 1))
    options = ("--model", model, "--amateur", amateur, "--datasets", "factor-news")
    lines = run_script("pli_table.py", benchmarks / "output", *options)
    paired = [line["method"].partition("(")[0] for line in lines if line["versus_without_pli"]]
    assert paired == ["pli+iti", "pli+sh2", "pli+dola", "pli+cd", "pli+icd"]
