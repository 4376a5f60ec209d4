"""The linear selector maps a candidate's named features to its probability of being correct."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from scipy.special import expit

from unbluff.backends.candidates import UnscoredCandidate
from unbluff.backends.pretrained import PretrainedSelector
from unbluff.backends.protocol import Variant
from unbluff.errors import InputError

_FOLD_COUNT = 5
_VECTOR_PRIOR_NORMS = (
    0.0,
    0.5,
    1.0,
)  # of all vector features' weights together; cross-validation selects one
_PRETRAINED_SAMPLE_COUNT = 100  # a pretrained selector weighs as much as this many labelled questions
_BIAS_PRIOR_STD = 5.0  # keeps the bias finite if all labels are equal


@dataclass(frozen=True)
class LinearSelector:
    """A logistic regression. It ignores features that it was not fitted on."""

    feature_names: list[str]
    weights: np.ndarray  # of the concatenated features
    bias: float

    @classmethod
    def from_weights(cls, weights: Mapping[str, float]) -> Self:
        names = [name for name in weights if name != "bias"]
        return cls(names, np.array([weights[name] for name in names], float), weights["bias"])

    @classmethod
    def from_state(cls, feature_names: list[str], tensors: dict[str, torch.Tensor]) -> Self:
        return cls(feature_names, tensors["weights"].numpy(), tensors["bias"].item())

    def state_dict(self) -> dict[str, torch.Tensor]:
        return {"weights": torch.tensor(self.weights), "bias": torch.tensor(self.bias, dtype=torch.float64)}

    def score_candidates(self, candidates: Sequence[UnscoredCandidate]) -> np.ndarray:
        features = stack_features(candidates, self.feature_names).astype(float)
        return expit((features * self.weights).sum(1) + self.bias)

    def select_candidate(
        self, candidates: Sequence[UnscoredCandidate], probabilities: np.ndarray, threshold: float
    ) -> int:
        return int(probabilities.argmax())


def stack_features(candidates: Sequence[UnscoredCandidate], names: Sequence[str]) -> np.ndarray:
    """Return the concatenated features `names`, with one row per candidate."""
    try:
        return np.array([np.concatenate([c.features[name] for name in names]) for c in candidates])
    except KeyError as error:
        raise InputError(
            f"The guard's selector needs the feature {error}, which this release does not compute. "
            "Upgrade unbluff, or fit the guard again."
        ) from None


def fit_linear_selector(
    variant: Variant, labels: np.ndarray, pretrained: PretrainedSelector | None = None
) -> tuple[LinearSelector, list[np.ndarray]]:
    """Return the selector, and the scores of each candidate set. `labels` has one entry per candidate.

    With vector features, which can memorize the labels, each score comes from a fit without its group.
    """
    candidate_lists = [candidate_set.candidates for candidate_set in variant.candidate_sets]
    candidates, counts = [c for each in candidate_lists for c in each], list(map(len, candidate_lists))
    names, sizes = list(candidates[0].features), np.array(list(map(len, candidates[0].features.values())))
    features, is_vector = stack_features(candidates, names), np.repeat(sizes > 1, sizes)
    mean, std = features.mean(0), features.std(0, ddof=1)
    std[std <= 1e-4] = np.inf  # a constant feature gets no weight
    features = (features - mean) / std
    # The candidates of one question that have the same text share the weight of one sample.
    sample_weights = np.repeat(variant.row_weights or np.ones(len(counts)), counts) * [
        (not c.rejection) / Counter(other.text for other in each)[c.text]
        for each in candidate_lists
        for c in each
    ]
    labels = labels.astype(float)
    if pretrained and pretrained.datasets:
        # Soft labels shrink the fit toward the pretrained selector, which matters when there are few rows.
        fraction = _PRETRAINED_SAMPLE_COUNT / (
            _PRETRAINED_SAMPLE_COUNT + sum(variant.row_weights or [len(counts)])
        )
        labels += fraction * (
            LinearSelector.from_weights(pretrained.weights).score_candidates(candidates) - labels
        )
        sample_weights /= 1 - fraction
    prior, logits = np.full(len(mean), variant.prior_std), None
    if is_vector.any():
        folds = np.repeat([i % _FOLD_COUNT for i, group in enumerate(variant.groups) for _ in group], counts)
        priors = [np.where(is_vector, norm / is_vector.sum() ** 0.5, prior) for norm in _VECTOR_PRIOR_NORMS]
        trials = [(p, _predict_out_of_fold(features, labels, sample_weights, p, folds)) for p in priors]
        prior, logits = min(
            trials, key=lambda trial: np.logaddexp(0, (1 - 2 * labels) * trial[1]) @ sample_weights
        )
    weights, bias = _fit_regression(features, labels, sample_weights, prior)
    scores = expit(features @ weights + bias if logits is None else logits)
    selector = LinearSelector(names, weights / std, float(bias - mean @ (weights / std)))
    return selector, np.split(scores, np.cumsum(counts)[:-1])


def _predict_out_of_fold(
    features: np.ndarray, labels: np.ndarray, sample_weights: np.ndarray, prior: np.ndarray, folds: np.ndarray
) -> np.ndarray:
    logits = np.zeros(len(labels))
    for mask in (folds == fold for fold in np.unique(folds)):
        weights, bias = _fit_regression(features[~mask], labels[~mask], sample_weights[~mask], prior)
        logits[mask] = features[mask] @ weights + bias
    return logits


def _fit_regression(
    features: np.ndarray, labels: np.ndarray, sample_weights: np.ndarray, prior: np.ndarray
) -> tuple[np.ndarray, float]:
    """Return the MAP weights and bias, for a normal prior on the weights with the standard deviations `prior`."""
    from sklearn.linear_model import LogisticRegression  # slow to import, and not needed to answer

    is_used, weights = prior > 0, np.zeros(len(prior))
    inputs = np.pad(features[:, is_used] * prior[is_used], ((0, 0), (0, 1)), constant_values=_BIAS_PRIOR_STD)
    # A soft label's row appears once in each class. Two rows of zeros, which have no gradient, supply both
    # classes, as scikit-learn requires.
    class_weights = np.stack([sample_weights * (1 - labels), sample_weights * labels], 1)
    rows, classes = class_weights.nonzero()
    regression = LogisticRegression(alpha=1, fit_intercept=False, tol=1e-5, max_iter=1000)
    regression.fit(
        np.pad(inputs[rows], ((0, 2), (0, 0))), [*classes, 0, 1], [*class_weights[rows, classes], 1, 1]
    )
    weights[is_used] = regression.coef_[0, :-1] * prior[is_used]
    return weights, regression.coef_[0, -1] * _BIAS_PRIOR_STD
