"""Running the lower blocks once for several models that differ only above them."""

from collections.abc import Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from unbluff.engine.forward_batch import ForwardBatch
from unbluff.engine.model import Model, view
from unbluff.engine.prefix_cache import Node


class HiddenStateCache:
    """`model` runs normally, and caches the residual stream of every token that it runs at each of `exits`.

    After `attach_cached_layers`, another model runs the same unsteered requests without its lower blocks.
    """

    def __init__(self, model: Model, exits: Collection[int]) -> None:
        self.model = model.with_network(view(model.network))
        self._paths: dict[tuple[int, int], int] = {}  # from (a path, the next token) to that longer path
        self._nodes: dict[Node, int] = {}  # each prefix cache has separate nodes for the same paths
        self._states: dict[int, dict[int, Tensor]] = {index: {} for index in exits}
        self._returns_tuple = False  # whether this family's blocks return tuples
        for index in exits:
            self.model.layers[index - 1].register_forward_hook(
                partial(self._store_states, index), with_kwargs=True
            )

    def attach_cached_layers(self, model: Model, index: int) -> Model:
        """Make `model` read the output of its first `index` blocks, which equal ours, from the cache."""
        for layer in model.layers[:index]:
            layer.forward = self._skip_layer
        model.layers[index - 1].forward = partial(self._load_states, index)
        return model

    def _store_states(
        self, index: int, layer: nn.Module, args: Any, kwargs: dict[str, Any], output: Any
    ) -> None:
        self._returns_tuple = isinstance(output, tuple)
        states = (output[0] if self._returns_tuple else output)[0].to("cpu", copy=True)
        self._states[index].update(zip(self._get_path_ids(kwargs["forward_batch"]), states))

    def _skip_layer(self, hidden_states: Tensor, *_: Any, **__: Any) -> Any:
        return (hidden_states,) if self._returns_tuple else hidden_states

    def _load_states(
        self, index: int, hidden_states: Tensor, *_: Any, forward_batch: ForwardBatch, **__: Any
    ) -> Any:
        states = torch.stack([self._states[index][path] for path in self._get_path_ids(forward_batch)])
        return self._skip_layer(states[None].to(hidden_states.device))

    def _get_path_ids(self, forward_batch: ForwardBatch) -> list[int]:
        for node in forward_batch.rows:  # a parent is in an earlier row or step, unless it is the root
            parent_id = self._nodes.get(node.parent, -1) if node.parent else -1
            self._nodes[node] = self._paths.setdefault((parent_id, node.token), len(self._paths))
        return [self._nodes[node] for node in forward_batch.rows]
