"""Padding a step's index arrays and copying them to the device."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class Segment(NamedTuple):
    """Consecutive rows of a step that belong to one branch."""

    path: array  # the int32 cache slots of the branch's tokens, up to the last of these rows
    row_count: int


def pad_with_last(values: Sequence[int] | np.ndarray, length: int) -> np.ndarray:
    """Repeat the last value up to `length`. A repeated row recomputes the same result, so it has no effect."""
    padded = np.full(length, values[-1] if len(values) else 0)
    padded[: len(values)] = values
    return padded


def round_up_to_power_of_two(count: int, minimum: int = 1) -> int:
    return max(minimum, 1 << (count - 1).bit_length())


def copy_to_device(values: np.ndarray, device: torch.device) -> Tensor:
    """On CUDA, the copy does not wait for the kernels that are queued."""
    tensor = torch.from_numpy(values)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)
