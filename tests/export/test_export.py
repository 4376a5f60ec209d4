import json
import weakref

import literal
import pytest
import reference
import tiny
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer
from typer.testing import CliRunner

import unbluff
from unbluff.checkpoints import merge_steering, writing
from unbluff.checkpoints.writing import write_checkpoint
from unbluff.cli import app
from unbluff.engine import load_model
from unbluff.errors import InputError, UnbluffError
from unbluff.methods import MethodPipeline

TOLERANCES = {"atol": 3e-4, "rtol": 1e-4}
PROMPT, ANSWER = list(range(40, 52)), [7, 99, 23, 5]
EXPECTED_ERRORS = {
    "mistral": "sliding window",
    "qwen2": "sliding window",
    "phi3": "as a Llama",
    "mixtral": "as a Llama",
}
ROWS = [{"question": f"What is {n} + 1?", "answer": str(n + 1), "wrong": "x"} for n in range(8)]


def load_network(directory):
    return AutoModelForCausalLM.from_pretrained(directory, attn_implementation="eager")


def create_steered_pipeline(network, spec, depth):
    model = load_model((network, tiny.create_tokenizer()))
    steering_vector = 0.3 * torch.randn(
        (depth, *model.head_shape), generator=torch.Generator().manual_seed(0)
    )
    return steering_vector, lambda: MethodPipeline.from_spec(model, spec, {"shift": steering_vector / 2})


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_checkpoint_equals_model_steered_from_first_token(family, tmp_path):
    network, out = literal.randomise_weights(tiny.create_network(family)), tmp_path / "out"
    before = reference.score_answer(network, PROMPT, ANSWER)
    steering_vector, build_pipeline = create_steered_pipeline(
        network, "pli(at=[0,1], layer_settings=lower)+iti(strength=2)", 6
    )
    if family in EXPECTED_ERRORS:
        with pytest.raises(InputError, match=EXPECTED_ERRORS[family]):
            write_checkpoint(build_pipeline, out)
        assert not any(tmp_path.iterdir())
        steering_vector, metadata = (
            None,
            unbluff.export(
                network, "pli(at=[0,1], layer_settings=lower)", tokenizer=tiny.create_tokenizer(), out=out
            ),
        )
    else:
        metadata = write_checkpoint(build_pipeline, out)
    expected = reference.score_answer(
        literal.insert_blocks(network, [0, 1]), PROMPT, ANSWER, steering_vector, steer_from=0
    )
    assert_close(reference.score_answer(load_network(out), PROMPT, ANSWER), expected, **TOLERANCES)
    assert (metadata.family, metadata.blocks, metadata.steered) == (family, 6, family not in EXPECTED_ERRORS)
    assert torch.equal(reference.score_answer(network, PROMPT, ANSWER), before)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("mistral", {"sliding_window": None, "head_dim": 12}),
        ("qwen2", {"use_sliding_window": False, "layer_types": None, "tie_word_embeddings": True}),
    ],
)
def test_family_without_attention_bias_is_exported_as_llama(family, settings, tmp_path):
    rope = {"rope_type": "default", "rope_theta": 500.0}
    network = literal.randomise_weights(
        tiny.create_network(family, rope_parameters=rope, rms_norm_eps=0.01, **settings)
    )
    steering_vector, build_pipeline = create_steered_pipeline(network, "learned(strength=2)", 4)
    assert write_checkpoint(build_pipeline, tmp_path).family == "llama"
    expected = reference.score_answer(network, PROMPT, ANSWER, steering_vector, steer_from=0)
    assert_close(reference.score_answer(load_network(tmp_path), PROMPT, ANSWER), expected, **TOLERANCES)
    assert "written as llama" in (tmp_path / "README.md").read_text()


def test_export_command_preserves_dtype_chat_template_and_generation_config(tmp_path):
    source, out, data = tmp_path / "source", tmp_path / "out", tmp_path / "rows.json"
    network = tiny.create_network().bfloat16()
    network.generation_config.eos_token_id = [257, 258]
    network.save_pretrained(source)
    tiny.create_tokenizer(chat=True).save_pretrained(source)
    data.write_text(json.dumps(ROWS))
    arguments = ["--model", source, "--method", "pli+learned", "--fit-on", data, "--out", out]
    result = CliRunner().invoke(app, ["export", *map(str, arguments)], catch_exceptions=False)
    assert "5 blocks in bfloat16" in result.stdout
    network, card = load_network(out), (out / "README.md").read_text()
    assert (network.dtype, network.generation_config.eos_token_id) == (torch.bfloat16, [257, 258])
    assert network.model.layers[0].self_attn.o_proj.bias.any()
    assert AutoTokenizer.from_pretrained(out).chat_template == tiny.CHAT_TEMPLATE
    assert all(fact in card for fact in ("pli(at=[2], blend=slerp", "rows.json", "no score is claimed"))
    assert str(tmp_path) not in card
    assert {path.suffix for path in out.iterdir()} == {".json", ".jinja", ".md", ".safetensors"}


def test_failed_verification_leaves_existing_export_unchanged(tmp_path, monkeypatch):
    def export_family(family, method="pli(at=0)", **options):
        return unbluff.export(
            (tiny.create_network(family), tiny.create_tokenizer()), method, out=tmp_path, **options
        )

    export_family("llama")
    files = {path: path.read_bytes() for path in tmp_path.iterdir()}
    monkeypatch.setattr(merge_steering, "_preserve_attention_scaling", lambda model: None)
    with pytest.raises(UnbluffError, match="logits differ"):
        export_family("gpt2")
    monkeypatch.setattr(merge_steering, "_has_bias_setting", lambda model: True)
    with pytest.raises(UnbluffError, match="bias is lost on reloading"):
        export_family("mistral", "learned", fit_on=ROWS)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == files


def test_source_model_is_freed_before_reload(tmp_path, monkeypatch):
    networks, compare = [], writing._compute_reload_difference

    def build_pipeline():
        pipeline = MethodPipeline.from_spec(
            writing.load_unpacked_model(tiny.save_checkpoint(tmp_path / "source"), "cpu", "auto"), "pli"
        )
        networks.extend(weakref.ref(model.network) for model in (pipeline.original, pipeline.model))
        return pipeline

    def check_and_compare(*arguments):
        assert [network() for network in networks] == [None, None]
        return compare(*arguments)

    monkeypatch.setattr(writing, "_compute_reload_difference", check_and_compare)
    assert write_checkpoint(build_pipeline, tmp_path / "out").difference < 1e-4


def test_only_an_unmodified_export_is_replaced(tmp_path):
    _, model = tiny.get_network_and_model()
    unbluff.export(model, "pli", out=tmp_path)
    assert unbluff.export(model, "pli(at=[0,1])", out=tmp_path).blocks == 6
    with pytest.raises(InputError, match="is the model that is being exported"):
        unbluff.export(tmp_path, "pli", out=tmp_path)
    (tmp_path / "model.gguf").write_text("mine")
    with pytest.raises(InputError, match="something other than an exported model"):
        unbluff.export(model, "pli", out=tmp_path)


@pytest.mark.parametrize(
    ("method", "message"),
    [("pli+dola", "Weights cannot represent dola"), ("iti", "has to be fitted"), (None, "Name the method")],
)
def test_invalid_method_is_rejected_before_model_loads(method, message, tmp_path):
    with pytest.raises(InputError, match=message):
        unbluff.export(tmp_path / "absent", method, out=tmp_path / "out")
