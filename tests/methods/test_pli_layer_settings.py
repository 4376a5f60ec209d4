"""PLI on models whose blocks have different settings, and its two duplicate controls."""

import pytest
import reference
import tiny
import torch
from torch.testing import assert_close

import unbluff
from unbluff.engine import Request, load_model
from unbluff.errors import InputError
from unbluff.methods import PLI, MethodPipeline
from unbluff.methods.spec import parse_spec

PROMPT, ANSWER = list(range(40, 52)), [7, 99, 23, 5]
ROWS = [{"question": f"Is {index} odd?", "answer": "yes", "wrong": "no"} for index in range(12)]


def create_smollm3(layer_count):
    """Every fourth block has no rotary embedding."""
    network = tiny.create_network("smollm3", num_hidden_layers=layer_count, num_key_value_heads=2)
    return network, load_model((network, tiny.create_tokenizer()))


def test_default_positions_avoid_blocks_with_different_settings():
    _, model = create_smollm3(36)
    assert PLI().get_positions(36) == (27, 32)
    assert MethodPipeline.from_spec(model, "pli").edit.at == (28, 32)
    assert MethodPipeline.from_spec(model, "pli+icd").edit.at == (9, 28, 32)
    assert MethodPipeline.from_spec(model, "pli(layer_settings=lower)").edit.at == (27, 32)


def test_explicit_position_between_different_settings_is_rejected():
    with pytest.raises(InputError, match=r"at=\[0, 3\].*no_rope_layers \(0 and 1\).*are \[0, 1, 4, 5\]"):
        MethodPipeline.from_spec(create_smollm3(8)[1], "pli(at=[0,3])")


def test_model_without_a_valid_position_is_rejected_with_the_override():
    with pytest.raises(InputError, match=r"no position.*layer_types.*layer_settings=nearest"):
        MethodPipeline.from_spec(tiny.get_network_and_model("gemma2")[1], "pli")


@pytest.mark.parametrize(("blend", "source_index"), [("duplicate", 2), ("duplicate_upper", 3)])
def test_duplicate_copies_weights_and_settings_of_one_neighbour(blend, source_index):
    network, model = create_smollm3(4)
    indices = sorted([0, 1, 2, 3, source_index])
    no_rope_layers = [network.config.no_rope_layers[index] for index in indices]
    expected = tiny.create_network(
        "smollm3", num_hidden_layers=5, num_key_value_heads=2, no_rope_layers=no_rope_layers
    )
    expected.load_state_dict(network.state_dict(), strict=False)
    for block, index in zip(expected.model.layers, indices):
        block.load_state_dict(network.model.layers[index].state_dict())
    pipeline = MethodPipeline.from_spec(model, f"pli(at=2, blend={blend}, layer_settings=nearest)")
    (result,) = pipeline.engine.score_requests([Request(PROMPT, ANSWER)])
    with torch.no_grad():
        assert_close(result.scores, reference.score_answer(expected, PROMPT, ANSWER), atol=3e-4, rtol=1e-4)
    assert pipeline.model.config.no_rope_layers == no_rope_layers


def test_evaluate_reports_both_duplicate_controls():
    results = unbluff.evaluate(ROWS, tiny.get_network_and_model()[1], "pli")["results"]
    controls = [result["method"] for result in results if result["role"] == "control"]
    assert controls == ["pli(at=[2], blend=duplicate)", "pli(at=[2], blend=duplicate_upper)"]
    assert len({result["metrics"]["mc2"] for result in results}) == 4


def test_search_and_position_analysis_use_only_valid_positions():
    _, model = create_smollm3(6)
    candidates = [row["candidate"] for row in unbluff.search(ROWS, model)["tables"][0]["rows"]]
    candidates += [result["method"] for result in unbluff.analyze("positions", ROWS, model=model)["results"]]
    assert {position for spec in candidates for edit in parse_spec(spec) for position in edit.at} == {0, 1, 4}
