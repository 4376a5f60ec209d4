"""Merges a model's peft adapters into its weights."""

from typing import Any

from torch import nn

from unbluff.engine import Model, view
from unbluff.errors import InputError

_MERGED_FLAG = "unbluff_has_merged_adapter"  # an attribute of the network, so that it survives an edit


def merge_adapters(model: Model) -> Model:
    """Return an equivalent model without peft layers. `model` must be unpacked, and is not modified."""
    if not hasattr(model.network, "peft_config"):
        return model
    from peft import PeftModel

    network = view(model.network)
    if isinstance(network, PeftModel):
        network = network.get_base_model()
    _merge_children(network)
    # With these attributes, `save_pretrained` writes only the adapter, or gives the weights peft's key names.
    for name in ("peft_config", "_hf_peft_config_loaded", "_weight_conversions"):
        vars(network).pop(name, None)
    setattr(network, _MERGED_FLAG, True)
    return model.with_network(network)


def has_merged_adapter(model: Model) -> bool:
    return hasattr(model.network, _MERGED_FLAG)


def _merge_children(parent: nn.Module) -> None:
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils import AuxiliaryTrainingWrapper

    for name, child in list(parent.named_children()):
        if isinstance(child, BaseTunerLayer | AuxiliaryTrainingWrapper):
            parent.set_submodule(name, _merge_layer(child))
        _merge_children(parent.get_submodule(name))


def _merge_layer(layer: Any) -> nn.Module:
    base_layer = layer.original_module if hasattr(layer, "original_module") else layer.get_base_layer()
    if layer.disable_adapters:
        return base_layer
    # peft merges in place, and these tensors are shared with the caller's model or with a tied layer.
    for name, weight in list(base_layer.named_parameters(recurse=False)):
        setattr(base_layer, name, nn.Parameter(weight.data.clone(), requires_grad=False))
    try:
        if hasattr(layer, "unload_and_optionally_merge_module"):
            return layer.unload_and_optionally_merge_module(merge=True, safe_merge=True, adapter_names=None)
        layer.merge(safe_merge=True)
    except (NotImplementedError, ValueError) as error:
        raise InputError(f"Cannot merge this model's adapter into its weights: {error}") from None
    return base_layer
