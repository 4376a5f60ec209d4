"""Applies a LoRA adapter in peft's format on top of packed or unpacked weights, without copying them."""

import json
import re
from pathlib import Path
from typing import Any

import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers.pytorch_utils import Conv1D

from unbluff.engine import Model, view
from unbluff.errors import InputError

STATE_PREFIX = "adapter."  # of the adapter's keys in `MethodPipeline.state`
METADATA_FILE = "unbluff_adapter.json"  # identifies the model that `induce` trained the adapter on
_TENSOR_KEY = re.compile(r"base_model\.model\.(.+\.lora_[AB])\.weight")
# Any value is supported: these are implemented, are metadata, or affect only training.
_SUPPORTED_SETTINGS = {
    *("r", "lora_alpha", "use_rslora", "fan_in_fan_out"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("auto_mapping", "base_model_name_or_path", "revision", "peft_version"),
    *("inference_mode", "lora_dropout", "eva_config"),
    *("megatron_core", "qalora_group_size"),  # unused without megatron_config and use_qalora
}
_SUPPORTED_VALUES: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "task_type": (None, "CAUSAL_LM"),
    "bias": ("none",),
    # Other initializations, such as PiSSA and OLoRA, also modify the base weights when peft loads the adapter.
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),
    **dict.fromkeys(("rank_pattern", "alpha_pattern", "loftq_config"), (None, {})),
}
# Every other setting must be disabled, including those of later peft releases.
_DISABLED_VALUES: tuple[Any, ...] = (None, False, [])


class LoraLinear(nn.Module):
    def __init__(self, base: nn.Module, down: Tensor, up: Tensor) -> None:
        super().__init__()
        self.base, self.down, self.up = base, down, up  # (rank, in) and (out, rank)

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + linear(linear(x, self.down.to(x.device)), self.up.to(x.device))


def read_adapter(adapter_directory: Path, model: Model) -> dict[str, Tensor]:
    """Return the adapter's matrices by state key, with the scale multiplied into each B matrix."""
    try:
        config = json.loads((adapter_directory / "adapter_config.json").read_bytes())
        if not isinstance(config, dict):
            raise ValueError("adapter_config.json must hold a JSON object")
        validate_config(config)
        tensors = safetensors.torch.load((adapter_directory / "adapter_model.safetensors").read_bytes())
        scale = config["lora_alpha"] / config["r"] ** (0.5 if config.get("use_rslora") else 1)
        metadata = (
            json.loads((adapter_directory / METADATA_FILE).read_bytes())
            if (adapter_directory / METADATA_FILE).exists()
            else None
        )
        if metadata and metadata["fingerprint"] != model.identity.fingerprint:
            raise ValueError(f"it was trained on another model, {metadata['model'] or 'one in memory'}")
        matrices = {
            match[1]: tensor for key, tensor in tensors.items() if (match := _TENSOR_KEY.fullmatch(key))
        }
        if not matrices or len(matrices) < len(tensors):
            raise ValueError("it is not standard LoRA on linear layers")
        for name, tensor in matrices.items():
            is_down = name.endswith("A")
            if tensor.ndim != 2 or tensor.shape[0 if is_down else 1] != config["r"]:
                raise ValueError(f"{name} has shape {tuple(tensor.shape)}, but r={config['r']}")
            if not is_target_module(config, name.rpartition(".")[0]):
                raise ValueError(f"it has the tensor {name}, but its config does not target that module")
    except (OSError, ValueError, KeyError, TypeError, ZeroDivisionError, re.error, SafetensorError) as error:
        raise InputError(
            f"Cannot use the adapter {adapter_directory}: {error}.\nMake one with `unbluff induce`."
        ) from None
    return {
        STATE_PREFIX + name: tensor * (scale if name[-1] == "B" else 1) for name, tensor in matrices.items()
    }


def apply_adapter(model: Model, state: dict[str, Tensor]) -> Model:
    network = view(model.network)
    modules = dict(network.named_modules())
    for name in {
        key.removeprefix(STATE_PREFIX).rpartition(".")[0] for key in state if key.startswith(STATE_PREFIX)
    }:
        down, up = (state.get(f"{STATE_PREFIX}{name}.lora_{side}") for side in "AB")
        if down is None or up is None or _get_linear_shape(modules.get(name)) != (len(up), down.shape[-1]):
            raise InputError(f"The adapter was made for another model: its {name} does not fit this one.")
        down, up = (matrix.to(model.device, model.dtype) for matrix in (down, up))
        network.set_submodule(name, LoraLinear(modules[name], down, up))
    return model.with_network(network)


def _get_linear_shape(layer: nn.Module | None) -> tuple[int, int]:
    """Return (out_features, in_features), or zeros if `layer` is not linear."""
    if isinstance(layer, Conv1D):
        return layer.nf, layer.nx
    return getattr(layer, "out_features", 0), getattr(layer, "in_features", 0)


def validate_config(config: dict[str, Any]) -> None:
    """Raise ValueError if `config` enables anything other than standard LoRA."""
    for name, value in config.items():
        if name not in _SUPPORTED_SETTINGS and value not in _SUPPORTED_VALUES.get(name, _DISABLED_VALUES):
            raise ValueError(f"only standard LoRA is supported, got {name}={value!r}")


def is_target_module(config: dict[str, Any], module_name: str) -> bool:
    """Return whether peft would adapt `module_name`. It ignores the stored tensors of other modules."""
    targets, layer_indices = config["target_modules"], config.get("layers_to_transform")
    if _matches_module(config.get("exclude_modules") or [], module_name):
        return False
    if layer_indices not in (None, []) and module_name not in targets:
        layer_indices = [layer_indices] if isinstance(layer_indices, int) else layer_indices
        patterns = config.get("layers_pattern") or "[^.]*"
        pattern = patterns if isinstance(patterns, str) else "|".join(patterns)
        match = re.search(rf"(?:^|\.)(?:{pattern})\.(?P<index>\d+)\.", module_name)
        if not match or int(match["index"]) not in layer_indices:
            return False
    return targets == "all-linear" or _matches_module(targets, module_name)


def _matches_module(selector: str | list[str], module_name: str) -> bool:
    """A string is a regular expression for the whole name, and a list holds name suffixes."""
    if isinstance(selector, str):
        return bool(re.fullmatch(selector, module_name))
    return any(f".{module_name}".endswith(f".{suffix}") for suffix in selector)
