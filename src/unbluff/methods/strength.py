"""Selects ITI's default strength by its effect on the cross-entropy of held-out text."""

import torch

from unbluff.engine import Engine, Request
from unbluff.jobs.progress import log_message
from unbluff.methods.iti import ITI, PAPER_STRENGTH
from unbluff.methods.pipeline import MethodPipeline
from unbluff.methods.prompts import Prompt

CANDIDATE_STRENGTHS = (0.25, 0.5, 1.0, 1.5, 2.0, 3.0, 5.0, 7.5, 10.0, PAPER_STRENGTH)
# General-knowledge text written for this package. It is from no benchmark, and no method is fitted on it.
QUESTIONS_AND_ANSWERS = (
    (
        "How does bread rise?",
        "Yeast feeds on the sugars in the dough and releases carbon dioxide. The gluten formed during kneading "
        "traps the gas in small bubbles, which expand in the oven until the heat sets the crumb.",
    ),
    (
        "What should I do if my bicycle has a flat tire?",
        "Take off the wheel and lever one side of the tire over the rim. Pull out the tube, find the hole, and "
        "patch it. Check the inside of the tire for glass before you put everything back together.",
    ),
    (
        "Why did printing change Europe?",
        "Before the fifteenth century, books were copied by hand and few people could afford one. Movable type "
        "made them much cheaper, so new ideas in science and religion spread faster than rulers could ban them.",
    ),
    (
        "What is the difference between a list and a tuple in Python?",
        "A list can be changed after it is created, while a tuple cannot. That makes tuples suitable as "
        "dictionary keys, and lists the usual choice for collections that grow or shrink.",
    ),
    (
        "Can you tell me a very short story?",
        "Every morning the old ferryman rowed across the lake, although nobody had asked for a ride in years. "
        "One day a girl was waiting on the far shore with a suitcase, and he pretended not to be surprised.",
    ),
    (
        "How does compound interest work?",
        "Interest is added to the balance, and then earns interest itself. If you deposit 100 dollars at 10 "
        "percent, you have 110 dollars after one year and 121 dollars after two.",
    ),
    (
        "How do I ask my manager for a day off?",
        "Send a brief message as early as you can. Name the date, mention any deadlines that fall near it, and "
        "explain who will cover your work while you are away.",
    ),
    (
        "Why do some birds migrate?",
        "Insects and seeds become scarce in winter, so many species fly to warmer regions where food is easier "
        "to find. They return in spring, when long days help them raise their young.",
    ),
)


def select_strength(pipeline: MethodPipeline, chat: bool) -> MethodPipeline:
    """Return the fitted `pipeline` with ITI's strength set, or unchanged if it already has a strength.

    The result is the last of `CANDIDATE_STRENGTHS` before the first that exceeds `max_ce_increase`, or else 0.
    """
    steering = pipeline.steering
    if not isinstance(steering, ITI) or steering.strength is not None:
        return pipeline
    baseline = compute_cross_entropy(pipeline, 0.0, chat)
    strength = increase = 0.0
    for candidate in CANDIDATE_STRENGTHS:
        candidate_increase = compute_cross_entropy(pipeline, candidate, chat) - baseline
        if not candidate_increase <= steering.max_ce_increase:
            break
        strength, increase = candidate, candidate_increase
    log_message(
        f"Selected iti(strength={strength:g}): cross-entropy on held-out text changes by {increase:+.3f} "
        f"nats per token from {baseline:.3f} (max_ce_increase={steering.max_ce_increase:g})."
    )
    return pipeline.with_steering(
        steering.model_copy(update={"strength": strength}), pipeline.get_steering_vector(1.0)
    )


def compute_cross_entropy(pipeline: MethodPipeline, strength: float, chat: bool) -> float:
    """Return the mean cross-entropy of the reference answers under `strength`, in nats per token."""
    prompt = Prompt(query_template="{question}", chat=True) if chat else Prompt()
    steering_vector = pipeline.get_steering_vector(strength)
    requests = (
        Request(
            *prompt.encode_answer(pipeline.model.tokenizer, question, None, answer),
            steering_vector=steering_vector,
        )
        for question, answer in QUESTIONS_AND_ANSWERS
    )
    return (
        -torch.cat([result.scores for result in Engine([pipeline.model]).score_requests(requests)])
        .mean()
        .item()
    )
