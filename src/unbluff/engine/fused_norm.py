"""Replacing a model's RMS norms, which launch about eight kernels each, with torch's fused one."""

from typing import Any

import torch
from torch import nn
from torch.func import functional_call


def fuse_rms_norms(network: nn.Module) -> None:
    """Replace, in place, each norm that equals `nn.RMSNorm` on a random input. The weights stay shared."""
    is_equivalent: dict[type, bool] = {}
    module: Any
    for name, module in list(network.named_modules()):
        has_hooks = module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module)
        if has_hooks or not hasattr(module, "variance_epsilon") or list(module.state_dict()) != ["weight"]:
            continue
        if not type(module).__name__.endswith("RMSNorm") or module.weight.dtype != network.dtype:
            continue
        fused = nn.RMSNorm(module.weight.shape, module.variance_epsilon, device="meta")
        fused.weight = module.weight
        if type(module) not in is_equivalent:
            is_equivalent[type(module)] = _have_equal_outputs(module, fused)
        if is_equivalent[type(module)]:
            network.set_submodule(name, fused)


def _have_equal_outputs(module: nn.Module, fused: nn.RMSNorm) -> bool:
    weight, x = torch.randn(
        2, *fused.normalized_shape, generator=torch.Generator().manual_seed(0), device="cpu"
    )
    expected, actual = (functional_call(norm, {"weight": weight}, x[None] + 1) for norm in (module, fused))
    return torch.allclose(expected, actual, atol=1e-5)
