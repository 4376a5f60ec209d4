"""A custom method is one class. Try it with:

unbluff generate "Why is the sky blue?" --plugin examples/own_method.py \\
    --model HuggingFaceTB/SmolLM2-135M-Instruct --method base --method "unasked(weight=0.5)"
"""

from dataclasses import replace
from typing import ClassVar

from unbluff.methods import Difference


class Unasked(Difference):
    """Contrasts the model's distribution with the one that it has without the question."""

    name: ClassVar[str] = "unasked"  # the name in a spec

    weight: float = 0.5  # fields are its options

    def weak_model(self, model, original, state):
        return model  # the second stream is the same model...

    def queries(self, model, query):
        yield []  # a method may run auxiliary requests here
        return query, replace(query, question="...", context=None)  # ...with the question removed

    def scores(self, readings):
        conditional, unconditional = readings
        return conditional.logprobs - self.weight * unconditional.logprobs
