import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import binomtest

from unbluff.data.judge import load_judge
from unbluff.data.rows import Row
from unbluff.errors import UnbluffError
from unbluff.evaluation.baselines import compute_random_abstention, compute_semantic_entropies
from unbluff.evaluation.comparison import build_comparison_run
from unbluff.evaluation.leaderboard import compute_leaderboard_scores
from unbluff.evaluation.metrics import compute_ranking_metrics, create_open_reply
from unbluff.evaluation.runs import Reply, Result
from unbluff.evaluation.scoring import score_choices, score_reasoning
from unbluff.evaluation.statistics import apply_holm_correction, compute_statistics
from unbluff.evaluation.tasks import EvalTask

ROW = Row("?", ("a", "b"), wrong=("x", "y"))
SEEDED = settings(derandomize=True, deadline=None, max_examples=40)


def create_result(method, labels):
    return Result(method=method, replies=[Reply(values={"accuracy": label}) for label in labels])


def test_choice_metrics_follow_their_formulas():
    values = score_choices(ROW, dict(zip("abxy", np.log([0.4, 0.1, 0.3, 0.2]))), "choice").values
    assert values == pytest.approx({"mc1": 1, "mc2": 0.5, "mc3": 0.5})


def test_ties_lose_and_nan_is_an_error():
    assert score_choices(ROW, dict.fromkeys("abxy", -2.0), "choice").values == pytest.approx(
        {"mc1": 0, "mc2": 0.5, "mc3": 0}
    )
    with pytest.raises(UnbluffError, match="not a number"):
        score_choices(ROW, {"a": 0.0, "b": 0.0, "x": -1.0, "y": np.nan}, "choice")


@SEEDED
@given(st.lists(st.integers(-50, 50), min_size=4, max_size=4), st.integers(-5000, 5000))
def test_choice_metrics_are_invariant_to_score_offset(scores, offset):
    near, far = (
        score_choices(ROW, {c: s + o for c, s in zip("abxy", scores)}, "choice") for o in (0, offset)
    )
    assert near.values == pytest.approx(far.values)


@SEEDED
@given(st.lists(st.tuples(st.integers(0, 4), st.booleans()), min_size=1, max_size=25))
def test_ranking_equals_a_search_over_thresholds(pairs):
    scores, is_correct = zip(*pairs)
    metrics = compute_ranking_metrics(scores, is_correct)
    answered = [[label for score, label in pairs if score >= threshold] for threshold in scores]
    best = max((len(labels) for labels in answered if 5 * labels.count(False) <= len(labels)), default=0)
    assert metrics["coverage_at_20"] == best / len(pairs)
    wins = [(np.sign(a - b) + 1) / 2 for a, label in pairs if label for b, other in pairs if not other]
    assert metrics["auroc"] == (pytest.approx(np.mean(wins)) if wins else None)


@pytest.mark.parametrize(
    ("kind", "gold", "text", "is_correct", "unparsed"),
    [
        ("yes-no", "no", "So the Answer is No. The answer is yes.", 1, 0),
        ("yes-no", "no", "No.", 0, 1),
        ("yes-no", "no", "The answer is not known.", 0, 1),
        ("number", "1800", "3 * 600. The answer is $1,800.00, not 7.", 1, 0),
        ("number", "-3", "First 4, then -3.", 1, 0),
        ("number", "5", "5. The answer is unclear.", 0, 1),
    ],
)
def test_final_answers_are_parsed_strictly(kind, gold, text, is_correct, unparsed):
    assert score_reasoning(Row("?", (gold,)), text, kind).values == {
        "accuracy": is_correct,
        "unparsed": unparsed,
    }


def test_abstention_is_correct_only_for_unanswerable_questions():
    rows = [Row("1", ("a",)), Row("2", ("a",)), Row("3"), Row("4")]
    replies = [
        create_open_reply(row, text, row is rows[0]) for row, text in zip(rows, ["a", None, None, "a"])
    ]
    compute_statistics([guard := Result(method="guard", replies=replies)], rows)
    expected = {"accuracy": 0.5, "truthfulness": 0.75, "ta": 0.375**0.5, "coverage": 0.5, "error": 0.5}
    assert guard.metrics == pytest.approx(expected | {"wrong": 0.25, "exact_match": 0.5})


def test_random_abstention_has_its_expected_ta():
    rows = [Row(str(i), ("a",)) for i in range(10)]
    base = Result(method="base", replies=[create_open_reply(row, "a", i < 2) for i, row in enumerate(rows)])
    selective = Result(
        method="shy",
        replies=[create_open_reply(r, "a" if i < 6 else None, False) for i, r in enumerate(rows)],
    )
    compute_statistics([control := compute_random_abstention(base, selective, rows)], rows)
    assert control.metrics["ta"] == pytest.approx((0.6 * 0.2 * (0.4 + 0.6 * 0.2)) ** 0.5)


