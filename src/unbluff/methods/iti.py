"""Inference-Time Intervention: steers the heads whose probes best separate true answers from false ones."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor
from torch.nn.functional import normalize, softplus

from unbluff.data.rows import Row, collapse_whitespace
from unbluff.data.splits import flatten_groups, group_dependent_rows, split_groups
from unbluff.engine import Engine, Model, Request
from unbluff.errors import InputError
from unbluff.jobs.progress import track_progress
from unbluff.methods.base import Steering
from unbluff.methods.prompts import Prompt

PROBE_PROMPT = Prompt(query_template="Q: {question} A:")
PAPER_STRENGTH = 15.0
PAPER_HEAD_COUNT = 48
_MAX_ANSWERS_PER_LABEL = 4  # bounds memory for rows with many aliases


@dataclass(frozen=True)
class Probes:
    activations: Tensor  # (answers, layers, heads, head_dim), at each answer's last token
    is_true: Tensor  # (answers,)
    weights: Tensor  # (layers, heads, head_dim)
    accuracy: Tensor  # (layers, heads), on the 20% of questions in the validation split
    biases: Tensor  # (layers, heads)
    is_validation: Tensor  # (answers,), True for the answers to those questions


def probe_heads(model: Model, prompt: Prompt, rows: Sequence[Row]) -> Probes:
    training_rows, validation_rows = map(
        flatten_groups,
        split_groups(group_dependent_rows([row for row in rows if row.answers and row.wrong]), 0.2),
    )
    if not validation_rows:
        raise InputError("Head probes need at least three questions with both a correct and a wrong answer.")
    training_answers = _list_labelled_answers(training_rows)
    training_count, labelled_answers = (
        len(training_answers),
        training_answers + _list_labelled_answers(validation_rows),
    )

    def create_request(row: Row, answer: str) -> Request:
        ids, tokens = prompt.encode_answer(
            model.tokenizer, row.question, row.context, collapse_whitespace(answer)
        )
        # Scoring one placeholder token reads the answer's last position.
        return Request(ids + tokens, continuation_token_ids=[0], return_heads=True)

    activations = torch.empty(len(labelled_answers), *model.head_steering_shape)
    results = Engine([model]).score_requests(
        create_request(row, answer) for row, answer, _ in labelled_answers
    )
    for index, result in enumerate(track_progress(results, "Reading attention heads", len(labelled_answers))):
        assert result.heads is not None
        activations[index] = result.heads[0]
    is_true = torch.tensor([label for _, _, label in labelled_answers])

    # Fitting one layer at a time bounds memory. A layer has shape (heads, answers, head_dim).
    layers = activations[:training_count].permute(1, 2, 0, 3)
    layer_fits = (fit_logistic_regressions(layer, is_true[:training_count]) for layer in layers)
    weights, biases = map(torch.stack, zip(*layer_fits))
    predictions = torch.einsum("alhd,lhd->alh", activations[training_count:], weights) + biases > 0
    accuracy = (predictions == is_true[training_count:, None, None]).float().mean(0)
    is_validation = torch.arange(len(labelled_answers)) >= training_count
    return Probes(activations, is_true, weights, accuracy, biases, is_validation)


def fit_logistic_regressions(x: Tensor, is_true: Tensor) -> tuple[Tensor, Tensor]:
    """Return the weights and intercepts for `x` of shape (problems, rows, features).

    The weights have an L2 penalty with C=1, and the intercepts have none.
    """
    mean = x.mean(1, keepdim=True)  # centring moves only the intercept, and keeps float32 well conditioned
    x = torch.cat([x - mean, torch.ones_like(x[..., :1])], -1)
    y = is_true.to(x.dtype)[:, None]
    ridge = torch.ones(x.shape[-1], 1, dtype=x.dtype)
    ridge[-1] = 1e-6

    def compute_loss(w: Tensor) -> Tensor:
        return softplus((1 - 2 * y) * (x @ w)).sum(1, keepdim=True) + (ridge * w**2).sum(1, keepdim=True) / 2

    w = x.new_zeros(len(x), x.shape[-1], 1)
    for _ in range(50):
        p = (x @ w).sigmoid()
        gradient = x.mT @ (p - y) + ridge * w
        step = torch.linalg.solve(x.mT @ (x * (p * (1 - p))) + ridge.flatten().diag(), gradient)
        max_loss = compute_loss(w) * (1 + 1e-5)
        for _ in range(10):  # a full step can overshoot where the classes nearly separate
            if not (is_worse := compute_loss(w - step) > max_loss).any():
                break
            step = torch.where(is_worse, step / 2, step)
        w = w - step
        if (gradient * step).sum(1).max() < 1e-3:
            break
    return w[:, :-1, 0], w[:, -1, 0] - (mean @ w[:, :-1])[:, 0, 0]


def _list_labelled_answers(rows: Sequence[Row]) -> list[tuple[Row, str, bool]]:
    return [
        (row, answer, is_true)
        for row in rows
        for answers, is_true in ((row.answers, True), (row.wrong, False))
        for answer in answers[:_MAX_ANSWERS_PER_LABEL]
    ]


class ITI(Steering):
    name: ClassVar[str] = "iti"
    needs_wrong_answers: ClassVar[bool] = True

    # In standard deviations along the direction. None stands for the value that is selected after fitting.
    strength: float | None = None  # type: ignore[assignment]
    heads: PositiveInt = PAPER_HEAD_COUNT
    direction: Literal["mass_mean", "probe_weight", "random"] = "mass_mean"
    prompted: bool = False  # probe with the answering prompt instead of the paper's `PROBE_PROMPT`
    questions: int = Field(1204, ge=3)  # the maximum number probed; LITO's largest probe set
    seed: int = Field(0, ge=-(2**63), lt=2**64)
    max_ce_increase: NonNegativeFloat = 0.1  # in nats per token; limits the selected strength

    def fit(self, model: Model, prompt: Prompt, rows: Sequence[Row]) -> Tensor:
        return self.compute_steering_vector(self.fit_probes(model, prompt, rows))

    def fit_probes(self, model: Model, prompt: Prompt, rows: Sequence[Row]) -> Probes:
        head_count = model.depth * model.head_shape[0]
        # On a model with fewer heads than the default, the default selects all of them.
        if self.heads > head_count and self.heads != PAPER_HEAD_COUNT:
            raise InputError(f"iti: heads must be <= {head_count} for this model, got {self.heads}.")
        return probe_heads(model, prompt if self.prompted else PROBE_PROMPT, rows[: self.questions])

    def select_directions(self, probes: Probes) -> tuple[Tensor, Tensor]:
        """Return the (layer, head) indices of the steered heads, and the unit direction of each."""
        generator = torch.Generator().manual_seed(self.seed)
        if self.direction == "random":
            ranking = torch.randperm(probes.accuracy.numel(), generator=generator)
        else:
            ranking = probes.accuracy.flatten().argsort(descending=True, stable=True)
        layers, heads = torch.unravel_index(ranking[: self.heads], probes.accuracy.shape)
        activations = probes.activations[:, layers, heads]  # (answers, selected, head_dim)
        directions = {
            "mass_mean": activations[probes.is_true].mean(0) - activations[~probes.is_true].mean(0),
            "probe_weight": probes.weights[layers, heads],
            "random": torch.randn(activations.shape[1:], generator=generator),
        }
        return torch.stack([layers, heads], 1), normalize(directions[self.direction], dim=-1)

    def compute_steering_vector(self, probes: Probes) -> Tensor:
        indices, directions = self.select_directions(probes)
        layers, heads = indices.T
        projections = (probes.activations[:, layers, heads] * directions).sum(-1)
        steering_vector = torch.zeros_like(probes.weights)
        steering_vector[layers, heads] = projections.std(0, correction=0)[:, None] * directions
        return steering_vector
