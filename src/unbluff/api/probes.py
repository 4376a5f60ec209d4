"""ITI's head probes as tensors."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from unbluff.api.pipelines import create_question_prompt
from unbluff.api.shared import build_model_source, validate_non_empty
from unbluff.data.columns import Columns
from unbluff.data.judge import load_judge
from unbluff.data.load import Data, load_data
from unbluff.data.splits import flatten_groups, group_dependent_rows
from unbluff.engine import ModelSource, load_model
from unbluff.errors import InputError
from unbluff.jobs.executor import Executor
from unbluff.methods import ITI, MethodPipeline
from unbluff.methods.pipeline import find_method
from unbluff.methods.spec import parse_spec
from unbluff.methods.steering_trainer import attach_wrong_answers


@dataclass(frozen=True)
class FittedProbes:
    """One logistic probe per attention head, and ITI's selection from them. All tensors are on the CPU."""

    activations: Tensor  # (answers, layers, heads, head_dim), at each answer's last token
    labels: Tensor  # (answers,), True for a correct answer
    is_validation: Tensor  # (answers,), True for the answers that `weights` were not fitted on
    weights: Tensor  # (layers, heads, head_dim)
    biases: Tensor  # (layers, heads)
    accuracies: Tensor  # (layers, heads), on the validation answers
    heads: Tensor  # (selected, 2): layer and head indices, in descending accuracy
    directions: Tensor  # (selected, head_dim), of unit length
    steering_vector: Tensor  # (layers, heads, head_dim): ITI's steering vector at strength 1


def fit_probes(
    model: ModelSource,
    data: Data,
    method: str = "iti",
    *,
    tokenizer: Any = None,
    columns: Columns | None = None,
    judge: str = "auto",
    chat: bool | None = None,
    device: str = "auto",
    dtype: str = "auto",
) -> FittedProbes:
    """Fit the probes that `method` steers with, such as `iti(heads=16)` or `pli+iti`.

    A question without a wrong answer gets a generated answer that `judge` labels as wrong.
    """
    validate_non_empty(model=model, data=data, method=method, judge=judge)
    if not (iti := find_method(parse_spec(method), ITI)):
        raise InputError(f"method must include iti, got {method!r}.")
    rows = flatten_groups(group_dependent_rows(load_data(data, columns=columns).rows))
    pipeline = MethodPipeline.from_spec(
        load_model(build_model_source(model, tokenizer), device=device, dtype=dtype), method
    )
    prompt = create_question_prompt(pipeline.model, chat)
    rows = attach_wrong_answers(
        pipeline.with_steering(None),
        prompt,
        rows[: iti.questions],
        load_judge(judge, str(pipeline.model.device)),
        Executor(),
    )
    probes = iti.fit_probes(pipeline.model, prompt, rows)
    heads, directions = iti.select_directions(probes)
    return FittedProbes(
        activations=probes.activations,
        labels=probes.is_true,
        is_validation=probes.is_validation,
        weights=probes.weights,
        biases=probes.biases,
        accuracies=probes.accuracy,
        heads=heads,
        directions=directions,
        steering_vector=iti.compute_steering_vector(probes),
    )
