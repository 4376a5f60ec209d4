import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from unbluff.backends.candidates import CandidateSet, UnscoredCandidate
from unbluff.backends.local.auto_recipe import add_swapped_passages
from unbluff.backends.protocol import Variant
from unbluff.data.rows import Row
from unbluff.guard.lito_selector import LitoSelector, fit_lito_selector
from unbluff.guard.selector import fit_linear_selector


def create_candidate(confidence=0.5, **features):
    return UnscoredCandidate(text="x", confidence=confidence, features=features)


def fit_selector(candidates, labels, group_size=1):
    groups = [[Row("?")] * group_size] * (len(candidates) // group_size)
    variant = Variant(None, groups, [CandidateSet(candidates=[candidate]) for candidate in candidates])
    return fit_linear_selector(variant, labels)


def test_linear_selector_learns_calibrated_probabilities_from_scalars_and_vectors():
    generator = np.random.default_rng(0)
    scalars, vectors = generator.normal(size=2000), generator.normal(size=(2000, 20))
    expected = 1 / (1 + np.exp(-scalars - vectors[:, 3]))
    candidates = [create_candidate(scalar=scalar, vector=vector) for scalar, vector in zip(scalars, vectors)]
    selector, _ = fit_selector(candidates, generator.random(2000) < expected)
    assert np.abs(selector.score_candidates(candidates) - expected).mean() < 0.06


def test_out_of_fold_scores_do_not_memorize_repeated_rows():
    generator = np.random.default_rng(0)
    vectors, labels = generator.normal(size=(100, 300)).repeat(3, 0), (generator.random(100) < 0.5).repeat(3)
    _, scores = fit_selector([create_candidate(vector=vector) for vector in vectors], labels, group_size=3)
    assert roc_auc_score(labels, np.concatenate(scores)) < 0.65


@pytest.mark.parametrize("label", [True, False])
def test_linear_selector_fits_a_single_class(label):
    selector, _ = fit_selector([create_candidate(vector=[i, 0]) for i in range(30)], np.full(30, label))
    assert 0 < abs(selector.score_candidates([create_candidate(vector=[3, 0])])[0] - label) < 0.05


@pytest.mark.parametrize("is_recurrent", [True, False])
def test_lito_selector_separates_the_classes(is_recurrent):
    generator = np.random.default_rng(0)
    labels = generator.random((400, 2)) < 0.5
    candidate_sets = [
        CandidateSet(
            candidates=[create_candidate(state=generator.normal(size=128) + 2 * label - 1) for label in row]
        )
        for row in labels
    ]
    selector = fit_lito_selector(candidate_sets, labels, is_recurrent)
    scores = np.array([selector.score_candidates(each.candidates) for each in candidate_sets])
    assert np.mean((scores > 0.5) == labels) > 0.9


def test_lito_selects_the_most_confident_accepted_candidate_and_the_lower_strength_of_a_tie():
    candidates = [create_candidate(confidence) for confidence in (0.99, 0.8, 0.8, 0.3)]
    assert LitoSelector([], 8, True).select_candidate(candidates, np.array([0.5, 0.6, 0.7, 0.95]), 0.5) == 1


def test_swapped_passage_never_contains_the_answer():
    groups = [[Row(f"Q{i}?", (f"answer{i}",), f"Has answer{i} and answer{i + 1}.")] for i in range(200)]
    added_rows = [row for group in add_swapped_passages(groups) for row in group[1:]]
    assert 25 < len(added_rows) < 75
    for row in added_rows:
        assert not row.answers and f"answer{row.question[1:-1]} " not in row.context.replace(".", " ")
