"""Interpolation between two weight tensors. Each blend computes one coefficient per tensor."""

from typing import Literal

import torch
from torch import Tensor

Blend = Literal["slerp", "slerp_rows", "lerp", "bcerp", "bcerp_sphere", "duplicate", "duplicate_upper"]
_PARALLEL_COSINE = 0.9995  # above this cosine, SLERP is numerically unstable and approximately equals LERP
_MIN_NORM = 1e-12


def interpolate_weights(a: Tensor, b: Tensor, ratio: float, blend: Blend) -> Tensor:
    """Return a new tensor that equals `a` at ratio 0 and `b` at ratio 1."""
    shape = (-1, a.shape[-1]) if blend == "slerp_rows" and a.ndim else (1, -1)
    x, y = a.reshape(shape).float(), b.reshape(shape).to(a.device, torch.float32)
    p: Tensor | float
    q: Tensor | float
    if blend in ("slerp", "slerp_rows"):
        p, q = _compute_slerp_coefficients(x, y, ratio)
    elif blend in ("bcerp", "bcerp_sphere"):
        # A quadratic Bezier curve whose control point is `control_scale * (x + y)`.
        control_scale = _compute_control_point_scale(x, y) if blend == "bcerp_sphere" else 0.5
        control_weight = 2 * ratio * (1 - ratio) * control_scale
        p, q = (1 - ratio) ** 2 + control_weight, ratio**2 + control_weight
    else:
        p, q = {"lerp": (1 - ratio, ratio), "duplicate": (1, 0), "duplicate_upper": (0, 1)}[blend]
    return (p * x).add_(q * y).reshape(a.shape).to(a.dtype)


def _compute_slerp_coefficients(x: Tensor, y: Tensor, ratio: float) -> tuple[Tensor, Tensor]:
    norm_x, norm_y = _compute_row_dot_products(x, x).sqrt(), _compute_row_dot_products(y, y).sqrt()
    cosine = _compute_row_dot_products(x, y) / (norm_x * norm_y)
    is_parallel = (cosine.abs() > _PARALLEL_COSINE) | (torch.minimum(norm_x, norm_y) < _MIN_NORM)
    angle = cosine.clamp(-1, 1).arccos()
    p, q = (torch.where(is_parallel, t, (t * angle).sin() / angle.sin()).to(x) for t in (1 - ratio, ratio))
    return p, q


def _compute_control_point_scale(x: Tensor, y: Tensor) -> float:
    """Return the factor that scales `x + y` to the mean of their norms, or 0.5 if the sum is zero."""
    norm_x, norm_y, norm_sum = (float(_compute_row_dot_products(z, z).sqrt()) for z in (x, y, x + y))
    return (norm_x + norm_y) / (2 * norm_sum) if norm_sum >= _MIN_NORM else 0.5


def _compute_row_dot_products(x: Tensor, y: Tensor) -> Tensor:
    return (x * y).cpu().sum(-1, keepdim=True, dtype=torch.float64)  # not every device has float64
