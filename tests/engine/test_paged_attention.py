"""The Triton kernel equals block attention. Without a GPU it runs in Triton's interpreter."""

import random
from array import array

import pytest
import torch

from unbluff.engine.block_attention import BlockAttention
from unbluff.engine.paged_attention import PagedAttention
from unbluff.engine.tensors import Segment, pad_with_last

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
pytest.importorskip("triton")


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize(
    ("head_count", "key_dim", "value_dim", "window", "softcap"),
    [(2, 16, 16, None, None), (6, 12, 20, 7, None), (12, 256, 256, None, 2.0)],
)
def test_paged_attention_equals_block_attention(static, head_count, key_dim, value_dim, window, softcap):
    torch.manual_seed(0)
    shapes = [(1, 1), (70, 19), (90, 1), (6, 5)]  # path length and row count
    segments = [Segment(array("i", random.Random(n).sample(range(100), n)), count) for n, count in shapes]
    positions = [position for length, count in shapes for position in range(length - count, length)]
    positions = torch.from_numpy(pad_with_last(positions, 32 if static else len(positions))).to(DEVICE)
    query = torch.randn(1, len(positions), head_count, key_dim, device=DEVICE).transpose(1, 2)
    kv_cache = torch.randn(100, 2, key_dim + value_dim, device=DEVICE)
    arguments = (query, kv_cache, kv_cache, key_dim**-0.5, window, softcap)
    expected = BlockAttention(segments, positions, positions, 100, static).compute_attention(*arguments)
    actual = PagedAttention(segments, positions, static).compute_attention(*arguments)
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-4)
