"""`apply_methods`, `fit_probes` and residual-stream plugins."""

import copy
import runpy
from pathlib import Path
from typing import ClassVar

import literal
import pytest
import reference
import tiny
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import unbluff
from unbluff.api.pipelines import PipelineLoader
from unbluff.errors import InputError
from unbluff.methods import Steering
from unbluff.methods.base import METHODS

ROWS = [{"question": f"What is {n} + 1?", "answer": str(n + 1), "wrong": "x"} for n in range(10)]
TOKENIZER = tiny.create_tokenizer()
PROMPT, ANSWER = list(range(40, 52)), [7, 99, 23, 5]
TOLERANCE = {"atol": 5e-4, "rtol": 1e-4}
STEERING_SPECS = ["iti(strength=3)", "caa(layer=1, strength=2)"]


@pytest.fixture(scope="module", autouse=True)
def register_plugin():
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "activation_addition.py"))
    yield
    del METHODS["caa"]


def apply_spec(network, spec):
    return unbluff.apply_methods(network, spec, tokenizer=TOKENIZER, fit_on=ROWS, judge="match")


def fit_pipeline(network, spec):
    return PipelineLoader(network, spec, TOKENIZER, fit_on=ROWS, judge="match").load_pipeline()


def generate_batch(network, prompts, **options):
    tokenizer = tiny.create_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    inputs = tokenizer(prompts, padding=True, padding_side="left", return_tensors="pt")
    tokens = network.generate(**inputs, max_new_tokens=8, do_sample=False, **options)
    return tokenizer.batch_decode(tokens[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


@pytest.mark.parametrize("steering", STEERING_SPECS)
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_transformers_generate_equals_unbluff_generate(family, steering):
    network, prompts = tiny.create_network(family), ["Who wrote Emma?", "Hi"]
    spec = f"pli(at=1, layer_settings=nearest)+{steering}"
    expected = unbluff.generate(prompts, (network, TOKENIZER), spec, fit_on=ROWS, max_new_tokens=8)
    edited = apply_spec(network, spec)
    assert type(edited) is type(network)
    assert generate_batch(edited, prompts) == expected != generate_batch(network, prompts)
    assert generate_batch(edited, prompts, use_cache=False) == expected


@pytest.mark.parametrize("spec", STEERING_SPECS)
@torch.no_grad()
def test_forward_steers_every_position_or_from_the_last_prompt_token(spec):
    network = literal.randomise_weights(tiny.create_network())
    edited, steering_vector = (
        copy.deepcopy(apply_spec(network, spec)),
        fit_pipeline(network, spec).get_steering_vector(),
    )
    tokens = torch.tensor([PROMPT + ANSWER] * 2)
    for prompt_length, starts in ((None, (0, 0)), (12, (11, 11)), ([3, 16], (2, 15))):
        output = edited(tokens, prompt_length=prompt_length, output_hidden_states=True)
        for row_index, start in enumerate(starts):
            expected, _ = reference.run_forward(network, PROMPT + ANSWER, steering_vector, start)
            assert_close(output.logits[row_index], expected.logits[0], **TOLERANCE)
            assert_close(output.hidden_states[2][row_index], expected.hidden_states[2][0], **TOLERANCE)
    with pytest.raises(InputError, match=r"prompt_length.*got 0"):
        edited(tokens, prompt_length=0)


def test_result_shares_weights_and_leaves_the_original_unchanged():
    network, tokens = tiny.create_network(), torch.tensor([PROMPT])
    network.set_attn_implementation("sdpa")
    logits, config = network(tokens).logits, network.config.to_dict()
    edited = apply_spec(network, "pli+iti(strength=3)")
    addresses = [{weight.data_ptr() for weight in model.parameters()} for model in (network, edited)]
    assert addresses[0] < addresses[1]
    assert (edited.config._attn_implementation, edited.config.num_hidden_layers) == ("sdpa", 5)
    assert edited.method_spec.startswith("pli(at=[2],") and "iti(strength=3.0," in edited.method_spec
    edited.to(torch.bfloat16)(tokens)
    assert torch.equal(network(tokens).logits, logits)
    assert network.config.to_dict() == config
    assert all(weight.requires_grad for weight in network.parameters())
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in network.modules())


def test_edit_can_be_saved_and_steering_cannot(tmp_path):
    edited, tokens = (
        unbluff.apply_methods(tiny.save_checkpoint(tmp_path / "source"), "pli"),
        torch.tensor([PROMPT]),
    )
    edited.save_pretrained(tmp_path / "edited")
    reloaded = AutoModelForCausalLM.from_pretrained(tmp_path / "edited")
    assert_close(reloaded(tokens).logits, edited(tokens).logits, **TOLERANCE)
    with pytest.raises(InputError, match=r"unbluff\.export"):
        apply_spec(tiny.create_network(), "iti(strength=1)").save_pretrained(tmp_path / "steered")


@pytest.mark.parametrize(
    ("spec", "message"), [("pli+dola", "includes dola"), ("iti", "has to be fitted"), ("", "method must not")]
)
def test_apply_methods_rejects_specs_that_it_cannot_apply(spec, message):
    with pytest.raises(InputError, match=message):
        unbluff.apply_methods(tiny.create_network(), spec, tokenizer=TOKENIZER)


def test_fit_probes_returns_the_tensors_that_iti_steers_with():
    network, spec = tiny.create_network(), "pli+iti(heads=3, strength=1)"
    probes = unbluff.fit_probes(network, ROWS, spec, tokenizer=TOKENIZER)
    assert probes.activations.shape == (20, 5, 4, 12)
    assert (int(probes.labels.sum()), int(probes.is_validation.sum())) == (10, 4)
    predictions = (probes.activations * probes.weights).sum(-1) + probes.biases > 0
    is_correct = predictions == probes.labels[:, None, None]
    assert_close(is_correct[probes.is_validation].float().mean(0), probes.accuracies)
    layers, heads = probes.heads.T
    assert_close(probes.accuracies[layers, heads], probes.accuracies.flatten().topk(3).values)
    assert_close(probes.steering_vector, fit_pipeline(network, spec).get_steering_vector(), **TOLERANCE)
    assert_close(
        torch.nn.functional.normalize(probes.steering_vector[layers, heads], dim=-1), probes.directions
    )
    with pytest.raises(InputError, match="method must include iti, got 'pli'"):
        unbluff.fit_probes(network, ROWS, "pli", tokenizer=TOKENIZER)


@torch.no_grad()
def test_activation_addition_is_the_mean_hidden_state_difference():
    network = tiny.create_network()

    def get_state(row, key):
        tokens = TOKENIZER.encode(f"Q: {row['question']}\nA: {row[key]}")
        return reference.run_forward(network, tokens)[0].hidden_states[2][0, -1]

    expected = torch.zeros(4, 32)
    expected[1] = torch.stack([get_state(row, "answer") - get_state(row, "wrong") for row in ROWS]).mean(0)
    assert_close(fit_pipeline(network, "caa(layer=1)").get_steering_vector(), expected, **TOLERANCE)


def test_residual_steering_changes_evaluation_scores():
    run = unbluff.evaluate(ROWS, tiny.get_network_and_model()[1], ["caa", "caa(strength=0)"])
    steered, unsteered, base = (result["metrics"]["mc2"] for result in run["results"])
    assert unsteered == pytest.approx(base, abs=1e-5)
    assert steered > base + 0.01


def test_guard_with_residual_steering_round_trips(toy, tmp_path):
    guard = toy.fit_guard(method="caa(layer=0)")
    guard.save(tmp_path / "guard")
    loaded = unbluff.load(tmp_path / "guard", dtype="float32")
    assert (
        loaded.backend.pipeline.get_steering_vector().shape == (2, 32)
        and loaded.backend.pipeline.get_steering_vector()[0].any()
    )
    assert loaded.ask("bcd123fg?").probability == pytest.approx(guard.ask("bcd123fg?").probability, abs=1e-4)


@pytest.mark.parametrize(
    ("steering_vector", "message"),
    [(torch.zeros(32), r"got \(32,\)"), (torch.full((4, 32), torch.nan), "non-finite")],
)
def test_invalid_plugin_steering_vector_is_rejected(steering_vector, message, request):
    class Constant(Steering):
        name: ClassVar[str] = "constant"

        def fit(self, model, prompt, rows):
            return steering_vector

    request.addfinalizer(lambda: METHODS.pop("constant"))
    with pytest.raises(InputError, match=message):
        apply_spec(tiny.create_network(), "constant")


@pytest.mark.parametrize("options", [{"cache_implementation": "static"}, {"prompt_lookup_num_tokens": 3}])
def test_other_decoding_modes_steer_the_same_positions(options):
    edited, prompts = apply_spec(tiny.create_network(), "pli+iti(strength=3)"), ["abcabcabcab"]
    assert generate_batch(edited, prompts, **options) == generate_batch(edited, prompts)
