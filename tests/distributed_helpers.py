"""Shared by the tests of Ray clusters and of device maps."""

import accelerate
from toy import PROMPT

from unbluff.methods import Query

QUESTIONS = [f"What is {number}?" for number in range(4)]


def create_scoring_function(pipeline):
    def score_questions(questions):
        tasks = (pipeline.score_answers(Query(PROMPT, question), ["yes"]) for question in questions)
        return [results[0].scores.sum().item() for results in pipeline.engine.run_tasks(tasks)]

    return score_questions


def add_device_hooks(network):
    """As a device map over several GPUs leaves it, with every part on the CPU."""
    parts = [f"model.layers.{index}" for index in range(4)]
    parts += ["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"]
    return accelerate.dispatch_model(network, dict.fromkeys(parts, "cpu"), force_hooks=True)
