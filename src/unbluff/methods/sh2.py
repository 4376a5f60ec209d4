"""Self-Highlighted Hesitation: repeats a question's least likely tokens and amplifies their effect."""

import random
from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar, Literal

import torch
from pydantic import Field, NonNegativeFloat, PrivateAttr
from torch import Tensor

from unbluff.engine import Model, ModelOutput, Request, Rule, Task
from unbluff.methods.base import Difference, Query
from unbluff.methods.prompts import Prompt, fill_template

_UNTEMPLATED_PROMPT = Prompt(query_template="{question}")
_FORMS = {
    "question": "{text}\nPondering: {keys}",
    "prefix": "Pondering: {keys}\n\nContext:{text}",
    "unlabelled": "{keys}\n\n{text}",
}


class SH2(Difference):
    name: ClassVar[str] = "sh2"
    generation_rho: ClassVar[float] = 0.0

    weight: NonNegativeFloat | None = None  # the paper's lambda: 6 in multiple choice, 0.1 when generating
    eta: float = Field(10.0, gt=0, le=100)  # the percentage of tokens that is repeated
    # The default is "unlabelled" for free text, "prefix" for other text with no template, and else "question".
    form: Literal["question", "prefix", "unlabelled"] | None = None
    seed: int = 0
    _example_key_texts: dict[tuple[Model, str], str] = PrivateAttr(default_factory=dict)  # a cache

    def rule(self, model: Model, scoring: bool) -> Rule:
        if self.weight is None:
            return self.model_copy(update={"weight": 6.0 if scoring else 0.1}).rule(model, scoring)
        return super().rule(model, scoring)

    def scores(self, readings: Sequence[ModelOutput]) -> Tensor:
        assert self.weight is not None
        return (1 + self.weight) * readings[0].logprobs - self.weight * readings[1].logprobs

    def weak_model(self, model: Model, original: Model, state: dict[str, Tensor]) -> Model:
        return model

    def queries(self, model: Model, query: Query) -> Task[tuple[Query, Query]]:
        prompt = query.prompt
        uncached_questions = [
            x.question for x in prompt.examples if (model, x.question) not in self._example_key_texts
        ]
        key_text, *example_key_texts = yield from self._compute_key_texts(
            model, [query.question, *uncached_questions]
        )
        for text, example_key_text in zip(uncached_questions, example_key_texts):
            self._example_key_texts.setdefault((model, text), example_key_text)

        is_untemplated = prompt.query_template == _UNTEMPLATED_PROMPT.query_template and not prompt.chat
        default_form = "unlabelled" if query.is_free_text else "prefix" if is_untemplated else "question"
        form = _FORMS[self.form or default_form]
        examples = tuple(
            example.model_copy(
                update={
                    "question": fill_template(
                        form, text=example.question, keys=self._example_key_texts[model, example.question]
                    )
                }
            )
            for example in prompt.examples
        )
        question, prompt = (
            fill_template(form, text=query.question, keys=key_text),
            prompt.model_copy(update={"examples": examples}),
        )
        return replace(query, prompt=prompt, question=question), query

    def _compute_key_texts(self, model: Model, texts: list[str]) -> Task[list[str]]:
        encoded = [_UNTEMPLATED_PROMPT.encode_question(model.tokenizer, text) for text in texts]
        # `result.scores` are masked by the rule, so log-probabilities are computed from the last exit.
        results = yield [Request(ids[:1], ids[1:], exits=(model.depth,)) for ids in encoded if len(ids) > 1]
        key_texts = (
            self._sample_key_text(model, r.tokens, r.exits[:, 0]) for r in results if r.exits is not None
        )
        return [next(key_texts) if len(ids) > 1 else "" for ids in encoded]

    def _sample_key_text(self, model: Model, tokens: list[int], states: Tensor) -> str:
        logprobs = torch.cat(
            [
                model.compute_logits(model.apply_final_norm(chunk))
                .log_softmax(-1)
                .gather(1, ids[:, None])[:, 0]
                for chunk, ids in zip(states.split(128), torch.tensor(tokens, device=model.device).split(128))
            ]
        )
        token_percent = self.eta * len(tokens)
        least_likely = logprobs.argsort(stable=True)[: max(1, int(1.5 * token_percent // 100))].tolist()
        sampled_indices = random.Random(self.seed).sample(
            sorted(least_likely), max(1, int(token_percent // 100))
        )
        return model.tokenizer.decode([tokens[index] for index in sorted(sampled_indices)])
