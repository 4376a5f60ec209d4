"""The ranking and the features that the selectors of guards with `feature_version` 1 were calibrated on."""

from collections.abc import Iterable, Sequence

import numpy as np

from unbluff.backends.faq.scoring import CANDIDATE_COUNT, ScoredMatch
from unbluff.documents import Index

_SCORE_NAMES = ("answer_cosine", "max_question_cosine", "mean_question_cosine", "bm25", "rank_score")


def score_matches_v1(
    index: Index,
    rows_by_answer: Iterable[Sequence[int]],
    question: str,
    excluded_rows: Sequence[int],
    exact_row_index: int | None,
) -> list[ScoredMatch]:
    bm25, idf_sum, cosines = index.score_passages(question)
    groups = [kept for rows in rows_by_answer if (kept := [row for row in rows if row not in excluded_rows])]
    indices, sizes = np.concatenate(groups), np.array([len(group) for group in groups])
    starts = sizes.cumsum() - sizes
    max_cosine, answer_cosine = np.maximum.reduceat(cosines[indices], starts).T
    mean_cosine = np.add.reduceat(cosines[indices, 0], starts) / sizes
    max_bm25 = np.maximum.reduceat(bm25[indices], starts) / idf_sum
    scores = np.stack([answer_cosine, max_cosine, mean_cosine, max_bm25, answer_cosine + mean_cosine / 2], 1)
    is_inexact = [exact_row_index not in group for group in groups]
    matches = []
    for i in np.lexsort((-scores[:, -1], is_inexact))[:CANDIDATE_COUNT]:
        margins = scores[i] - np.delete(scores, i, 0).max(0, initial=0)
        features = dict(zip(_SCORE_NAMES, scores[i]))
        features |= {f"{name}_margin": margin for name, margin in zip(_SCORE_NAMES, margins)}
        matches.append(ScoredMatch(groups[i][cosines[groups[i], 0].argmax()], features, is_near_miss=False))
    return matches
