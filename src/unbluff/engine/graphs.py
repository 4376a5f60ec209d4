"""CUDA graphs. A small step spends its time launching kernels, so each shape is captured once and replayed."""

import threading
import warnings
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor, nn

from unbluff.engine.attention import process_layer_output
from unbluff.engine.forward_batch import ForwardBatch, Trace
from unbluff.engine.prefix_cache import PrefixCache

Forward = Callable[[ForwardBatch], Tensor]
_CAPTURE_LOCK = threading.Lock()  # torch allows one at a time in a process


class CudaGraphRunner:
    """The graphs of one model. Call it in inference mode."""

    def __init__(self, decoder: nn.Module) -> None:
        self._decoder = decoder
        self._can_capture = True
        self._layout: object = None
        self._graphs: dict[object, _CapturedGraph] = {}

    def is_available(self, prefix_cache: PrefixCache) -> bool:
        if (layout := prefix_cache.layout) != self._layout:  # the graphs write to a cache that was freed
            self._layout, self._graphs = layout, {}
        return self._can_capture and bool(layout)

    def run_forward(self, forward: Forward, batch: ForwardBatch) -> Tensor:
        """`forward` of a batch with static inputs."""
        shapes = (len(batch.tokens), *(tensor.shape for tensor in batch.inputs))
        key = (shapes, frozenset(batch.requested_exits), batch.return_heads)
        with torch.cuda.device(batch.device):
            if key not in self._graphs:
                with _CAPTURE_LOCK:
                    self._can_capture = not _has_hooks(self._decoder) and not _synchronizes_with_host(
                        forward, batch
                    )
                    if not self._can_capture:
                        return forward(batch)
                    self._graphs[key] = _CapturedGraph(
                        forward, batch, next(iter(self._graphs.values()), None)
                    )
            return self._graphs[key].replay_forward(batch)


class _CapturedGraph:
    def __init__(self, forward: Forward, batch: ForwardBatch, sibling: "_CapturedGraph | None") -> None:
        self._graph = torch.cuda.CUDAGraph()
        pool = sibling._graph.pool() if sibling else None  # they never run at once, so they share memory
        # Relaxed, since other threads may use the device meanwhile.
        with torch.cuda.graph(self._graph, pool, _get_side_stream(batch.device), "relaxed"):
            self._states = forward(batch)
        self._inputs, self._exits, self._heads = batch.inputs, batch.trace.exits, batch.trace.heads

    def replay_forward(self, batch: ForwardBatch) -> Tensor:
        for static_input, new in zip(self._inputs, batch.inputs, strict=True):
            static_input.copy_(new)
        self._graph.replay()
        batch.trace = Trace(
            exits={index: states.clone() for index, states in self._exits.items()},
            heads=[heads.clone() for heads in self._heads],
        )
        return self._states.clone()


def _has_hooks(decoder: nn.Module) -> bool:
    """Whether the model has a caller's hooks, which a replay would skip."""
    return any(
        module._forward_pre_hooks
        or set(module._forward_hooks.values()) - {process_layer_output}
        or "forward" in vars(module)
        for module in decoder.modules()
    )


def _synchronizes_with_host(forward: Forward, batch: ForwardBatch) -> bool:
    """Whether the model branches on its tensors' values, as in routing to experts. This run is the warm-up too."""
    side_stream, previous_mode = _get_side_stream(batch.device), torch.cuda.get_sync_debug_mode()
    side_stream.wait_stream(torch.cuda.current_stream())
    with warnings.catch_warnings(record=True, action="always") as caught, torch.cuda.stream(side_stream):
        torch.cuda.set_sync_debug_mode("warn")
        try:
            forward(batch)
        finally:
            torch.cuda.set_sync_debug_mode(previous_mode)
            side_stream.synchronize()
    return any("called a synchronizing" in str(warning.message) for warning in caught or ())


@cache
def _get_side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
