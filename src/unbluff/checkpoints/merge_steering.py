"""Merges steering vectors into attention biases, in a network that transformers can rebuild from its config."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.pytorch_utils import Conv1D

from unbluff.engine import Model, view
from unbluff.errors import InputError

_OUTPUT_PROJECTIONS = (
    "self_attn.o_proj",
    "attn.c_proj",
    "attention.dense",
    "self_attn.dense",
    "attn.out_proj",
)
_LLAMA_COMPATIBLE_FAMILIES = ("mistral", "qwen2")  # equivalent to Llama, but without `attention_bias`
_LLAMA_SETTINGS = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "hidden_act",
    "max_position_embeddings",
    "rms_norm_eps",
    "rope_parameters",
    "tie_word_embeddings",
    "bos_token_id",
    "eos_token_id",
    "pad_token_id",
)


def check_steering_mergeable(model: Model) -> None:
    """Raise `InputError` if the model's checkpoint cannot store a bias on the attention output projection."""
    if _has_bias(model) or _has_bias_setting(model):
        return
    config, family = model.config, model.config.model_type
    window = getattr(config, "sliding_window", None)
    is_sliding = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    if family not in _LLAMA_COMPATIBLE_FAMILIES:
        reason = "and it cannot be written as a Llama"
    elif is_sliding and window and window < config.max_position_embeddings:
        reason = "and writing it as a Llama would lose its sliding window"
    elif config.hidden_size % config.num_attention_heads:
        reason = "and a Llama cannot have its number of heads"
    else:
        return
    raise InputError(
        f"Cannot merge steering vectors into this model: loading a {family} checkpoint drops the bias that would store "
        f"them, {reason}.\nExport it without steering, or use the method through a guard."
    )


def build_export_network(model: Model, steering_vector: Tensor | None) -> Any:
    """Return a network to save, which shares every unchanged weight with `model`. `model` must be unpacked."""
    copy = model.with_network(view(model.network))
    _update_tying_setting(copy)
    if getattr(copy.config, "scale_attn_by_inverse_layer_idx", False):
        _preserve_attention_scaling(copy)
    if steering_vector is None:
        return copy.network
    if steering_vector.shape != model.head_steering_shape:
        raise InputError(
            f"Cannot export a steering vector of shape {tuple(steering_vector.shape)}: a checkpoint has no bias on the "
            "residual stream, only on the attention heads' output.\nExport the model without steering, or use "
            "the method through `unbluff generate` or a guard."
        )
    check_steering_mergeable(model)
    for block, head_vectors in zip(copy.layers, steering_vector, strict=True):
        attention, projection = find_output_projection(block)
        if projection.bias is None:  # `attention_bias` gives all of the attention's projections a bias
            for layer in attention.children():
                if isinstance(layer, nn.Linear) and layer.bias is None:
                    layer.bias = nn.Parameter(layer.weight.new_zeros(layer.out_features), requires_grad=False)
        offset = project_head_vectors(projection, head_vectors)
        projection.bias.data = (projection.bias + offset).to(projection.bias.dtype)
    if _has_bias(model):
        return copy.network
    copy.config.attention_bias = True
    return copy.network if _has_bias_setting(model) else _convert_to_llama(copy)


def _update_tying_setting(model: Model) -> None:
    """Make `tie_word_embeddings` match the weights. Where it is true, other runtimes ignore a saved head."""
    network = model.network
    embedding, head = network.get_input_embeddings().weight, network.get_output_embeddings().weight
    is_declared = getattr(network.config, "tie_word_embeddings", False)
    is_tied = head.data_ptr() == embedding.data_ptr() or (
        is_declared and torch.equal(head.cpu(), embedding.cpu())
    )
    network.config.tie_word_embeddings = model.config.tie_word_embeddings = is_tied


def find_output_projection(block: nn.Module) -> tuple[nn.Module, Any]:
    for name, module in block.named_modules():
        if name.endswith(_OUTPUT_PROJECTIONS):
            return block.get_submodule(name.rpartition(".")[0]), module
    raise InputError(
        "Cannot merge steering vectors into this model: its attention's output projection was not found."
    )


def project_head_vectors(projection: Any, head_vectors: Tensor) -> Tensor:
    """Return the offset in the output of `projection` when `head_vectors` is added to its input."""
    weight = (projection.weight.T if isinstance(projection, Conv1D) else projection.weight).float()
    return weight @ head_vectors.flatten().to(weight)


def _has_bias(model: Model) -> bool:
    return find_output_projection(model.layers[0])[1].bias is not None


def _has_bias_setting(model: Model) -> bool:
    """Check a default config, since some checkpoints have `attention_bias` although their family ignores it."""
    return hasattr(type(model.config)(), "attention_bias")


def _preserve_attention_scaling(model: Model) -> None:
    """GPT-2 can scale attention by a block's index. Rescale the queries of blocks whose index has changed."""
    for index, block in enumerate(model.layers):
        attention: Any = block.attn
        reloaded_scaling = (attention.head_dim**-0.5 if attention.scale_attn_weights else 1) / (index + 1)
        for tensor in (attention.c_attn.weight, attention.c_attn.bias):
            tensor.data = tensor.data.clone()
            tensor.data[..., : attention.embed_dim] *= attention.scaling / reloaded_scaling


def _convert_to_llama(model: Model) -> Any:
    settings = {name: getattr(model.config, name) for name in _LLAMA_SETTINGS}
    with torch.device("meta"):
        llama = LlamaForCausalLM(LlamaConfig(**settings, head_dim=model.head_shape[1], attention_bias=True))
    llama.load_state_dict(model.network.state_dict(), assign=True)
    llama.tie_weights()
    llama.generation_config = model.network.generation_config
    return llama
