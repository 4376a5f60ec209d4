"""Generates free text under any method."""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from itertools import starmap
from numbers import Real
from typing import Any

from unbluff.api.pipelines import PipelineLoader, should_use_chat
from unbluff.api.shared import validate_integer
from unbluff.backends.requests import parse_request
from unbluff.data.columns import Columns
from unbluff.data.load import Data
from unbluff.engine import ModelSource, Task
from unbluff.errors import InputError
from unbluff.guard.guard import Guard
from unbluff.jobs.atomic_io import PathLike
from unbluff.methods import MethodPipeline, Query
from unbluff.methods.prompts import Prompt


def generate[Texts: (str, list[str])](
    prompts: Texts,
    model: ModelSource | None = None,
    method: str | None = None,
    *,
    tokenizer: Any = None,
    guard: Guard | PathLike | None = None,
    fit_on: Data | None = None,
    columns: Columns | None = None,
    judge: str = "auto",
    max_new_tokens: int = 256,
    temperature: float = 0.0,
    seed: int = 0,
    chat: bool | None = None,
    watch: Callable[[int, str], None] | None = None,
    device: str = "auto",
    dtype: str = "auto",
) -> Texts:
    """Continue each prompt, through the model's chat template if it has one. This never abstains.

    Args:
        guard: Use this guard's method, without its abstention.
        max_new_tokens: The maximum number of generated tokens.
        temperature: The sampling temperature. 0 is greedy.
        seed: The seed for sampling.
        watch: Called after every token with the prompt's index and its text so far.
    """
    if not isinstance(prompts, Iterable):
        raise InputError(f"prompts must be a string or a list of strings, got {prompts!r}.")
    texts = [prompts] if isinstance(prompts, str) else list(prompts)
    generation = TextGeneration(texts, max_new_tokens, temperature, seed)
    loader = PipelineLoader(model, method, tokenizer, guard, fit_on, columns, judge, chat, device, dtype)
    outputs = generation.generate_texts(loader.load_pipeline(), chat, watch)
    return outputs[0] if isinstance(prompts, str) else outputs


@dataclass(frozen=True)
class TextGeneration:
    """Validated prompts and sampling parameters, which can be run under several pipelines."""

    prompts: list[str]
    max_new_tokens: int
    temperature: float
    seed: int

    def __post_init__(self) -> None:
        for index, text in enumerate(self.prompts):
            if not isinstance(text, str) or not text.strip():
                raise InputError(f"prompts[{index}] must be a non-empty string, got {text!r}.")
            parse_request(text, None)
        validate_integer("max_new_tokens", self.max_new_tokens, minimum=1)
        validate_integer("seed", self.seed)
        if not isinstance(self.temperature, Real) or not 0 <= float(self.temperature) < math.inf:
            raise InputError(f"temperature must be finite and >= 0, got {self.temperature!r}.")

    def generate_texts(
        self, pipeline: MethodPipeline, chat: bool | None, on_text: Callable[[int, str], None] | None
    ) -> list[str]:
        prompt = Prompt(query_template="{question}", stop=(), chat=should_use_chat(pipeline.model, chat))
        steering_vector, repeat_counts = pipeline.get_steering_vector(), Counter[str]()

        def create_task(index: int, text: str) -> Task[str]:
            # A sample does not depend on the other prompts, except that a repeated prompt gets another seed.
            seed = (int(self.seed) + repeat_counts[text]) % 2**64
            repeat_counts[text] += 1
            request = yield from pipeline.create_request(
                Query(prompt, text, is_free_text=True),
                steering_vector=steering_vector,
                temperature=self.temperature,
                seed=seed,
                skip_reasoning=False,
                # A token can end inside a character, which is withheld until it is complete.
                on_text=(lambda partial_text: on_text(index, partial_text.rstrip("\ufffd")))
                if on_text
                else None,
            )
            remaining_tokens = min(
                model.context_limit - len(token_ids or ()) + 1
                for model, token_ids in zip(pipeline.engine.streams, (request.prompt, request.weak_prompt))
            )
            (result,) = yield [
                replace(request, max_tokens=max(1, min(self.max_new_tokens, remaining_tokens)))
            ]
            return result.text

        return list(pipeline.engine.run_tasks(starmap(create_task, enumerate(self.prompts))))
