"""The attention function and the layer hook: they cache keys and values, record activations and apply steering."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from unbluff.engine.forward_batch import ForwardBatch
from unbluff.errors import InputError

ATTENTION_NAME = "unbluff"


def compute_attention(
    module: nn.Module,
    query: Tensor,  # (1, heads, tokens, head_dim)
    key: Tensor,  # (1, kv_heads, tokens, head_dim)
    value: Tensor,
    attention_mask: None,
    *,
    forward_batch: ForwardBatch | None = None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    if forward_batch is None:
        raise InputError("its layers do not pass extra arguments on to attention")
    if s_aux is not None:
        raise InputError("it uses attention sinks")
    if query.dtype != value.dtype:
        query, key = query.to(value.dtype), key.to(value.dtype)
    batch, trace, device = forward_batch, forward_batch.trace, query.device
    states = torch.cat((key, value), -1)[0].transpose(0, 1)
    kv_cache = batch.prefix_cache.write_states(trace.layer, batch.slots.to(device), states)
    scale = scaling or query.shape[3] ** -0.5
    output = batch.attention.compute_attention(query, kv_cache, states, scale, sliding_window, softcap)
    trace.windows.append(sliding_window)
    if batch.return_heads:
        trace.heads.append(output[0, batch.read_rows.to(device)].to(batch.device))
    return _add_steering(output, batch.head_steering_vectors, batch), None  # (1, tokens, heads, head_dim)


@contextmanager
def disable_cudnn_attention() -> Iterator[None]:
    """cuDNN's attention takes 0.1 s to prepare for each new shape, and the shapes change at every forward_batch."""
    enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        if enabled:
            torch.backends.cuda.enable_cudnn_sdp(True)


def process_layer_output(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
    """A forward hook on every block: counts the layers, steers the residual stream and keeps the requested exits."""
    batch: ForwardBatch | None = kwargs.get("forward_batch")
    if batch is None:
        return output
    trace, states = batch.trace, output[0] if isinstance(output, tuple) else output
    if states.ndim != 3:
        raise InputError("it has several residual streams, and only models with one work")
    states = _add_steering(states, batch.residual_steering_vectors, batch)
    exits = {trace.layer + 1: states}
    if trace.layer == 0:
        exits[0] = args[0] if args else kwargs["hidden_states"]
    for index in batch.requested_exits & exits.keys():
        trace.exits[index] = exits[index][0].to(batch.device)[batch.read_rows]
    trace.layer += 1
    return (states, *output[1:]) if isinstance(output, tuple) else states


def _add_steering(states: Tensor, vectors: Tensor | None, batch: ForwardBatch) -> Tensor:
    if vectors is None:
        return states
    return states + vectors[batch.trace.layer].index_select(0, batch.steering_indices).to(states)


AttentionInterface.register(ATTENTION_NAME, compute_attention)
