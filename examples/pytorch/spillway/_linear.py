"""A short cut for the commonest op: one trip into Python for a linear layer, in place of two."""

from __future__ import annotations

import traceback
from typing import Any

import torch
from torch import nn

from ._tensor import Stored, never_compiled

_linear = nn.functional.linear
_is_autocasting = torch._C._is_any_autocast_enabled


class LinearWeight(Stored):
    def detach(self) -> torch.Tensor:
        """nn.Parameter(weight) insists on the same type."""
        detached = super().detach()
        detached.__class__ = LinearWeight
        return detached

    @classmethod
    @never_compiled
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is _linear and len(args) == 3 and not torch.is_grad_enabled():
            x, weight, bias = args
            # Autocast caches a weight's cast, which decides how later gradients are summed.
            is_simple = type(x) is torch.Tensor and not (x.is_nested or _is_autocasting())
            if is_simple and type(weight) is cls:
                stride = x.stride()
                # matmul treats other inputs by whether the weight requires a gradient.
                if len(stride) == 2 or (len(stride) == 3 and stride[0] == stride[1] * x.size(1)):
                    try:
                        if isinstance(bias, Stored):
                            return _linear(
                                x, bias=bias._place.lease(), weight=weight._place.lease()
                            )
                        return _linear(x, weight._place.lease(), bias)
                    except BaseException as error:
                        traceback.clear_frames(error.__traceback__)
                        raise
        if not all(each is torch.Tensor or issubclass(each, Stored) for each in types):
            return NotImplemented
        return torch._C._disabled_torch_function_impl(func, types, args, kwargs or {})


def mark_linear_weights(root: nn.Module) -> None:
    """PyTorch's own attention layers leave their fused path if a weight has __torch_function__."""
    fused = nn.MultiheadAttention, nn.TransformerEncoderLayer
    spared = {
        id(p) for each in root.modules() if isinstance(each, fused) for p in each.parameters()
    }
    for module in root.modules():
        weight = module._parameters.get("weight")
        if isinstance(module, nn.Linear) and isinstance(weight, Stored):
            weight.__class__ = Stored if id(weight) in spared else LinearWeight
