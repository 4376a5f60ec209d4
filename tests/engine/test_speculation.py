"""Draft tokens and speculative requests save steps, and change no result."""

from unittest.mock import patch

import reference
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from unbluff.engine import Engine, Request
from unbluff.engine.ngram_proposer import propose_draft_tokens
from unbluff.engine.requests import create_request_task

TOLERANCE = {"atol": 2e-4, "rtol": 1e-4}
PROMPT = list(range(40, 52))


def run_to_completion(model, tasks):
    """The outcomes, and the number of steps that they took."""
    scheduler, steps = Engine([model]).create_scheduler(), 0
    futures = [scheduler.add_task(task) for task in tasks]
    while scheduler.is_busy:
        scheduler.run_step()
        steps += 1
    assert model.prefix_cache.active_token_count == 0
    return [future.result() for future in futures], steps


def test_draft_follows_the_longest_match():
    prompt = [1, 2, 3, 4, 5, 6, 9, 3, 7]
    assert propose_draft_tokens(prompt, [3], 7) == [7]
    assert propose_draft_tokens(prompt, [2, 3], 7) == [4, 5]
    assert propose_draft_tokens(prompt, [1, 2, 3], 2) == [4, 5]
    assert propose_draft_tokens(prompt, [8], 7) == []


@settings(derandomize=True, max_examples=20, deadline=None)
@given(st.sets(st.integers(0, 20)), st.integers(0, 20), st.integers(1, 3))
def test_any_draft_tokens_give_the_greedy_result(mistakes, stop, copies):
    _, model = tiny.get_network_and_model("mistral")
    steering_vector = torch.full(model.head_steering_shape, 0.2)
    options = {"max_tokens": 20, "steering_vector": steering_vector, "exits": (2,), "return_heads": True}
    (full_result,), _ = run_to_completion(model, [create_request_task(Request(PROMPT, **options))])
    options["stop"] = (model.tokenizer.decode(full_result.tokens[stop : stop + 1]) or "none",)
    (baseline,), baseline_steps = run_to_completion(model, [create_request_task(Request(PROMPT, **options))])
    draft_tokens = [(token + (index in mistakes)) % 256 for index, token in enumerate(full_result.tokens)]
    with patch(
        "unbluff.engine.request_state.propose_draft_tokens",
        lambda _, written, limit: draft_tokens[len(written) :][:limit],
    ):
        results, steps = run_to_completion(
            model, [create_request_task(Request(PROMPT, speculate=True, **options)) for _ in range(copies)]
        )
    for result in results:
        assert (result.tokens, result.text, result.stopped) == (
            baseline.tokens,
            baseline.text,
            baseline.stopped,
        )
        for name in ("scores", "entropies", "margins", "exits", "heads"):
            assert_close(getattr(result, name), getattr(baseline, name), **TOLERANCE)
    assert (
        steps < baseline_steps if len(baseline.tokens) > 2 and 1 not in mistakes else steps <= baseline_steps
    )


def create_two_round_task(model, is_needed, later_tokens):
    later = Request(PROMPT, max_tokens=later_tokens)
    yield [
        Request(
            PROMPT,
            max_tokens=4,
            steering_vector=torch.full(model.head_steering_shape, 0.2),
            speculative_requests=[later],
        )
    ]
    return (yield [later])[0].tokens if is_needed else None


def test_speculative_request_runs_concurrently_and_is_dropped_if_unneeded():
    network, model = tiny.get_network_and_model()
    for length in (2, 4, 7):
        expected = reference.decode_greedily(network, PROMPT, length)
        assert run_to_completion(model, [create_two_round_task(model, True, length)]) == (
            [expected],
            max(4, length),
        )
    assert run_to_completion(model, [create_two_round_task(model, False, 50)]) == ([None], 4)


def test_busy_scheduler_starts_no_speculative_request():
    _, model = tiny.get_network_and_model()
    assert run_to_completion(model, [create_two_round_task(model, True, 3) for _ in range(12)])[1] == 4 + 3