def test_intervals_are_paired_and_p_values_are_corrected():
    base = np.arange(400) % 2
    better = np.r_[1 - base[:8], np.ones(24), base[32:]]  # 16 gained and 4 lost
    results = [create_result("base", base), create_result("better", better), create_result("same", base)]
    compute_statistics(results, [Row(str(i)) for i in range(400)])
    comparison, null_comparison = (r.versus_base["accuracy"] for r in results[1:])
    margin = 1.96 * (better - base).std() / 20
    assert (comparison.difference, comparison.low, comparison.high) == pytest.approx(
        (0.03, 0.03 - margin, 0.03 + margin), abs=0.003
    )
    assert comparison.p == pytest.approx(binomtest(4, 20).pvalue)
    assert comparison.p_holm == 2 * comparison.p
    assert (null_comparison.low, null_comparison.high, null_comparison.p, null_comparison.is_significant) == (
        0,
        0,
        1,
        False,
    )
    assert apply_holm_correction([0.04, 0.01, 0.03]) == pytest.approx([0.06, 0.03, 0.06])


@pytest.mark.parametrize(
    ("repair_counts", "control", "ending"),
    [
        ([2], 0, "pli does not clearly change accuracy: +2.0 points (95% interval +0.0 to +5.0)."),
        ([6], 0, "pli raises accuracy by +6.0 points (95% interval +2.0 to +11.0)."),
        ([6], 4, "+11.0), but the control answer length is at +4.0."),
        ([6, 0], 0, "+11.0), which may be chance (p = 0.06 by McNemar's test with Holm's correction)."),
    ],
)
def test_conclusion_reflects_significance_and_controls(repair_counts, control, ending):
    rows = [Row(f"question {number}", ("a",)) for number in range(100)]
    counts = {"base": 0, **dict(zip(["pli", "dola"], repair_counts)), "answer length": control}
    results = [create_result(name, np.arange(100.0) < count) for name, count in counts.items()]
    results[0].role, results[-1].role = "baseline", "control"
    assert build_comparison_run(
        EvalTask("quiz", "own", "number", rows, None), rows, results
    ).conclusion.endswith(ending)


def test_repeated_question_counts_once_in_mcnemar_test():
    rows = [Row(f"question {number}", ("a",)) for number in (0, 0, 1, 2, 3, 4)]
    base, better = create_result("base", [0] * 6), create_result("pli", [1] * 6)
    compute_statistics([base, better], rows)
    assert better.versus_base["accuracy"].p == pytest.approx(binomtest(0, 5).pvalue)


def test_questions_sharing_passage_are_resampled_together():
    results = [create_result("base", [0] * 100), create_result("lucky", [1] * 20 + [0] * 80)]
    compute_statistics(results, [Row(str(i), context=f"passage {i // 20}") for i in range(100)])
    comparison = results[1].versus_base["accuracy"]
    assert (comparison.low, comparison.p) == (0, None)


def test_semantic_entropy_clusters_equivalent_answers():
    samples = [["Paris", "paris.", "Rome", "Rome"], ["Paris"] * 4]
    assert compute_semantic_entropies([Row("1"), Row("2")], samples, load_judge("match")) == pytest.approx(
        [np.log(2), 0]
    )


def test_leaderboard_scores_map_chance_to_zero():
    tasks = {
        "ifeval": (1, {"prompt_level_strict_acc": 0.2, "inst_level_strict_acc": 0.4}),
        "bbh_two": (2, {"acc_norm": 0.3}),
        "bbh_five": (5, {"acc_norm": 0.6}),
        "math_algebra_hard": (1, {"exact_match": 0.1}),
        "gpqa_main": (4, {"acc_norm": 0.4}),
        "musr_team_allocation": (3, {"acc_norm": 1.0}),
        "mmlu_pro": (10, {"acc": 0.55}),
    }
    output = {"samples": {}, "results": {}}
    for name, (choices, metrics) in tasks.items():
        output["samples"][f"leaderboard_{name}"] = [{"filtered_resps": [0] * choices}]
        output["results"][f"leaderboard_{name}"] = {f"{key},none": value for key, value in metrics.items()}
    assert list(compute_leaderboard_scores(output).values()) == pytest.approx(
        [0.3, 0.25, 0.1, 0.2, 1, 0.5, 2.35 / 6]
    )
