"""`icd(adapter=...)` gives peft's scores, or an error that names the unsupported setting."""

import json

import pytest
import reference
import tiny
import torch
from torch.testing import assert_close

from unbluff.engine import Engine, Request
from unbluff.errors import InputError
from unbluff.methods import MethodPipeline

peft = pytest.importorskip("peft")
PROMPT, ANSWER = list(range(40, 52)), [7, 99, 23, 5]


def save_adapter(directory, **settings):
    config = peft.LoraConfig(**{"r": 4, "target_modules": ["q_proj", "v_proj"]} | settings)
    network = peft.get_peft_model(tiny.create_network(), config)
    for name, weight in network.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.2)
    network.save_pretrained(directory)
    return f"icd(adapter={json.dumps(str(directory))})"


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"use_rslora": True, "lora_alpha": 3, "lora_dropout": 0.5, "task_type": "CAUSAL_LM"},
        {"target_modules": "all-linear", "init_lora_weights": "gaussian"},
        {"target_modules": r".*\.[01]\.mlp\.up_proj", "init_lora_weights": "orthogonal"},
        {"layers_to_transform": [0, 2], "layers_pattern": "layers"},
        {"layers_to_transform": 0},
        {"exclude_modules": ["1.self_attn.q_proj"]},
    ],
)
def test_supported_settings_give_peft_scores(settings, tmp_path):
    pipeline = MethodPipeline.from_spec(tiny.get_network_and_model()[1], save_adapter(tmp_path, **settings))
    (result,) = Engine(pipeline.engine.streams[1:]).score_requests([Request(PROMPT, ANSWER)])
    with torch.no_grad():
        expected = reference.score_answer(
            peft.PeftModel.from_pretrained(tiny.create_network(), tmp_path), PROMPT, ANSWER
        )
    assert_close(result.scores, expected, atol=5e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        {"alora_invocation_tokens": [45, 46], "task_type": "CAUSAL_LM"},
        {"layer_replication": [[0, 2], [0, 2]]},
        {"init_lora_weights": "pissa"},
        {"init_lora_weights": "olora"},
        {"use_dora": True},
        {"alpha_pattern": {"q_proj": 2}},
        {"modules_to_save": ["lm_head"]},
    ],
)
def test_unsupported_settings_are_rejected_by_name(settings, tmp_path):
    with pytest.raises(InputError, match=f"got {next(iter(settings))}="):
        MethodPipeline.from_spec(tiny.get_network_and_model()[1], save_adapter(tmp_path, **settings))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"future_setting": 3}, "got future_setting=3"),
        ({"peft_type": "ADALORA"}, "got peft_type='ADALORA'"),
        ({"r": 8}, "but r=8"),
        ({"r": 0}, "Cannot use the adapter"),
        ({"target_modules": ["q_proj"]}, "does not target"),
        ({"layers_to_transform": [1]}, "does not target"),
        ({"exclude_modules": ".*v_proj"}, "does not target"),
    ],
)
def test_unknown_or_inconsistent_config_is_rejected(changes, message, tmp_path):
    spec, path = save_adapter(tmp_path), tmp_path / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(InputError, match=message):
        MethodPipeline.from_spec(tiny.get_network_and_model()[1], spec)
