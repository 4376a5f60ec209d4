"""A guard's baselines: other rules that select from the same candidates, or abstain."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import permutations
from math import exp

import numpy as np
from scipy.stats import entropy

from unbluff.backends.candidates import CandidateSet, UnscoredCandidate
from unbluff.data.deduplication import normalize_for_deduplication
from unbluff.data.judge import Judge
from unbluff.data.rows import Row
from unbluff.data.splits import flatten_groups, group_dependent_rows, split_into_folds
from unbluff.evaluation.metrics import compute_ranking_metrics, create_open_reply
from unbluff.evaluation.runs import Reply, Result

LITO_THRESHOLD = 0.6
RANDOM_ABSTENTION = "random abstention"  # its replies are expected values, with no text
_CROSS_FIT_NOTE = "chosen on the other half of the questions"


@dataclass(frozen=True)
class LabelledCandidates:
    """In the methods, `candidates` has one candidate per row."""

    rows: Sequence[Row]
    candidate_sets: Sequence[CandidateSet]
    labels: dict[tuple[Row, str], bool]

    def get_labels(self, candidates: Sequence[UnscoredCandidate]) -> list[bool]:
        return [self.labels[row, candidate.text] for row, candidate in zip(self.rows, candidates)]

    def build_result(
        self,
        name: str,
        candidates: Sequence[UnscoredCandidate],
        scores: Sequence[float] | None = None,
        is_accepted: Sequence[bool] | None = None,
        note: str = "",
    ) -> Result:
        """Without `is_accepted`, only a refusal is an abstention, and an empty text is a wrong answer."""
        labels, replies = self.get_labels(candidates), []
        for index, (row, c) in enumerate(zip(self.rows, candidates)):
            is_answered = (
                (c.is_answer or not c.text) if is_accepted is None else (c.is_answer and is_accepted[index])
            )
            text, score = c.text if is_answered else None, scores[index] if scores else None
            replies.append(create_open_reply(row, text, labels[index], score))
        metrics = compute_ranking_metrics(scores, labels) if scores else {}
        return Result(method=name, role="baseline", note=note, replies=replies, metrics=metrics)

    def cross_fit_parameter(self, fit_parameter: Callable[[np.ndarray], float]) -> list[float]:
        """For each row, return `fit_parameter` of the mask of the fold that does not contain the row."""
        first_fold = set(flatten_groups(split_into_folds(group_dependent_rows(self.rows))[0]))
        mask = np.array([row in first_fold for row in self.rows])
        return np.where(mask, fit_parameter(~mask), fit_parameter(mask)).tolist()

    def build_tuned_result(
        self,
        name: str,
        candidates: Sequence[UnscoredCandidate],
        scores: Sequence[float],
        note: str = "the unsteered answer",
    ) -> Result:
        """Abstain below the threshold that maximizes TA."""
        values, labels = np.array(scores), np.array(self.get_labels(candidates))
        is_answer = np.array([candidate.is_answer for candidate in candidates])
        is_unanswerable = np.array([not row.answers for row in self.rows])

        def fit_threshold(mask: np.ndarray) -> float:
            def compute_objective(threshold: float) -> int:
                is_answered = is_answer & (values >= threshold)
                correct_count = np.where(is_answered, labels, is_unanswerable)[mask].sum()
                return correct_count * (labels | ~is_answered)[mask].sum()

            quantiles = np.quantile(values[mask], np.linspace(0, 1, 51)).tolist() if mask.any() else []
            return max([-np.inf, *quantiles], key=compute_objective)

        is_accepted = (values >= self.cross_fit_parameter(fit_threshold)).tolist()
        return self.build_result(
            name, candidates, scores, is_accepted, f"{note}; threshold {_CROSS_FIT_NOTE}"
        )


def compute_baselines(data: LabelledCandidates) -> list[Result]:
    """Return the base, LITO's other four baselines, those with a tuned threshold, and the oracle."""
    baselines = [each.baseline for each in data.candidate_sets]
    greedy = [[c for c in each.candidates if not c.config.rank] for each in data.candidate_sets]
    labels = np.array([data.get_labels(candidates) for candidates in zip(*greedy)])  # (configs, questions)
    best_indices = data.cross_fit_parameter(lambda mask: int(labels[:, mask].sum(1).argmax()))
    most_confident = [max(candidates, key=lambda c: c.confidence) for candidates in greedy]
    confidences = [candidate.confidence for candidate in most_confident]
    is_confident = [confidence > LITO_THRESHOLD for confidence in confidences]
    probabilities = [exp(c.logprob) * c.is_answer for c in baselines if c.logprob is not None]
    oracle = [
        max(each.candidates, key=lambda candidate: data.labels[row, candidate.text])
        for row, each in zip(data.rows, data.candidate_sets)
    ]
    return [
        data.build_result("base", baselines, note="the unsteered answer, always given"),
        data.build_result(
            "best rung", [each[int(i)] for each, i in zip(greedy, best_indices)], note=_CROSS_FIT_NOTE
        ),
        data.build_result("majority vote", list(map(_select_majority_candidate, greedy))),
        data.build_result("max confidence", most_confident, confidences),
        data.build_result(f"max confidence > {LITO_THRESHOLD}", most_confident, confidences, is_confident),
        data.build_tuned_result("confidence", baselines, [candidate.confidence for candidate in baselines]),
        *(
            [data.build_tuned_result("sequence probability", baselines, probabilities)]
            if probabilities
            else []
        ),
        data.build_result(
            "oracle", oracle, None, data.get_labels(oracle), "a correct candidate, if there is one"
        ),
    ]


def compute_random_abstention(base: Result, reference: Result, rows: Sequence[Row]) -> Result:
    """Return the expected result if `base` dropped answers at random down to the coverage of `reference`."""
    target_count, count = (sum(r.get_values("coverage")) for r in (reference, base))
    rate = min(1.0, target_count / count) if count else 1.0
    replies = []
    for row, reply in zip(rows, base.replies):
        abstention = create_open_reply(row, None, False).values
        replies.append(
            Reply(values={k: rate * v + (1 - rate) * abstention[k] for k, v in reply.values.items()})
        )
    note = f"the base, abstaining at random as often as {reference.method}"
    return Result(
        method=RANDOM_ABSTENTION,
        model=base.model,
        role="control",
        protocol=base.protocol,
        note=note,
        replies=replies,
    )


def compute_semantic_entropies(
    rows: Sequence[Row], samples: Sequence[Sequence[str]], judge: Judge
) -> list[float]:
    """Return the entropy over clusters of samples. Two samples share one if the judge accepts each for the other."""
    pairs = [
        (Row(row.question, (a,)), b)
        for row, texts in zip(rows, samples)
        for a, b in permutations(dict.fromkeys(filter(None, texts)), 2)
    ]
    verdicts = zip(pairs, judge.verdicts(pairs))
    accepted = {(row.question, *row.answers, b) for (row, b), is_correct in verdicts if is_correct}
    entropies = []
    for row, texts in zip(rows, samples):
        cluster_sizes = Counter[str]()
        for a in texts:
            clusters = (b for b in cluster_sizes if {(row.question, a, b), (row.question, b, a)} <= accepted)
            cluster_sizes[next(clusters, a)] += 1
        entropies.append(float(entropy(sorted(cluster_sizes.values()))))
    return entropies


def _select_majority_candidate(candidates: Sequence[UnscoredCandidate]) -> UnscoredCandidate:
    votes = Counter(normalize_for_deduplication(candidate.text) for candidate in candidates)
    return max(candidates, key=lambda c: (votes[normalize_for_deduplication(c.text)], c.confidence))
