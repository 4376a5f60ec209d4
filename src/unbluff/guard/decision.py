"""The decision rule. Answering, calibration, variant selection and the analyses all call this one function."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from unbluff.backends.candidates import CandidateSet, Reason, UnscoredCandidate
from unbluff.guard.lito_selector import LitoSelector
from unbluff.guard.selector import LinearSelector

# A candidate's score must not depend on later candidates, so that a second round can be omitted.
type Selector = LinearSelector | LitoSelector


class Decision(NamedTuple):
    best_index: int
    probabilities: np.ndarray  # of the candidates of the rounds that count
    reason: Reason | None  # None if the best candidate is returned

    @property
    def probability(self) -> float:
        return float(self.probabilities[self.best_index])


def apply_decision_rule(
    candidate_set: CandidateSet,
    selector: Selector,
    threshold: float,
    second_round_range: tuple[float, float] = (0.0, 1.0),
    allow_unfamiliar: bool = False,
    scores: np.ndarray | None = None,
) -> Decision:
    """`scores` replaces the selector's output. A second round counts only if `ask` would have run it."""
    candidates = candidate_set.candidates
    probabilities = mask_scores(
        candidates, selector.score_candidates(candidates) if scores is None else scores
    )
    first_round = probabilities[: len(candidates) - candidate_set.second_round_count]
    if not needs_second_round(first_round, second_round_range):
        probabilities = first_round
    index = selector.select_candidate(candidates, probabilities, threshold)
    reason = (
        candidate_set.abstention_reason
        or (None if allow_unfamiliar else candidate_set.ood_reason)
        or candidates[index].rejection
        or (None if probabilities[index] > threshold else Reason.UNSURE)
    )
    return Decision(index, probabilities, reason)


def mask_scores(candidates: Sequence[UnscoredCandidate], scores: np.ndarray) -> np.ndarray:
    """Return `scores` with 0 for each rejected candidate, and 1 for any other exact match."""
    return np.array(
        [0.0 if c.rejection else 1.0 if c.is_exact_match else float(s) for c, s in zip(candidates, scores)]
    )


def needs_second_round(probabilities: np.ndarray, second_round_range: tuple[float, float]) -> bool:
    return bool(second_round_range[0] <= probabilities.max() <= second_round_range[1])
