"""Attention on CUDA: each row reads the cache along its own path, in one kernel launch for each layer."""

import warnings
from array import array
from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

from unbluff.engine.tensors import Segment, copy_to_device, round_up_to_power_of_two

_DECODE_TILE_ROWS, _PREFILL_TILE_ROWS = 4, 16
_MIN_SLOTS_PER_ROW = 1024  # of a static shape, so that a growing text seldom needs another graph
_NO_WINDOW = 2**30


class PagedAttention:
    """The rows of each segment are split into tiles that share a path. `static` pads to a reusable shape."""

    def __init__(self, segments: Sequence[Segment], positions: Tensor, static: bool = False) -> None:
        self._positions, row_count = positions, len(positions)
        is_decoding = static or row_count <= 2 * len(segments)
        self._tile_rows = _DECODE_TILE_ROWS if is_decoding else _PREFILL_TILE_ROWS
        paths, counts = zip(*segments)
        path_slots = np.frombuffer(bytearray().join(paths), np.int32)
        path_starts = np.cumsum([0, *map(len, paths)])
        row_starts = np.cumsum([0, *counts])
        row_starts[-1] = row_count  # padding rows repeat the last row
        segment_of_row = np.repeat(np.arange(len(segments)), np.diff(row_starts))
        (first_rows,) = np.nonzero((np.arange(row_count) - row_starts[segment_of_row]) % self._tile_rows == 0)
        tiles = np.stack(
            [path_starts[segment_of_row[first_rows]], first_rows, np.diff(first_rows, append=row_count)], 1
        )
        if static:
            capacity = round_up_to_power_of_two(len(path_slots), _MIN_SLOTS_PER_ROW * row_count)
            path_slots = np.concatenate([path_slots, np.zeros(capacity - len(path_slots), np.int32)])
            tiles = np.concatenate([tiles, np.zeros((row_count - len(tiles), 3), int)])
        self.inputs = [copy_to_device(values, positions.device) for values in (tiles, path_slots)]

    def compute_attention(
        self,
        query: Tensor,
        kv_cache: Tensor,
        new_states: Tensor,
        scale: float,
        window: int | None,
        softcap: float | None,
    ) -> Tensor:
        from unbluff.engine.paged_kernel import attend_tile

        _, head_count, row_count, key_dim = query.shape
        kv_head_count, value_dim = kv_cache.shape[1], kv_cache.shape[2] - key_dim
        query = query if query.stride(3) == 1 else query.contiguous()
        output = query.new_empty((1, row_count, head_count, value_dim))
        group_size = head_count // kv_head_count
        block_dim = round_up_to_power_of_two(max(key_dim, value_dim), 16)
        # Wide heads get smaller blocks, which fit in the shared memory of any GPU.
        max_block = min(64, max(16, 2**14 // (block_dim * query.itemsize)))
        block_queries = min(max_block, round_up_to_power_of_two(self._tile_rows * group_size, 16))
        tiles, path_slots = self.inputs
        grid = (len(tiles), kv_head_count, -(-self._tile_rows * group_size // block_queries))
        with torch.cuda.device_of(query):
            attend_tile[grid](
                *(query, kv_cache, output, tiles, path_slots, self._positions),
                *(query.stride(1), query.stride(2), scale, window or _NO_WINDOW),
                SOFTCAP=softcap or 0.0,
                KV_HEADS=kv_head_count,
                GROUP_SIZE=group_size,
                KEY_DIM=key_dim,
                VALUE_DIM=value_dim,
                BLOCK_DIM=block_dim,
                BLOCK_QUERIES=block_queries,
                BLOCK_KEYS=max_block,
                num_stages=2,
            )
        return output


@cache
def supports_paged_attention(device: torch.device, dtype: torch.dtype) -> bool:
    """Triton is missing on some platforms, and some of its releases need a C compiler."""
    if device.type != "cuda":
        return False
    states = torch.ones((1, 1, 32), device=device, dtype=dtype)
    attention = PagedAttention([Segment(array("i", [0]), 1)], torch.zeros(1, dtype=torch.long, device=device))
    try:
        attention.compute_attention(states[None, ..., :16], states, states, 1.0, None, None)
    except Exception as error:
        warnings.warn(f"Triton cannot run on {device}, so attention is slower: {error}", stacklevel=1)
        return False
    return True
