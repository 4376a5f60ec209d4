"""LITO's selector as published: an LSTM, or an MLP, over each candidate's mean hidden state."""

import copy
from collections.abc import Sequence
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from unbluff.backends.candidates import CandidateSet, UnscoredCandidate
from unbluff.guard.selector import stack_features
from unbluff.jobs.progress import track_progress

_EPOCHS, _WARMUP_EPOCHS, _EARLY_STOPPING_EPOCHS, _BATCH_SIZE, _SEED = 50, 20, 10, 32, 42
_OVERSAMPLED_COUNT, _UNDERSAMPLED_COUNT = 300, 30


class LitoSelector(nn.Module):
    def __init__(self, feature_names: list[str], width: int, is_recurrent: bool) -> None:
        super().__init__()
        self.feature_names, size = feature_names, max(1, width // 8)
        self.reader = nn.LSTM(width, size, batch_first=True) if is_recurrent else nn.Linear(width, size)
        self.head = nn.Sequential(nn.Dropout(0.2), nn.Linear(size, 1))

    @classmethod
    def from_state(cls, feature_names: list[str], tensors: dict[str, Tensor]) -> Self:
        is_recurrent = "reader.weight" not in tensors
        width = tensors["reader.weight_ih_l0" if is_recurrent else "reader.weight"].shape[1]
        with torch.device("meta"):
            selector = cls(feature_names, width, is_recurrent)
        selector.load_state_dict(tensors, assign=True)
        return selector.eval()

    def forward(self, states: Tensor) -> Tensor:
        """Map (questions, candidates, width), in ascending strength, to logits (questions, candidates)."""
        output = self.reader(states)
        return self.head(output[0] if isinstance(self.reader, nn.LSTM) else output.relu())[..., 0]

    @torch.no_grad()
    def score_candidates(self, candidates: Sequence[UnscoredCandidate]) -> np.ndarray:
        return (
            self(torch.from_numpy(stack_features(candidates, self.feature_names))[None])[0].sigmoid().numpy()
        )

    def select_candidate(
        self, candidates: Sequence[UnscoredCandidate], probabilities: np.ndarray, threshold: float
    ) -> int:
        """Return the index of the most confident candidate above `threshold`. Ties go to the lower strength."""
        indices = np.flatnonzero(probabilities > threshold).tolist()
        return max(
            indices, key=lambda index: candidates[index].confidence, default=int(probabilities.argmax())
        )


@torch.enable_grad()
def fit_lito_selector(
    candidate_sets: Sequence[CandidateSet],
    labels: np.ndarray,
    is_recurrent: bool = True,
    resample: bool = True,
) -> LitoSelector:
    """`labels` is (questions, candidates). The last fifth of the questions selects the epoch, and is not resampled."""
    names = list(candidate_sets[0].candidates[0].features)
    states = torch.from_numpy(np.array([stack_features(each.candidates, names) for each in candidate_sets]))
    targets, train_count = (
        torch.as_tensor(labels, dtype=torch.float32),
        len(states) - max(1, len(states) // 5),
    )
    indices = torch.from_numpy(
        resample_label_patterns(labels[:train_count]) if resample else np.arange(train_count)
    )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(_SEED)
        selector = LitoSelector(names, states.shape[-1], is_recurrent)
        optimizer = torch.optim.Adam(selector.parameters(), lr=5e-5, weight_decay=1e-3)
        best_selector, best_score, best_epoch = selector, -1.0, _WARMUP_EPOCHS
        for epoch in track_progress(range(_EPOCHS), "Training the selector", _EPOCHS):
            selector.train()
            for batch in indices[torch.randperm(len(indices))].split(_BATCH_SIZE):
                optimizer.zero_grad()
                losses = binary_cross_entropy_with_logits(
                    selector(states[batch]), targets[batch], reduction="none"
                )
                losses.mean(0).sum().backward()
                optimizer.step()
            if epoch < _WARMUP_EPOCHS:
                continue
            predictions = (selector.eval()(states[train_count:]) > 0).numpy()
            if (score := sum(compute_accuracy_and_f1(predictions, labels[train_count:]))) > best_score:
                best_selector, best_score, best_epoch = copy.deepcopy(selector), score, epoch
            elif epoch - best_epoch >= _EARLY_STOPPING_EPOCHS:
                break
    return best_selector


def resample_label_patterns(labels: np.ndarray) -> np.ndarray:
    """Return row indices of `labels` (questions, candidates), resampled as in the authors' code.

    The n rows that share a label pattern are oversampled to 300, and then n - 30 rows are removed. This
    inverts the class priors, so the selector's outputs are not calibrated probabilities.
    """
    generator = np.random.default_rng(_SEED)
    samples = []
    for pattern in np.unique(labels, axis=0):
        indices = np.flatnonzero((labels == pattern).all(1))
        duplicates = generator.choice(indices, max(0, _OVERSAMPLED_COUNT - len(indices)))
        removed_count = max(0, len(indices) - _UNDERSAMPLED_COUNT)
        samples.append(generator.permutation(np.concatenate([indices, duplicates]))[removed_count:])
    return np.concatenate(samples)


def compute_accuracy_and_f1(predictions: np.ndarray, labels: np.ndarray) -> tuple[float, float]:
    """Both arguments are (questions, candidates). The metrics are averaged over the candidate positions."""
    f1 = 2 * (predictions & labels).sum(0) / np.maximum(1, predictions.sum(0) + labels.sum(0))
    return float((predictions == labels).mean()), float(np.mean(f1))
