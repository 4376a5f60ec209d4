"""The three equalities on a GPU, and CUDA graphs. Without such a device these are skipped."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import reference
import tiny
import torch
from torch.testing import assert_close

from unbluff.engine import Engine, Request, load_model

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
families = pytest.mark.parametrize("family", tiny.FAMILIES)
TOLERANCE = {"atol": 2e-4, "rtol": 1e-4}
PROMPT = list(range(40, 52))


def load_on_gpu(family="llama", budget=None, **settings):
    """The stock model on the CPU, and the engine's on the GPU."""
    model = load_model(
        (tiny.create_network(family, **settings).cuda(), tiny.create_tokenizer()), budget=budget
    )
    return tiny.create_network(family, **settings), model


def decode_prompt(model, prompt, count, **options):
    return next(Engine([model]).decode_requests([Request(prompt, max_tokens=count, **options)]))


@pytest.fixture
def replays(monkeypatch):
    replayed, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replayed.append(graph) or replay(graph))
    return replayed


@families
def test_zero_strength_equals_the_unmodified_model(family, replays):
    network, model = load_on_gpu(family)
    result = decode_prompt(model, PROMPT, 6, steering_vector=torch.zeros(model.head_steering_shape))
    output = network.generate(torch.tensor([PROMPT]), max_new_tokens=6, do_sample=False)
    assert result.tokens == output[0, len(PROMPT) :].tolist()
    assert_close(result.scores, reference.score_answer(network, PROMPT, result.tokens), **TOLERANCE)
    if family not in ("mixtral", "gpt2"):  # these route tokens, or look for padding, on the host
        assert len(replays) == len(result.tokens) - 1 and len(set(replays)) == 1


@families
def test_batched_equals_unbatched_and_the_reference(family):
    network, model = load_on_gpu(family)
    requests = tiny.create_request_tree(model, max_tokens=5, exits=(0, 2), return_heads=True)
    for r, together in zip(requests, list(Engine([model]).decode_requests(requests)), strict=True):
        (alone,) = Engine([model]).decode_requests([r])
        assert (
            together.tokens
            == alone.tokens
            == reference.decode_greedily(network, r.prompt, 5, r.steering_vector)
        )
        start = len(r.prompt) - 1
        output, heads = reference.run_forward(network, r.prompt + alone.tokens, r.steering_vector, start)
        for result in (together, alone):
            assert_close(
                result.scores,
                reference.score_answer(network, r.prompt, alone.tokens, r.steering_vector),
                **TOLERANCE,
            )
            assert_close(result.heads.flatten(2), heads[start:-1], **TOLERANCE)
            assert_close(result.exits[:, 1], output.hidden_states[2][0, start:-1], **TOLERANCE)


@families
def test_gradients_equal_the_reference(family):
    network, model = load_on_gpu(family)
    steering_vector = torch.full(model.head_steering_shape, 0.05, requires_grad=True)
    requests = [
        Request(r.prompt, r.continuation_token_ids, steering_vector=steering_vector)
        for r in tiny.create_request_tree(model)[::3]
    ]
    actual = sum(result.scores.sum() for result in Engine([model]).score_requests(requests, grad=True))
    expected = sum(
        reference.score_answer(network, r.prompt, r.continuation_token_ids, steering_vector).sum()
        for r in requests
    )
    assert_close(
        torch.autograd.grad(actual, steering_vector),
        torch.autograd.grad(expected, steering_vector),
        atol=2e-3,
        rtol=1e-3,
    )


def test_large_step_equals_the_reference():
    network, model = load_on_gpu("mistral")
    requests = [Request([first, *range(100)], [1, 2, 3]) for first in range(30)]
    for r, result in zip(requests, Engine([model]).score_requests(requests), strict=True):
        assert_close(
            result.scores, reference.score_answer(network, r.prompt, r.continuation_token_ids), **TOLERANCE
        )


def test_graphs_are_recaptured_after_the_cache_is_reallocated(replays):
    network, model = load_on_gpu(budget=16)
    expected = reference.decode_greedily(network, PROMPT, 12)
    assert decode_prompt(model, PROMPT, 12).tokens == expected  # past the budget, so the store grows
    with model.expand_kv_cache():
        assert decode_prompt(model, PROMPT, 12).tokens == expected
    assert decode_prompt(model, PROMPT, 12).tokens == expected
    assert len(set(replays)) == 4


def test_a_callers_hook_runs_at_every_step():
    network, calls = tiny.create_network().cuda(), []
    network.model.apply_final_norm.register_forward_hook(lambda *_: calls.append(1))
    model = load_model((network, tiny.create_tokenizer()))
    calls.clear()
    assert len(decode_prompt(model, PROMPT, 8).tokens) == len(calls) == 8


def test_a_model_that_branches_on_its_input_is_not_recorded(replays):
    network, model = load_on_gpu(rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4})
    assert decode_prompt(model, PROMPT, 6).tokens == reference.decode_greedily(network, PROMPT, 6)
    assert not replays


def test_models_in_several_threads_record_at_once():
    pairs = [load_on_gpu(seed=seed) for seed in range(4)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda pair: decode_prompt(pair[1], PROMPT, 30).tokens, pairs))
    assert results == [reference.decode_greedily(network, PROMPT, 30) for network, _ in pairs]
