"""The base classes of methods. A subclass with a `name` is registered for specs, and its fields are its options."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Self

import torch
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PositiveFloat
from torch import Tensor

from unbluff.data.rows import Row
from unbluff.engine import Model, ModelOutput, Rule, Task
from unbluff.methods.prompts import Prompt

METHODS: dict[str, type["Method"]] = {}
# Accepts a scalar for a list option: `at=24` is `at=[24]`.
ONE_OR_MORE = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])
NonEmptyString = Annotated[str, Field(min_length=1)]


class Method(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)
    name: ClassVar[str]

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        if "name" in vars(cls):
            METHODS[cls.name] = cls

    def settled(self, model: Model, methods: Sequence["Method"], state: dict[str, Tensor]) -> Self:
        """Return a copy with the options resolved that depend on the unedited `model`, on `methods` or on a file.

        Store file contents in `state`, so that a saved guard does not need the file.
        """
        return self

    def is_stored(self, state: dict[str, Tensor]) -> bool:
        """Return whether `state` contains everything that the options refer to. If not, a guard fails to load."""
        return True


class Edit(Method):
    """Modifies the layers. The other methods of the pipeline run on the edited model."""

    def edit(self, model: Model) -> Model:
        """Return a new model built on a `view` of the network. `model` must not be modified."""
        raise NotImplementedError

    def map_exit_index(self, index: int, depth: int) -> int:
        """Map exit `index` of the original model, which has `depth` blocks, to the edited model."""
        return index


class Steering(Method):
    """Adds `strength` times a fitted vector to the heads or the residual stream, from the last prompt token."""

    strength: float = 1.0
    needs_wrong_answers: ClassVar[bool] = False  # whether `fit` requires `row.wrong`

    def fit(self, model: Model, prompt: Prompt, rows: Sequence[Row]) -> Tensor:
        """Return the steering vector at strength 1. Its shape selects where it is added.

        `model.head_steering_shape`, (layers, heads, head_dim), steers the attention heads' outputs.
        `model.residual_steering_shape`, (layers, hidden_size), steers each block's output.
        """
        raise NotImplementedError


@dataclass(frozen=True)
class Query:
    """A question with its prompt, before tokenization."""

    prompt: Prompt
    question: str
    context: str | None = None
    is_free_text: bool = False  # the reply is unconstrained text, so it may copy any label in the prompt


class Contrast(Method):
    """Replaces the next-token scores, typically by contrasting them with those of a weaker stream."""

    def rule(self, model: Model, scoring: bool) -> Rule:
        """Return the sampling rule. `scoring` is True for multiple choice and False for generation."""
        raise NotImplementedError

    def weak_model(self, model: Model, original: Model, state: dict[str, Tensor]) -> Model | None:
        """Return the second stream's model, or None. `original` is `model` before any edit.

        Tensors added to `state` are saved with a guard and restored when it is loaded.
        """
        return None

    def queries(self, model: Model, query: Query) -> Task[tuple[Query, Query]]:
        """Return the queries of the first and the second stream."""
        yield []
        return query, query


class Difference(Contrast):
    """A contrast that is defined by `scores`, with the shared options `rho`, `raw` and `penalty`."""

    rho: float | None = Field(None, ge=0, le=1)  # minimum probability relative to the most likely token
    raw: bool = False  # in multiple choice, sum unnormalized scores, as the papers do
    penalty: PositiveFloat = 1.0
    generation_rho: ClassVar[float] = 0.1

    def scores(self, readings: Sequence[ModelOutput]) -> Tensor:
        """Return scores of shape (rows, vocabulary). `readings` has one `ModelOutput` per stream."""
        raise NotImplementedError

    def early_exits(self, model: Model) -> tuple[int, ...]:
        """Return the exit indices that `scores` reads."""
        return ()

    def rule(self, model: Model, scoring: bool) -> Rule:
        default_rho = 0.0 if scoring else self.generation_rho
        return Rule(
            self.scores,
            self.early_exits(model),
            plausibility=default_rho if self.rho is None else self.rho,
            normalised=not (scoring and self.raw),
            penalty=self.penalty,
            among_plausible=not scoring,
        )


class Penalty(Contrast):
    """Only a repetition penalty. It is the control for DoLa, which generates with one."""

    name: ClassVar[str] = "penalty"

    factor: PositiveFloat = 1.2

    def rule(self, model: Model, scoring: bool) -> Rule:
        return Rule(penalty=self.factor)


def encode_text_tensor(text: str) -> Tensor:
    """Encode `text` as UTF-8 for `state`, which contains only tensors."""
    return torch.tensor(list(text.encode()), dtype=torch.uint8)


def decode_text_tensor(tensor: Tensor) -> str:
    return bytes(tensor.tolist()).decode()


def find_method[M: Method](methods: Sequence[Method], kind: type[M]) -> M | None:
    return next((method for method in methods if isinstance(method, kind)), None)
