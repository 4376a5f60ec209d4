"""Zero strength = stock model, batched = alone, engine = reference."""

import pytest
import reference
import tiny
import torch
from torch.testing import assert_close

from unbluff.engine import Engine, Request, load_model
from unbluff.engine.forward_batch import ForwardBatch

pytestmark = pytest.mark.parametrize("family", tiny.FAMILIES)
TOLERANCE = {"atol": 2e-4, "rtol": 1e-4}


def test_zero_strength_equals_the_unmodified_model(family):
    network, model = tiny.get_network_and_model(family)
    prompt = list(range(40, 52))
    (result,) = Engine([model]).decode_requests(
        [Request(prompt, max_tokens=6, steering_vector=torch.zeros(model.head_steering_shape))]
    )
    output = network.generate(torch.tensor([prompt]), max_new_tokens=6, do_sample=False)
    assert result.tokens == output[0, len(prompt) :].tolist()
    assert_close(result.scores, reference.score_answer(network, prompt, result.tokens), **TOLERANCE)


def test_batched_equals_unbatched(family):
    network, model = tiny.get_network_and_model(family)
    requests = tiny.create_request_tree(model, max_tokens=5)
    for request, together in zip(requests, Engine([model]).decode_requests(requests), strict=True):
        (alone,) = Engine([model.with_network(model.network)]).decode_requests([request])
        assert together.tokens == alone.tokens
        assert_close(together.scores, alone.scores, **TOLERANCE)
    assert requests[-1].steering_vector is not None
    assert alone.tokens == reference.decode_greedily(network, request.prompt, 5, request.steering_vector)


def test_packed_engine_equals_the_reference(family, tmp_path):
    network, _ = tiny.get_network_and_model(family)
    model = load_model(tiny.save_checkpoint(tmp_path, family), dtype="float32", device="cpu", budget=64)
    requests = tiny.create_request_tree(model)
    for request, result in zip(requests, Engine([model]).score_requests(requests), strict=True):
        assert_close(
            result.scores,
            reference.score_answer(
                network, request.prompt, request.continuation_token_ids, request.steering_vector
            ),
            **TOLERANCE,
        )


def test_returned_activations_equal_the_unmodified_models(family):
    network, model = tiny.get_network_and_model(family)
    prompt, answer = list(range(60, 70)), [3, 4, 5]
    (result,) = Engine([model]).score_requests([Request(prompt, answer, exits=(0, 2, 4), return_heads=True)])
    output, heads = reference.run_forward(network, prompt + answer)
    states = [state[0, 9:-1] for state in output.hidden_states]
    assert_close(result.heads.flatten(2), heads[9:-1], **TOLERANCE)
    assert_close(result.exits[:, :2], torch.stack([states[0], states[2]], 1), **TOLERANCE)
    assert_close(model.apply_final_norm(result.exits[:, 2]), states[4], **TOLERANCE)


def test_gradients_equal_the_reference(family, tmp_path):
    network, _ = tiny.get_network_and_model(family)
    model = load_model(tiny.save_checkpoint(tmp_path, family), dtype="float32", device="cpu")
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


def test_padding_to_a_static_shape_changes_nothing(family, monkeypatch):
    _, model = tiny.get_network_and_model(family)
    requests = tiny.create_request_tree(model, max_tokens=5, exits=(2,), return_heads=True)
    baseline, shapes = list(Engine([model]).decode_requests(requests)), []

    def build_static_inputs(step, dtype, paged, static, build_inputs=ForwardBatch.build_inputs):
        assert step.can_be_static(paged)
        build_inputs(step, dtype, paged, True)
        shapes.append(tuple(x.shape for x in step.inputs))

    monkeypatch.setattr(ForwardBatch, "build_inputs", build_static_inputs)
    for a, b in zip(
        baseline, Engine([model.with_network(model.network)]).decode_requests(requests), strict=True
    ):
        assert a.tokens == b.tokens
        assert_close([a.scores, a.exits, a.heads], [b.scores, b.exits, b.heads], **TOLERANCE)
    assert len(shapes) == 5 and len(set(shapes)) == 2  # with the prompts, and after them


def test_residual_and_head_steering_in_one_batch_equal_the_reference(family):
    network, model = tiny.get_network_and_model(family)
    torch.manual_seed(0)
    shifts = [torch.randn(model.residual_steering_shape), None, torch.randn(model.head_steering_shape)]
    requests = [
        Request(list(range(40, 52)), [3, 4, 5], steering_vector=steering_vector) for steering_vector in shifts
    ]
    results = list(Engine([model]).score_requests(requests))
    for r, result in zip(requests, results, strict=True):
        assert_close(
            result.scores,
            reference.score_answer(network, r.prompt, r.continuation_token_ids, r.steering_vector),
            **TOLERANCE,
        )
    assert not torch.allclose(results[0].scores, results[1].scores, atol=0.01)
