"""The inputs of one forward pass, which are passed through the model to its attention function."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from unbluff.engine.block_attention import BlockAttention
from unbluff.engine.paged_attention import PagedAttention
from unbluff.engine.prefix_cache import Branch, Node, PrefixCache
from unbluff.engine.tensors import Segment, copy_to_device, pad_with_last, round_up_to_power_of_two

_MAX_STATIC_ROWS = 512  # in larger steps the GPU is slower than the host that launches its kernels
_MAX_STATIC_PAIRS = 2**21  # query-key pairs of a static `BlockAttention`


@dataclass
class Trace:
    """What the attention function and the layer hook record while the model runs."""

    layer: int = 0
    windows: list[int | None] = field(default_factory=list)
    exits: dict[int, Tensor] = field(default_factory=dict)  # (reads, width) each
    heads: list[Tensor] = field(default_factory=list)  # per layer (reads, heads, head_dim), unsteered


class ForwardBatch:
    is_finite: Tensor  # (rows,) whether the final state has no NaN or infinity. Set by the forward pass

    def __init__(self, prefix_cache: PrefixCache, device: torch.device) -> None:
        self.prefix_cache, self.device = prefix_cache, device
        self.rows: dict[Node, int] = {}
        self.reads: list[int] = []  # the rows whose outputs are returned
        self.requested_exits: set[int] = set()
        self.return_heads = False
        self.trace = Trace()
        self._positions: list[int] = []
        self._segments: list[Segment] = []

    def add_rows(self, branch: Branch, positions: Iterable[int]) -> None:
        """Add these tokens of the branch, except those that another branch has added already."""
        rows, nodes, first_row, last = self.rows, branch.nodes, len(self.rows), 0
        for position in positions:
            if (node := nodes[position]) not in rows:
                rows[node] = len(rows)
                self._positions.append(last := position)
        if len(rows) > first_row:
            self._segments.append(Segment(branch.slots[: last + 1], len(rows) - first_row))

    def add_reads(self, branch: Branch, positions: range) -> None:
        self.add_rows(branch, positions)
        for position in positions:
            self.reads.append(self.rows[branch.nodes[position]])

    def can_be_static(self, paged: bool) -> bool:
        if len(self.rows) > _MAX_STATIC_ROWS:
            return False
        max_keys = min(
            self.prefix_cache.active_token_count, sum(len(segment.path) for segment in self._segments)
        )
        return paged or len(self.rows) * max_keys <= _MAX_STATIC_PAIRS

    def build_inputs(self, dtype: torch.dtype, paged: bool, static: bool) -> None:
        """Convert the plan to tensors. `static` pads them to one of a few shapes, as a CUDA graph requires."""
        row_count, read_count = len(self.rows), len(self.reads)
        vectors = {
            id(node.steering_vector): node.steering_vector
            for node in self.rows
            if node.steering_vector is not None
        }
        vector_count = len(vectors) + 1
        if static:
            row_count = min(round_up_to_power_of_two(row_count, 16), row_count + -row_count % 64)
            read_count = round_up_to_power_of_two(read_count, row_count)
            vector_count = round_up_to_power_of_two(vector_count, 8)
        vector_indices = {key: index for index, key in enumerate(vectors, 1)}
        columns = [
            [node.token for node in self.rows],
            self._positions,
            [node.slot for node in self.rows],
            [vector_indices.get(id(node.steering_vector), 0) for node in self.rows] if vectors else [],
        ]
        padded = [
            *(pad_with_last(column, row_count) for column in columns),
            pad_with_last(self.reads, read_count),
        ]
        self._indices = copy_to_device(np.concatenate(padded), self.device)
        self.tokens, self.positions, self.slots, self.steering_indices, self.read_rows = self._indices.split(
            list(map(len, padded))
        )
        on_device = [vector.to(self.device, dtype) for vector in vectors.values()]
        self.head_steering_vectors, self.residual_steering_vectors = (
            _stack_steering_vectors(on_device, ndim, vector_count) for ndim in (3, 2)
        )
        self.attention = (
            PagedAttention(self._segments, self.positions, static)
            if paged
            else BlockAttention(
                self._segments, self.positions, self.slots, self.prefix_cache.slot_count, static
            )
        )

    @property
    def inputs(self) -> list[Tensor]:
        """Every tensor that the model reads."""
        vectors = [
            table
            for table in (self.head_steering_vectors, self.residual_steering_vectors)
            if table is not None
        ]
        return [self._indices, *vectors, *self.attention.inputs]


def _stack_steering_vectors(vectors: list[Tensor], ndim: int, count: int) -> Tensor | None:
    """A (layers, count, ...) table of the vectors with `ndim` dimensions, from index 1 on. The rest is zero."""
    zero = next((torch.zeros_like(vector) for vector in vectors if vector.ndim == ndim), None)
    if zero is None:
        return None
    columns = [zero, *(vector if vector.ndim == ndim else zero for vector in vectors)]
    return torch.stack(columns + [zero] * (count - len(columns)), 1)
