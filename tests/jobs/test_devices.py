"""Models that are split over devices, and missing extras. These tests do not need Ray."""

import sys
from importlib import import_module

import accelerate
import pytest
import tiny
import torch
from distributed_helpers import QUESTIONS, add_device_hooks, create_scoring_function

from unbluff.engine import load_model
from unbluff.errors import InputError, UnbluffError
from unbluff.methods import MethodPipeline


@pytest.mark.parametrize("minor_version", [14, 15])
def test_error_names_the_missing_extra(minor_version, cli, monkeypatch):
    monkeypatch.delitem(sys.modules, "unbluff.jobs.cluster", raising=False)
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.setitem(sys.modules, "accelerate", None)
    code, _, error = cli("ask", "guard", "Why?", "--ray=local")
    assert code == 1 and ".[ray]" in error
    with monkeypatch.context() as patch, pytest.raises(UnbluffError) as raised:
        patch.setattr(sys, "version_info", (3, minor_version, 0))
        import_module("unbluff.jobs.cluster")
    assert ("--ray needs Python 3.14" in str(raised.value)) == (minor_version == 15)
    with pytest.raises(UnbluffError, match=r"\.\[split\]"):
        load_model("any", device="split")


def test_model_with_device_map_has_the_same_scores(tmp_path):
    directory, network = tiny.save_checkpoint(tmp_path), add_device_hooks(tiny.create_network())
    models = [
        load_model(directory, device="split", dtype="float32"),
        load_model((network, tiny.create_tokenizer())),
    ]
    for spec in ("base", "pli+dola"):
        expected = create_scoring_function(MethodPipeline.from_spec(tiny.get_network_and_model()[1], spec))(
            QUESTIONS
        )
        for model in models:
            assert create_scoring_function(MethodPipeline.from_spec(model, spec))(QUESTIONS) == pytest.approx(
                expected, abs=1e-3
            )
    tokens = torch.tensor([[1, 2, 3]])
    assert torch.equal(
        network(tokens).logits, tiny.get_network_and_model()[0](tokens).logits
    )  # the caller's network is unmodified


def test_offloaded_model_is_rejected():
    offloaded = accelerate.cpu_offload(tiny.create_network(), torch.device("cpu"))
    with pytest.raises(InputError, match="offloaded"):
        load_model((offloaded, tiny.create_tokenizer()))
