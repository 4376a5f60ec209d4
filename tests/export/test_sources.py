"""Exports of sources that are more than one text model and one chat template."""

import json

import pytest
import tiny
import torch
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, Gemma3ForConditionalGeneration

import unbluff
from unbluff.checkpoints.writing import write_checkpoint
from unbluff.engine import load_model
from unbluff.errors import InputError
from unbluff.methods import MethodPipeline

TOKEN_IDS = torch.arange(40, 52)[None]
ROWS = [{"question": f"What is {n} + 1?", "answer": str(n + 1), "wrong": "x"} for n in range(8)]


def read_config(directory):
    return json.loads((directory / "config.json").read_text())


def load_network(directory):
    return AutoModelForCausalLM.from_pretrained(directory, attn_implementation="eager")


def create_lora_config(**options):
    peft = pytest.importorskip("peft")
    return peft.LoraConfig(
        **{"r": 2, "target_modules": ["q_proj", "o_proj"], "init_lora_weights": False} | options
    )


@pytest.mark.parametrize("is_loaded", [False, True])
def test_multimodal_export_keeps_processor_files(is_loaded, tmp_path):
    source, out = tmp_path / "source", tmp_path / "out"
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = tiny.create_network("gemma3_text", layer_types=["sliding_attention"] * 4).config.to_dict()
    config = AutoConfig.for_model("gemma3", text_config=text, vision_config=vision, mm_tokens_per_image=4)
    Gemma3ForConditionalGeneration(config).save_pretrained(source)
    tiny.create_tokenizer().save_pretrained(source)
    expected_files = {
        "preprocessor_config.json": {"image_processor_type": "Gemma3ImageProcessor"},
        "processor_config.json": {"processor_class": "Gemma3Processor", "image_seq_length": 4},
        "chat_template.json": {"chat_template": tiny.CHAT_TEMPLATE},
    }
    for name, content in expected_files.items():
        (source / name).write_text(json.dumps(content))
    (source / "notes.json").write_text("{}")

    model = (load_network(source), tiny.create_tokenizer()) if is_loaded else source
    for _ in range(2):
        unbluff.export(model, "pli(at=0)", out=out)
    assert {name: json.loads((out / name).read_text()) for name in expected_files} == expected_files
    assert not (out / "notes.json").exists()
    assert_close(*(load_network(path).model.vision_tower.state_dict() for path in (source, out)))


def test_tokenizer_subdirectory_is_exported_and_protected(tmp_path):
    tokenizer = tiny.create_tokenizer()
    tokenizer.chat_template = {"default": tiny.CHAT_TEMPLATE, "tool_use": "tools" + tiny.CHAT_TEMPLATE}
    for _ in range(2):
        unbluff.export((tiny.create_network(), tokenizer), "pli", out=tmp_path)
    assert AutoTokenizer.from_pretrained(tmp_path).chat_template == tokenizer.chat_template
    (tmp_path / "additional_chat_templates" / "mine.jinja").write_text("mine")
    with pytest.raises(InputError, match=r"mine\.jinja"):
        unbluff.export((tiny.create_network(), tokenizer), "pli", out=tmp_path)


@pytest.mark.parametrize("form", ["peft_model", "add_adapter", "directory"])
def test_lora_export_equals_export_of_the_merged_model(form, tmp_path):
    peft, tokenizer = pytest.importorskip("peft"), tiny.create_tokenizer()
    source = tiny.save_checkpoint(tmp_path / "source")
    peft.get_peft_model(tiny.create_network(), create_lora_config()).save_pretrained(source)
    network = peft.PeftModel.from_pretrained(tiny.create_network(), source)
    if form == "add_adapter":
        network = load_network(source)
    logits_before = network(TOKEN_IDS).logits
    merged = peft.PeftModel.from_pretrained(tiny.create_network(), source).merge_and_unload()

    options = {"method": "pli+learned(epochs=1)", "fit_on": ROWS}
    unbluff.export(
        source if form == "directory" else (network, tokenizer), out=tmp_path / "actual", **options
    )
    unbluff.export((merged, tokenizer), out=tmp_path / "expected", **options)
    assert_close(*(load_file(tmp_path / name / "model.safetensors") for name in ("actual", "expected")))
    assert not list((tmp_path / "actual").glob("adapter*"))
    assert "merged into the weights" in (tmp_path / "actual" / "README.md").read_text()
    assert torch.equal(network(TOKEN_IDS).logits, logits_before)


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
@pytest.mark.parametrize(
    "options",
    [{"use_dora": True}, {"target_modules": ["lm_head"]}, {"modules_to_save": ["lm_head"]}],
    ids=["dora", "tied_head", "modules_to_save"],
)
def test_adapter_of_a_prebuilt_pipeline_is_merged(options, tmp_path):
    """A guard's pipeline is built on the unmerged model that it was fitted on."""
    config = create_lora_config(**options)
    network = (
        pytest.importorskip("peft")
        .get_peft_model(tiny.create_network(tie_word_embeddings=True), config)
        .eval()
    )
    for weight in network.parameters():
        weight.data += 0.1 * torch.randn_like(weight) * weight.requires_grad
    expected = network(TOKEN_IDS).logits
    write_checkpoint(
        lambda: MethodPipeline.from_spec(load_model((network, tiny.create_tokenizer())), "base"), tmp_path
    )
    assert_close(load_network(tmp_path)(TOKEN_IDS).logits, expected, atol=1e-4, rtol=1e-4)
    assert read_config(tmp_path)["tie_word_embeddings"] == ("use_dora" in options)
    assert torch.equal(network(TOKEN_IDS).logits, expected)


@pytest.mark.parametrize(("family", "method"), [("llama", "pli"), ("mistral", "learned(epochs=1)")])
@pytest.mark.parametrize("is_tied", [False, True])
def test_tie_word_embeddings_matches_the_weights(family, method, is_tied, tmp_path):
    network = tiny.create_network(family, tie_word_embeddings=is_tied, sliding_window=None)
    network.config.tie_word_embeddings = not is_tied
    source = (network, tiny.create_tokenizer())
    if not is_tied:
        source = tmp_path / "source"
        network.save_pretrained(source)
        tiny.create_tokenizer().save_pretrained(source)
    unbluff.export(source, method, fit_on=ROWS, out=tmp_path / "out")
    assert read_config(tmp_path / "out")["tie_word_embeddings"] == is_tied
    assert ("lm_head.weight" in load_file(tmp_path / "out" / "model.safetensors")) != is_tied
    assert torch.equal(load_network(tmp_path / "out").lm_head.weight, network.lm_head.weight)


def test_residual_steering_is_rejected(tmp_path):
    model = tiny.get_network_and_model()[1]
    state = {"shift": torch.ones(model.depth, model.config.hidden_size)}
    with pytest.raises(InputError, match="residual stream"):
        write_checkpoint(lambda: MethodPipeline.from_spec(model, "learned", state), tmp_path / "out")
