"""Converts an engine model and a steering vector into a transformers model that runs without the engine."""

from contextvars import ContextVar
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from unbluff.checkpoints.merge_steering import find_output_projection, project_head_vectors
from unbluff.engine import Model, view
from unbluff.engine.attention import process_layer_output
from unbluff.errors import InputError

# `generate` rejects unknown keyword arguments, so it passes the prompt length to `forward` through this.
_generation_prompt_length: ContextVar[int | None] = ContextVar("generation_prompt_length", default=None)


def create_standalone_model(
    model: Model, steering_vector: Tensor | None, attention_implementation: str
) -> Any:
    """Return a network that shares the weights of `model`, and applies `steering_vector` through forward hooks."""
    copy = model.with_network(view(model.network))
    network = copy.network
    network.set_attn_implementation(attention_implementation)
    for block in copy.layers:
        for key in [key for key, hook in block._forward_hooks.items() if hook is process_layer_output]:
            del block._forward_hooks[key], block._forward_hooks_with_kwargs[key]
    # A checkpoint stores neither hooks nor the original indices that this GPT-2 option scales attention by.
    if steering_vector is not None or getattr(copy.config, "scale_attn_by_inverse_layer_idx", False):
        network.save_pretrained = _reject_saving
    if steering_vector is None:
        return network

    for block, vector in zip(copy.layers, steering_vector, strict=True):
        if vector.any():
            module, offset = (
                (block, vector) if steering_vector.ndim == 2 else _locate_head_offset(block, vector)
            )
            # Prepended, so that `output_hidden_states` and the caller's hooks see the steered output.
            module.register_forward_hook(partial(_add_offset, offset), with_kwargs=True, prepend=True)
    copy.decoder.register_forward_pre_hook(_add_steering_mask, with_kwargs=True)
    network.generate = partial(_generate_with_steering, network)
    return network


def _locate_head_offset(block: nn.Module, head_vectors: Tensor) -> tuple[nn.Module, Tensor]:
    """Return the attention module of `block`, and the offset that `head_vectors` adds to its output."""
    attention, projection = find_output_projection(block)
    return attention, project_head_vectors(projection, head_vectors)


def _add_offset(offset: Tensor, module: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> Any:
    states = output[0] if isinstance(output, tuple) else output
    states = states + kwargs["steering_mask"].to(states.device)[..., None] * offset.to(states)
    return (states, *output[1:]) if isinstance(output, tuple) else states


def _add_steering_mask(decoder: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Replace `prompt_length` in `kwargs` with `steering_mask`, (batch or 1, tokens), which reaches every block."""
    inputs = _get_inputs(args, kwargs)
    if inputs is None:
        return args, kwargs  # the decoder reports the missing input
    prompt_length = kwargs.pop("prompt_length", _generation_prompt_length.get())
    lengths = torch.as_tensor(1 if prompt_length is None else prompt_length, device=inputs.device)
    if prompt_length is not None and (lengths.numel() not in (1, len(inputs)) or (lengths < 1).any()):
        raise InputError(f"prompt_length must be >= 1, one value or one per row, got {prompt_length}.")
    cache = kwargs.get("cache", kwargs.get("past_key_values"))
    start = 0 if cache is None else cache.get_seq_length()
    indices = torch.arange(inputs.shape[1], device=inputs.device) + start
    return args, kwargs | {"steering_mask": indices >= lengths.reshape(-1, 1) - 1}


def _generate_with_steering(network: Any, *args: Any, **kwargs: Any) -> Any:
    inputs = _get_inputs(args, kwargs)
    token = _generation_prompt_length.set(None if inputs is None else inputs.shape[1])
    try:
        return type(network).generate(network, *args, **kwargs)
    finally:
        _generation_prompt_length.reset(token)


def _get_inputs(args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    candidates = (kwargs.get("inputs_embeds"), *args[:1], kwargs.get("inputs"), kwargs.get("input_ids"))
    return next((tensor for tensor in candidates if tensor is not None), None)


def _reject_saving(*args: Any, **kwargs: Any) -> NoReturn:
    raise InputError("save_pretrained would not reproduce the applied methods. Use unbluff.export instead.")
