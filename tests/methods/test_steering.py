import pytest
import reference
import tiny
import torch
from sklearn.linear_model import LogisticRegression
from torch.testing import assert_close

from unbluff.data.rows import Row
from unbluff.engine import Engine, Request
from unbluff.methods import ITI, Learned, learned
from unbluff.methods.iti import PROBE_PROMPT, fit_logistic_regressions, probe_heads
from unbluff.methods.prompts import Prompt

ROWS = [Row(f"What is {i}?", (f"{i} yes",), wrong=(f"{i} no", f"{i} nah")) for i in range(20)]


@pytest.fixture(scope="module")
def probes():
    return probe_heads(tiny.get_network_and_model()[1], PROBE_PROMPT, ROWS)


def test_batched_logistic_regression_matches_scikit_learn():
    torch.manual_seed(0)
    is_true = torch.rand(300) < 0.3
    x = torch.randn(4, 300, 8) * torch.tensor([0.1, 1, 1, 20])[:, None, None] + 3
    x[2] += 4 * is_true[:, None]  # separable
    for problem, weight, bias in zip(x, *fit_logistic_regressions(x, is_true)):
        fit = LogisticRegression(alpha=1, max_iter=5000, tol=1e-9).fit(problem.double(), is_true)
        assert_close(weight, torch.tensor(fit.coef_[0]).float(), atol=2e-3, rtol=1e-2)
        assert bias == pytest.approx(fit.intercept_[0], abs=0.05)


def test_probes_read_last_answer_token(probes):
    network, model = tiny.get_network_and_model()
    _, heads = reference.run_forward(network, model.tokenizer.encode("Q: What is 7? A: 7 yes"))
    distances = (probes.activations.flatten(2) - heads[-1]).abs().amax((1, 2))
    assert distances.min() < 1e-4 and probes.is_true[distances.argmin()]
    assert probes.accuracy.max() == 1


@pytest.mark.parametrize("direction", ["mass_mean", "probe_weight", "random"])
def test_iti_steers_selected_heads_by_one_standard_deviation(probes, direction):
    steering_vector = ITI(heads=5, direction=direction).compute_steering_vector(probes)
    selected_heads = steering_vector.norm(dim=-1).nonzero().tolist()
    assert len(selected_heads) == 5
    if direction != "random":
        ranked = sorted(
            ((-a, [i, j]) for i, row in enumerate(probes.accuracy.tolist()) for j, a in enumerate(row))
        )
        assert selected_heads == sorted(index for _, index in ranked[:5])
    for layer, head in selected_heads:
        x, unit = (
            probes.activations[:, layer, head],
            steering_vector[layer, head] / steering_vector[layer, head].norm(),
        )
        assert_close(steering_vector[layer, head].norm(), (x @ unit).std(correction=0))
        mean_difference = x[probes.is_true].mean(0) - x[~probes.is_true].mean(0)
        if (
            expected := {"mass_mean": mean_difference, "probe_weight": probes.weights[layer, head]}.get(
                direction
            )
        ) is not None:
            assert_close(unit, expected / expected.norm())


def test_training_windows_partition_all_questions(monkeypatch):
    monkeypatch.setattr(learned, "_WINDOW_CHARACTERS", 100)
    groups = [[Row(f"Question {index:03}?", ("a",))] for index in range(40)]
    windows = learned._split_into_windows(groups)
    assert sorted(row.question for window in windows for (row,) in window) == [g[0].question for g in groups]
    assert max(map(len, windows)) == 7


def test_learned_steering_generalizes_to_unseen_questions():
    model, prompt = tiny.get_network_and_model()[1], Prompt()
    steering_vector = Learned(rate=0.1, epochs=24).fit(
        model, prompt, [Row(f"What is {i}?", ("yes",)) for i in range(48)]
    )
    example = prompt.encode_answer(model.tokenizer, "And this?", None, "yes", append_end_token=True)
    before, after = Engine([model]).score_requests(
        Request(*example, steering_vector=s) for s in (None, steering_vector)
    )
    assert after.scores.sum() > before.scores.sum() + 4
