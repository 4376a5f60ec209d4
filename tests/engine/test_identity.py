"""A guard and a cache belong to one model, in any dtype."""

import itertools
import json
import shutil

import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM

import unbluff
from unbluff.engine import load_model
from unbluff.errors import InputError

DTYPES = ("float32", "bfloat16", "float16")


def copy_with_change(source, destination, change):
    shutil.copytree(source, destination)
    network = AutoModelForCausalLM.from_pretrained(source).requires_grad_(False)
    change(network)
    network.save_pretrained(destination)
    return str(destination)


CHANGES = {
    "scaled matrix": (lambda network: network.model.layers[1].mlp.up_proj.weight.mul_(1.02), "other weights"),
    "scaled row": (lambda network: network.lm_head.weight[7].mul_(3), "other weights"),
    "rope_theta": (lambda network: network.config.rope_parameters.update(rope_theta=50.0), "rope_theta=50"),
    "rms_norm_eps": (lambda network: setattr(network.config, "rms_norm_eps", 0.1), "rms_norm_eps=0.1"),
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", CHANGES)
def test_guard_rejects_changed_model(toy, guard_directory, tmp_path, name, dtype):
    change, expected = CHANGES[name]
    with pytest.raises(InputError, match=expected):
        unbluff.load(guard_directory, copy_with_change(toy.model, tmp_path / "model", change), dtype=dtype)


def test_guard_accepts_rounded_copy_and_irrelevant_settings(toy, guard, guard_directory, tmp_path):
    def change(network):
        network.to(torch.bfloat16).config.update(
            {"use_cache": False, "attention_dropout": 0.1, "note": "copy"}
        )

    directory = copy_with_change(toy.model, tmp_path / "model", change)
    assert unbluff.load(guard_directory, directory, dtype="float32").error_bound == guard.error_bound


def test_every_pair_of_dtypes_matches_unless_a_matrix_is_scaled(tmp_path):
    original = tiny.save_checkpoint(tmp_path / "original")
    scaled = copy_with_change(original, tmp_path / "scaled", CHANGES["scaled matrix"][0])
    identities = {
        key: load_model(key[0], dtype=key[1]).identity
        for key in itertools.product((original, scaled), DTYPES)
    }
    for stored_dtype, dtype in itertools.product(DTYPES, repeat=2):
        stored = identities[original, stored_dtype]
        assert stored.describe_difference(identities[original, dtype]) is None
        assert stored.describe_difference(identities[scaled, dtype]) == "other weights"


@pytest.mark.parametrize("name", ["scaled matrix", "rope_theta"])
def test_evaluation_recomputes_scores_of_changed_model(toy, tmp_path, name):
    def get_scores(model, output_directory):
        unbluff.evaluate(toy.test, model, judge="match", limit=5, out=output_directory, controls=False)
        run = json.loads((output_directory / "run.json").read_text())
        return [reply["score"] for reply in run["results"][0]["replies"]]

    changed = copy_with_change(toy.model, tmp_path / "model", CHANGES[name][0])
    original_scores = get_scores(toy.model, tmp_path / "shared")
    assert (
        get_scores(changed, tmp_path / "shared") == get_scores(changed, tmp_path / "fresh") != original_scores
    )


def test_setting_that_scales_an_output_is_compared():
    networks = [tiny.create_network(output_multiplier=value) for value in (1.0, 2.0)]
    stored, actual = (load_model((network, tiny.create_tokenizer())).identity for network in networks)
    assert stored.describe_difference(actual) == "output_multiplier=2 instead of 1"
