"""Contrastive activation addition (CAA) as a plugin that steers the residual stream. Try it with:

unbluff generate "Why is the sky blue?" --plugin examples/activation_addition.py --fit-on truthfulqa \\
    --model HuggingFaceTB/SmolLM2-135M-Instruct --method base --method "caa(layer=15)"
"""

from typing import ClassVar

import torch
from pydantic import NonNegativeInt

from unbluff import InputError
from unbluff.engine import Engine, Request
from unbluff.methods import Steering


class ActivationAddition(Steering):
    """Adds the mean difference between correct and wrong answers' hidden states to one block's output."""

    name: ClassVar[str] = "caa"
    needs_wrong: ClassVar[bool] = True  # rows without a wrong answer get one of the model's own

    layer: NonNegativeInt | None = None  # the block to steer; None selects the middle one

    def fit(self, model, prompt, rows):
        layer = model.depth // 2 if self.layer is None else self.layer
        if layer >= model.depth:
            raise InputError(f"caa: layer must be < {model.depth}, got {layer}.")
        rows = [row for row in rows if row.answers and row.wrong]
        if not rows:
            raise InputError("caa needs questions with both a correct and a wrong answer.")

        def create_request(row, answer):
            prompt_ids, answer_ids = prompt.encode_answer(model.tokenizer, row.question, row.context, answer)
            # Scoring one placeholder token reads the answer's last position. Exit j is block j - 1's output.
            return Request(prompt_ids + answer_ids, continuation_token_ids=[0], exits=(layer + 1,))

        requests = (create_request(row, answer) for row in rows for answer in (row.answers[0], row.wrong[0]))
        states = torch.stack([result.exits[0, 0] for result in Engine([model]).score_requests(requests)])
        shift = torch.zeros(model.residual_steering_shape)
        shift[layer] = (states[0::2] - states[1::2]).mean(0)
        return shift
