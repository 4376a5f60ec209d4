import literal
import pytest
import reference
import tiny
import torch
from torch.testing import assert_close

from unbluff.engine import Request, load_model
from unbluff.errors import InputError
from unbluff.methods import PLI, MethodPipeline
from unbluff.methods.interpolation import interpolate_weights

BLENDS = ["slerp", "slerp_rows", "lerp", "bcerp", "bcerp_sphere"]
TOLERANCE = {"atol": 3e-4, "rtol": 1e-4}
PROMPT, ANSWER = list(range(40, 52)), [7, 99, 23, 5]


def score_spec(model, spec):
    (result,) = MethodPipeline.from_spec(model, spec).engine.score_requests([Request(PROMPT, ANSWER)])
    return result.scores


def load_unpacked_and_packed(family, directory):
    network = literal.randomise_weights(tiny.create_network(family))
    network.save_pretrained(directory)
    tiny.create_tokenizer().save_pretrained(directory)
    return network, [
        load_model((network, tiny.create_tokenizer())),
        load_model(directory, dtype="float32", device="cpu"),
    ]


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_unpacked_and_packed_models_match_reference(family, tmp_path):
    network, models = load_unpacked_and_packed(family, tmp_path)
    deepened_network = literal.insert_blocks(network, [0, 1, 2])
    for model in models:
        assert_close(
            score_spec(model, "pli(at=[2,0,1], layer_settings=lower)"),
            reference.score_answer(deepened_network, PROMPT, ANSWER),
            **TOLERANCE,
        )
        pipeline = MethodPipeline.from_spec(model, "pli(at=[0,1,2], layer_settings=lower)")
        (result,) = pipeline.engine.decode_requests([Request(PROMPT, max_tokens=3)])
        assert result.tokens == reference.decode_greedily(deepened_network, PROMPT, 3)
        assert_close(score_spec(model, "base"), reference.score_answer(network, PROMPT, ANSWER), **TOLERANCE)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_every_blend_equals_its_formula(family, tmp_path):
    network, models = load_unpacked_and_packed(family, tmp_path)
    for blend in [*BLENDS[1:], "mix", "duplicate", "duplicate_upper"]:
        expected = reference.score_answer(literal.insert_blocks(network, [1, 2], blend), PROMPT, ANSWER)
        for model in models:
            assert_close(score_spec(model, f"pli(at=[1,2], blend={blend})"), expected, **TOLERANCE)


def test_inserted_block_keeps_fused_projections(tmp_path):
    _, (_, model) = load_unpacked_and_packed("llama", tmp_path)
    blocks = MethodPipeline.from_spec(model, "pli(at=1)").model.layers
    assert len({len(list(block.buffers())) for block in blocks}) == 1  # a shared buffer is listed once


@pytest.mark.parametrize("blend", BLENDS)
def test_interpolation_handles_endpoints_and_degenerate_inputs(blend):
    a, b = torch.randn(2, 5, 7, generator=torch.Generator().manual_seed(0))
    assert torch.equal(interpolate_weights(a, b, 0, blend), a)
    assert torch.equal(interpolate_weights(a, b, 1, blend), b)
    assert_close(interpolate_weights(a, a, 0.3, blend), a)
    assert_close(interpolate_weights(a, -a, 0.25, blend), a / 2)
    assert not interpolate_weights(0 * a, 0 * a, 0.3, blend).any()
    assert_close(interpolate_weights(0 * a, b, 0.3, blend), 0.3 * b)
    assert interpolate_weights(a.bfloat16(), b.bfloat16(), 0.3, blend).dtype == torch.bfloat16


def test_bcerp_equals_lerp():
    a, b = torch.randn(2, 5, 7, generator=torch.Generator().manual_seed(0))
    assert_close(interpolate_weights(a, b, 0.3, "bcerp"), interpolate_weights(a, b, 0.3, "lerp"))
    assert not torch.allclose(
        interpolate_weights(a, b, 0.3, "bcerp_sphere"), interpolate_weights(a, b, 0.3, "lerp")
    )


def test_schedule_positions_and_exits_match_paper():
    ratios = PLI(at=(4, 12, 24, 28)).compute_ratios(32)
    assert list(ratios.values()) == pytest.approx([0.2689, 0.5, 0.8176, 0.8808], abs=1e-4)
    assert PLI(at=(16,), k=9, c=0.5).compute_ratios(32) == {16: 0.5}
    assert PLI(ratio=(0.2,)).compute_ratios(32) == {24: 0.2, 28: 0.2}
    assert PLI(at=(28, 23), ratio=(0.9, 0.8)).compute_ratios(32) == {23: 0.8, 28: 0.9}
    assert [edit.compute_ratios(32) for edit in PLI().create_controls()] == [{24: 0, 28: 0}, {24: 1, 28: 1}]
    defaults = {2: (0,), 12: (9, 10), 24: (18, 21), 30: (23, 26), 36: (27, 32), 48: (36, 42)}
    assert {depth: PLI().get_positions(depth) for depth in defaults} == defaults
    assert [PLI().map_exit_index(index, 32) for index in (25, 26, 30, 32)] == [25, 27, 32, 34]


def test_default_positions_include_low_position_with_icd():
    _, model = tiny.get_network_and_model()
    assert MethodPipeline.from_spec(model, "pli+dola").edit.at == (2,)
    assert MethodPipeline.from_spec(model, "pli+icd").edit.at == (1, 2)
    assert MethodPipeline.from_spec(model, "pli(at=0)+icd").edit.at == (0,)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("pli(at=3)", "valid positions are 0 to 2"),
        ("pli(at=[-1])", "valid positions are 0 to 2"),
        ("pli(at=[1,1])", "twice"),
        ("pli(at=[0,1,2], ratio=[0.1,0.2])", "one for each"),
        ("pli(ratio=1.5)", "less than or equal to 1"),
    ],
)
def test_invalid_options_are_rejected(spec, message):
    with pytest.raises(InputError, match=message):
        MethodPipeline.from_spec(tiny.get_network_and_model()[1], spec)


def test_neighbours_with_different_structure_are_rejected():
    experts = {
        "num_experts": 2,
        "num_experts_per_tok": 1,
        "moe_intermediate_size": 16,
        "mlp_only_layers": [0],
    }
    model = load_model(
        (tiny.create_network("qwen3_moe", num_key_value_heads=2, **experts), tiny.create_tokenizer())
    )
    with pytest.raises(InputError, match="blocks 0 and 1 are built differently"):
        MethodPipeline.from_spec(model, "pli(at=0)")


def test_only_inserted_block_allocates_weights():
    network, model = tiny.get_network_and_model()
    deepened_network = MethodPipeline.from_spec(model, "pli(at=1, blend=duplicate)").model
    addresses = {weight.data_ptr() for weight in network.parameters()}
    allocated_names = {
        name
        for name, weight in deepened_network.network.named_parameters()
        if weight.data_ptr() not in addresses
    }
    assert allocated_names == {
        f"model.layers.2.{name}" for name, _ in deepened_network.layers[2].named_parameters()
    }
    assert (len(network.model.layers), network.config.num_hidden_layers, model.config.num_hidden_layers) == (
        4,
        4,
        4,
    )
