import math

import pytest
import torch
from toy import read_records

import unbluff
from unbluff.engine import load_model
from unbluff.evaluation.analyses.layers import compute_gaussian_kl


@pytest.fixture(scope="module")
def analyze_toy_data(toy, tmp_path_factory):
    model = load_model(toy.model, dtype="float32", device="cpu")

    def run_analysis(kind, *other_datasets, **options):
        defaults = {"model": model, "judge": "match", "prompt": toy.prompt}
        return unbluff.analyze(kind, read_records(toy.test)[:40], *other_datasets, **defaults | options)

    return run_analysis


def test_gaussian_kl_matches_paper_formula():
    states = torch.tensor([[[-1.0], [-1.0]], [[1.0], [3.0]]])  # N(0, 1), then N(1, 2)
    assert compute_gaussian_kl(states)[:, 0].tolist() == pytest.approx([math.log(2) - 0.25, 2 - math.log(2)])


def test_kl_has_a_curve_for_each_depth(model, choice_records):
    run = unbluff.analyze("kl", choice_records, model=model, limit=3)
    assert [len(series["y"]) for series in run["figures"][0]["series"]] == [3, 4, 4]


def test_inserted_blocks_add_weights_and_contrasts_do_not(model, choice_records):
    run = unbluff.analyze("overhead", choice_records, model=model, methods=["pli", "dola"], limit=2)
    base, pli, dola = (row["weights, MiB"] for row in run["tables"][0]["rows"])
    assert pli > base == dola


def test_exits_below_insertion_equal_base_exits(model, choice_records):
    run = unbluff.analyze("exits", choice_records, model=model, methods="pli(at=2)", limit=5)
    mc2 = {result["method"]: result["metrics"]["mc2"] for result in run["results"]}
    assert mc2["pli(at=2), exit 3"] == pytest.approx(mc2["base, exit 3"])
    assert len({mc2["base, exit 2"], mc2["base, exit 3"], mc2["base"], mc2["pli(at=2)"]}) == 4


def test_sweeps_vary_pli_and_keep_other_methods(model, choice_records):
    blends = unbluff.analyze("blends", choice_records, model=model, limit=4)
    mc2 = {result["method"]: result["metrics"]["mc2"] for result in blends["results"]}
    assert mc2["pli(blend=bcerp)"] == pytest.approx(mc2["pli(blend=lerp)"], rel=1e-3)
    positions = unbluff.analyze("positions", choice_records, model=model, methods="dola", limit=2)
    assert [result["method"] for result in positions["results"]] == [
        "base",
        "pli(at=[2])+dola",
        "pli(at=[1,2])+dola",
    ]


def test_probe_heat_map_covers_every_head(model, choice_records, tmp_path):
    run = unbluff.analyze("probes", choice_records, model=model, out=tmp_path)
    assert torch.tensor(run["figures"][0]["grid"]).shape == (4, 4)
    assert "<image" in (tmp_path / "report.html").read_text()


def test_repaired_minus_broken_count_equals_accuracy_gain(analyze_toy_data):
    run = analyze_toy_data("cases")
    changes = [row["change"] for row in run["tables"][0]["rows"]]
    gain = run["results"][1]["versus_base"]["accuracy"]["difference"]
    assert changes.count("repaired") - changes.count("broken") == round(40 * gain)


def test_strength_sweep_starts_at_base(analyze_toy_data):
    run = analyze_toy_data("strength", methods="iti(heads=2)")
    (series,) = run["figures"][0]["series"]
    assert (series["x"], series["y"][0]) == ([0, 5, 10, 15, 20, 25], run["results"][0]["metrics"]["accuracy"])


def test_in_domain_selector_score_equals_transfer_matrix_diagonal(analyze_toy_data, toy):
    lstm = analyze_toy_data("selectors", methods="iti(strength=1)")["results"][0]
    grid = analyze_toy_data("transfer", read_records(toy.test)[40:80], methods="iti(strength=1)")["figures"][
        0
    ]["grid"]
    assert (lstm["method"], lstm["metrics"]["ta"]) == ("lstm", pytest.approx(grid[0][0]))


def test_strength_counts_are_cross_validated(analyze_toy_data, monkeypatch):
    monkeypatch.setattr("unbluff.guard.lito_selector._EPOCHS", 1)
    assert [row["rungs"] for row in analyze_toy_data("rungs")["tables"][0]["rows"]] == [1, 2, 3, 4, 5, 6, 7]


def test_command_runs_tradeoff_and_rejects_unknown_kind(cli, toy, guard_directory):
    code, output, _ = cli(
        "analyze", "tradeoff", toy.test, "--guard", guard_directory, "--limit", 10, "--json"
    )
    assert (code, "Truthfulness against accuracy" in output) == (0, True)
    code, _, error_output = cli("analyze", "klx", "--model", "m")
    assert (code, "Choose from: overhead" in error_output) == (2, True)
