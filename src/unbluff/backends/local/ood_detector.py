"""Out-of-distribution detection.

A question's score is the fraction of its embedding that a ridge regression on the training embeddings
does not explain.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.linalg import solve_triangular

_MAX_QUESTIONS = 1024
_RIDGE = 1.0


@dataclass(frozen=True)
class OodDetector:
    mean: np.ndarray  # (width,)
    std: np.ndarray  # (width,)
    basis: np.ndarray  # (questions, width)
    threshold: np.ndarray  # a scalar

    @classmethod
    def from_embeddings(cls, embeddings: np.ndarray, group_ids: Sequence[int], quantile: float) -> Self:
        """The threshold accepts the fraction `quantile` of in-distribution questions."""
        embeddings, ids = embeddings[:_MAX_QUESTIONS], np.asarray(group_ids[:_MAX_QUESTIONS])
        mean, std = embeddings.mean(0), embeddings.std(0) + 1e-6
        vectors = _normalize_vectors((embeddings - mean) / std)
        kernel = vectors @ vectors.T + _RIDGE * np.eye(len(vectors))
        # Leave-one-group-out scores, because a group's members resemble each other more than a new question.
        inverse = np.linalg.inv(kernel)
        blocks = (inverse[np.ix_(ids == group_id, ids == group_id)] for group_id in np.unique(ids))
        scores = np.concatenate([np.linalg.inv(block).diagonal() for block in blocks]) - _RIDGE
        basis = solve_triangular(np.linalg.cholesky(kernel), vectors, lower=True)
        return cls(mean, std, np.ascontiguousarray(basis, np.float32), np.quantile(scores, quantile))

    def compute_score(self, embedding: np.ndarray) -> float:
        # einsum, because BLAS would start threads that compete with torch's.
        projection = np.einsum("qw,w->q", self.basis, _normalize_vectors((embedding - self.mean) / self.std))
        return float(1 - (projection**2).sum())


def _normalize_vectors(vectors: np.ndarray) -> np.ndarray:
    return vectors / (np.linalg.norm(vectors, axis=-1, keepdims=True) + 1e-9)
