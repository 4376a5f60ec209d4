"""Attention on any device, and with gradients: neighbouring rows attend in one call to the union of their paths."""

from collections.abc import Sequence
from itertools import accumulate
from math import inf

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from unbluff.engine.tensors import Segment, copy_to_device, pad_with_last, round_up_to_power_of_two

_CPU_WASTE, _GPU_WASTE = 2**13, 2**17  # masked query-key pairs that cost as much as one attention call
_GPU_KEY_ALIGNMENT = 16  # otherwise the fused kernel copies the mask in every layer
_MIN_STATIC_KEYS = 256
_OFF_PATH = 2**30  # a key position that is greater than that of any row

type Group = tuple[Sequence[Segment], np.ndarray]  # and the union of the slots on their paths


class BlockAttention:
    """`static` makes one block, padded to a reusable shape."""

    def __init__(
        self,
        segments: Sequence[Segment],
        positions: Tensor,
        slots: Tensor,
        slot_count: int,
        static: bool = False,
    ) -> None:
        self._slots = slots
        self._masks: dict[tuple[object, ...], Tensor] = {}  # most layers share one
        if static:
            (group,) = _group_segments(segments, slot_count, inf)
            self.blocks = [Block(group, positions, round_up_to_power_of_two(len(group[1]), _MIN_STATIC_KEYS))]
        else:
            max_waste, alignment = (_CPU_WASTE, 1) if positions.is_cpu else (_GPU_WASTE, _GPU_KEY_ALIGNMENT)
            groups = _group_segments(segments, slot_count, max_waste)
            ends = [0, *accumulate(sum(segment.row_count for segment in group) for group, _ in groups)]
            self.blocks = [
                Block(group, positions[start:end], len(group[1]) + -len(group[1]) % alignment)
                for group, start, end in zip(groups, ends, ends[1:])
            ]
        self.inputs = [tensor for block in self.blocks for tensor in (block.slots, block.key_positions)]
        self._is_static = static

    def compute_attention(
        self,
        query: Tensor,
        kv_cache: Tensor,
        new_states: Tensor,
        scale: float,
        window: int | None,
        softcap: float | None,
    ) -> Tensor:
        # With few rows the time goes into calling operators, so their number is kept low.
        head_count, key_dim, kv_head_count = query.shape[1], query.shape[3], kv_cache.shape[1]
        sizes = [block.size for block in self.blocks]
        outputs = []
        for block, q in zip(self.blocks, query.split_with_sizes(sizes, 2) if sizes[1:] else [query]):
            # The query heads of one key head are stacked as more rows, so keys are never repeated.
            q = q.reshape(1, kv_head_count, -1, key_dim)
            states = self._gather_states(block, kv_cache, new_states)
            k, v = states.split_with_sizes([key_dim, kv_cache.shape[2] - key_dim], -1)
            # A graph must record the mask's computation, and not the result of the warm-up run.
            is_recording = self._is_static and q.is_cuda and torch.cuda.is_current_stream_capturing()
            mask_key = (block, window, head_count // kv_head_count, q.dtype, q.device, is_recording)
            if (mask := self._masks.get(mask_key)) is None:
                mask = self._masks[mask_key] = block.build_mask(window, head_count // kv_head_count, q)
            if softcap:
                scores = softcap * torch.tanh(q @ k.mT * (scale / softcap))
                mixed = (scores + mask).softmax(-1, dtype=torch.float32).to(v.dtype) @ v
            else:
                mixed = scaled_dot_product_attention(q, k, v, mask, scale=scale)
            outputs.append(mixed.reshape(1, head_count, block.size, -1).transpose(1, 2))
        return torch.cat(outputs, 1) if outputs[1:] else outputs[0].contiguous()

    def _gather_states(self, block: "Block", kv_cache: Tensor, new_states: Tensor) -> Tensor:
        """A block's keys and values, as (1, kv_heads, slots, width)."""
        slots = block.slots.to(kv_cache.device)
        states = kv_cache.index_select(0, slots)
        if new_states.requires_grad:  # the cache holds no autograd graph
            columns, rows = (slots[:, None] == self._slots.to(slots.device)).nonzero(as_tuple=True)
            states = states.index_copy(0, columns, new_states[rows])
        return states.transpose(0, 1)[None]


class Block:
    """A group as tensors, with a row for each of `positions` and `key_count` columns. Both may be padded."""

    def __init__(self, group: Group, positions: Tensor, key_count: int) -> None:
        segments, slots = group
        self.size, self._positions = len(positions), positions
        columns = np.empty(slots[-1] + 1, int)
        columns[slots] = np.arange(len(slots))
        table = np.full((len(segments), key_count), _OFF_PATH, np.int32)  # each key's position on each path
        indices = np.arange(key_count, dtype=np.int32)
        for row, (path, _) in zip(table, segments):
            row[columns[np.asarray(path)]] = indices[: len(path)]
        segment_of_row = np.repeat(np.arange(len(segments)), [segment.row_count for segment in segments])
        self.slots, row_indices, key_positions = (
            copy_to_device(values, positions.device)
            for values in (pad_with_last(slots, key_count), pad_with_last(segment_of_row, self.size), table)
        )
        self.key_positions = key_positions[row_indices]  # (size, key_count)

    def build_mask(self, window: int | None, group_size: int, query: Tensor) -> Tensor:
        """The additive (group_size * size, key_count) mask, in the dtype and on the device of `query`."""
        masked = self.key_positions > self._positions[:, None]
        if window:
            masked |= self.key_positions <= self._positions[:, None] - window
        mask = query.new_zeros(masked.shape).masked_fill_(masked.to(query.device), -torch.inf)
        return mask.repeat(group_size, 1)


def _group_segments(segments: Sequence[Segment], slot_count: int, max_waste: float) -> list[Group]:
    """A group grows until it has `max_waste` masked query-key pairs, so attention is linear in the batch size."""
    groups: list[Group] = []
    is_used = np.zeros(slot_count, bool)
    start = row_count = key_count = useful_pairs = 0
    for index, segment in enumerate(segments):
        path, count = np.asarray(segment.path, int), segment.row_count
        row_count, useful_pairs = row_count + count, useful_pairs + count * len(path)
        key_count += len(path) - int(np.count_nonzero(is_used[path]))
        if row_count * key_count - useful_pairs > max_waste:
            groups.append((segments[start:index], is_used.nonzero()[0]))
            is_used.fill(False)
            start, row_count, key_count, useful_pairs = index, count, len(path), count * len(path)
        is_used[path] = True
    return [*groups, (segments[start:], is_used.nonzero()[0])]
