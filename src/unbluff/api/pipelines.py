"""Loads the method pipeline of `generate`, `harness_model`, `export` and `apply_methods`."""

from dataclasses import dataclass
from typing import Any

from unbluff.api.shared import build_model_source, resolve_guard, validate_non_empty
from unbluff.backends.local.backend import get_method_pipeline
from unbluff.data.columns import Columns
from unbluff.data.judge import load_judge
from unbluff.data.load import Data, load_data
from unbluff.engine import Model, ModelSource, load_model
from unbluff.errors import InputError
from unbluff.guard.guard import Guard
from unbluff.jobs.atomic_io import PathLike
from unbluff.jobs.executor import Executor
from unbluff.methods import MethodPipeline, Steering
from unbluff.methods.pipeline import find_method
from unbluff.methods.prompts import Prompt
from unbluff.methods.spec import parse_spec
from unbluff.methods.steering_trainer import fit_steering
from unbluff.methods.strength import select_strength


@dataclass
class PipelineLoader:
    """Loads a guard's pipeline, or applies `method` to `model` and fits it on `fit_on`.

    The constructor validates the arguments and reads `fit_on`, so bad input is rejected before a model loads.
    """

    model: ModelSource | None
    method: str | None
    tokenizer: Any = None
    guard: Guard | PathLike | None = None
    fit_on: Data | None = None
    columns: Columns | None = None
    judge: str = "auto"
    chat: bool | None = None
    device: str = "auto"
    dtype: str = "auto"

    def __post_init__(self) -> None:
        validate_non_empty(
            model=self.model, method=self.method, guard=self.guard, fit_on=self.fit_on, judge=self.judge
        )
        if self.guard is None and self.model is None:
            raise InputError("Either a model (--model) or a guard (--guard) is required.")
        if self.guard is not None and (self.method is not None or self.fit_on is not None):
            raise InputError("A guard includes its own fitted method, so leave out --method and --fit-on.")
        self.model_source = build_model_source(self.model, self.tokenizer)
        self.methods, self.training_data = parse_spec(self.method or "base"), None
        if steering := find_method(self.methods, Steering):
            if self.fit_on is None:
                raise InputError(
                    f"{steering.name} has to be fitted first: pass --fit-on DATA, or use a guard."
                )
            self.training_data = load_data(self.fit_on, columns=self.columns)

    def load_pipeline(self, loaded_model: Model | None = None) -> MethodPipeline:
        """`loaded_model` replaces `model`, for a caller that shares it or needs unpacked weights."""
        source = loaded_model or self.model_source
        if self.guard is not None:
            return get_method_pipeline(resolve_guard(self.guard, source, self.device, self.dtype).backend)
        model = load_model(source, device=self.device, dtype=self.dtype)
        pipeline = MethodPipeline.from_spec(model, self.method or "base")
        if self.training_data is None:
            return pipeline
        prompt, judge = create_question_prompt(model, self.chat), load_judge(self.judge, str(model.device))
        pipeline = fit_steering(pipeline, prompt, self.training_data.rows, judge, Executor())
        return select_strength(pipeline, prompt.chat)


def should_use_chat(model: Model, chat: bool | None) -> bool:
    return bool(model.tokenizer.chat_template) if chat is None else chat


def create_question_prompt(model: Model, chat: bool | None) -> Prompt:
    """Return a prompt with only the question: no instruction and no examples."""
    return Prompt(query_template="{question}", chat=True) if should_use_chat(model, chat) else Prompt()
