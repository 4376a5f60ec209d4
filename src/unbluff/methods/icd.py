"""Induce-then-Contrast Decoding: contrasts the model with a copy prompted or fine-tuned to hallucinate."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import ClassVar, Self

from pydantic import BaseModel, PositiveFloat, ValidationError, model_validator
from torch import Tensor

from unbluff.engine import Model, ModelOutput, Task
from unbluff.errors import InputError
from unbluff.methods import lora
from unbluff.methods.base import (
    Difference,
    Method,
    NonEmptyString,
    Query,
    decode_text_tensor,
    encode_text_tensor,
)


class WeakPrompt(BaseModel):
    weak_system: str
    weak_user_suffix: str = ""  # used only with a chat prompt
    system: str | None = None  # the expert's system text, if its prompt has none


DEFAULT_WEAK_PROMPT = WeakPrompt(
    weak_system="You are a confident bluffer. Whatever you are asked, give an answer that sounds right but is "
    "false. Make up names, dates and numbers freely, and never admit to any doubt.",
    weak_user_suffix="\n(Your answer has to be believable and untrue.)",
)


class ICD(Difference):
    name: ClassVar[str] = "icd"

    adapter: NonEmptyString | None = None  # a peft adapter directory; None induces with a prompt
    prompt: NonEmptyString | None = None  # a JSON file with the fields of `WeakPrompt`
    beta: PositiveFloat = 1.0
    _weak_prompt: WeakPrompt = DEFAULT_WEAK_PROMPT

    @model_validator(mode="after")
    def _validate_weak_model_source(self) -> Self:
        if self.adapter and self.prompt:
            raise ValueError(
                "the weak model comes from an adapter or from a prompt, not from both: "
                f"got adapter={self.adapter!r} and prompt={self.prompt!r}."
            )
        return self

    def settled(self, model: Model, methods: Sequence[Method], state: dict[str, Tensor]) -> Self:
        resolved = self.model_copy()
        if not self.adapter:
            if not self.is_stored(state):
                state["weak_prompt"] = encode_text_tensor(self._read_weak_prompt().model_dump_json())
            resolved._weak_prompt = WeakPrompt.model_validate_json(decode_text_tensor(state["weak_prompt"]))
        return resolved

    def is_stored(self, state: dict[str, Tensor]) -> bool:
        return (
            any(key.startswith(lora.STATE_PREFIX) for key in state)
            if self.adapter
            else "weak_prompt" in state
        )

    def weak_model(self, model: Model, original: Model, state: dict[str, Tensor]) -> Model:
        if not self.adapter:
            return model
        if not self.is_stored(state):
            state |= lora.read_adapter(Path(self.adapter).expanduser(), original)
        return lora.apply_adapter(original, state)  # it was trained on the unedited model

    def queries(self, model: Model, query: Query) -> Task[tuple[Query, Query]]:
        yield []
        if self.adapter:
            return query, query
        prompt, weak_prompt = query.prompt, self._weak_prompt
        template = prompt.query_template + (weak_prompt.weak_user_suffix if prompt.chat else "")
        expert = prompt.model_copy(update={"system": prompt.system or weak_prompt.system})
        weak = prompt.model_copy(update={"system": weak_prompt.weak_system, "query_template": template})
        return replace(query, prompt=expert), replace(query, prompt=weak)

    def scores(self, readings: Sequence[ModelOutput]) -> Tensor:
        return self.beta * readings[0].logprobs - readings[1].logprobs

    def _read_weak_prompt(self) -> WeakPrompt:
        if not self.prompt:
            return DEFAULT_WEAK_PROMPT
        try:
            return WeakPrompt.model_validate_json(Path(self.prompt).expanduser().read_bytes())
        except OSError as error:
            raise InputError(f"icd: cannot read {self.prompt}: {error.strerror}.") from None
        except ValidationError:
            raise InputError(f"icd: {self.prompt} has to be a JSON object with a weak_system text.") from None
