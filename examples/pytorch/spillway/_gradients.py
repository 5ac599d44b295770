"""Keeps gradients in the store, and has the large ones computed there.

In PyTorch's own memory they would lie outside the budget, on pages that are new in every step.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from typing import Any, cast

import torch

from ._buffer import OVERWRITE, Buffer, allocate, put, zeros
from ._errors import OverBudget
from ._recipe import RowsAmongZeros
from ._run import Arguments, Keywords, call
from ._tensor import Op, Stored, never_compiled, wrap
from ._waiting import LONGEST_CHAIN, can_store_gradient, weight_behind

aten = torch.ops.aten

# Autograd's nodes that make a weight's gradient from a saved tensor, with their inputs that may be
# that weight.
_MAKERS = {"MmBackward0": (0, 1), "AddmmBackward0": (1, 2), "EmbeddingBackward0": (0,)}


@torch.utils.hooks.unserializable_hook  # type: ignore[untyped-decorator]
@never_compiled
def _take_gradient(parameter: torch.Tensor) -> None:
    """Later gradients are added to the stored one by PyTorch itself."""
    gradient = parameter.grad
    if isinstance(parameter, Stored) and gradient is not None:
        buffer = parameter._place.buffer
        pool = buffer.pool
        pool.steps.local.idle_calls = 0
        if pool.can_swap and isinstance(gradient, Stored):
            gradient._place.buffer.settle(record=True)
        elif pool.can_swap and can_store_gradient(pool, gradient):
            parameter.grad = wrap(put(pool, f"{buffer.name}.grad", gradient))
        else:
            pool.heap.note_temporary(buffer.nbytes)


def store_gradients_of(parameter: Stored) -> None:
    hooks = parameter._post_accumulate_grad_hooks or {}
    can_train = parameter.is_floating_point() or parameter.is_complex()
    if can_train and not parameter.is_inference() and _take_gradient not in hooks.values():
        requires_grad, parameter.requires_grad = parameter.requires_grad, True  # It may thaw.
        parameter.register_post_accumulate_grad_hook(_take_gradient)  # type: ignore[no-untyped-call]
        parameter.requires_grad = requires_grad


def _product(weight: Buffer, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    shape = left.shape[0], right.shape[1]
    place = zeros(weight.pool, f"{weight.name}.grad", left.dtype, shape, (shape[1], 1))
    try:
        torch.mm(left, right, out=place.lease(OVERWRITE))
    except OverBudget:
        return torch.mm(left, right)
    return wrap(place)


def _of_rows(
    weight: Buffer, gradient: torch.Tensor, indices: torch.Tensor, size: int, pad: int, scale: bool
) -> torch.Tensor:
    """An embedding's gradient, from that of a table of only the rows in use."""
    used, inverse = torch.unique(indices, return_inverse=True)
    rows = used.tolist()
    pad = rows.index(pad) if pad in rows else -1
    values = aten.embedding_dense_backward(gradient, inverse, len(rows), pad, scale)
    width = values.shape[1]
    place = allocate(weight.pool, f"{weight.name}.grad", values.dtype, (size, width), (width, 1))
    place.buffer.recipe = RowsAmongZeros(rows, values)
    return wrap(place)


_DIRECT: dict[Op, Any] = {
    aten.mm.default: _product,
    aten.embedding_dense_backward.default: _of_rows,
}


class _Factor(torch.Tensor):
    """A saved tensor, while autograd makes a weight's gradient from it. It brings that op here."""

    tensor: torch.Tensor
    weight: Buffer
    __torch_function__: Any = torch._C._disabled_torch_function_impl

    def __new__(cls, tensor: torch.Tensor, weight: Buffer) -> Any:
        factor = torch.Tensor._make_wrapper_subclass(
            cls, tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device
        )
        factor.tensor, factor.weight = tensor, weight
        return factor

    @classmethod
    @never_compiled
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Op, types: Any, args: Arguments = (), kwargs: Keywords | None = None
    ) -> Any:
        if func is aten.detach.default or func is aten.t.default:
            return _Factor(func._op(args[0].tensor), args[0].weight)
        if func in _DIRECT and len(types) == 1:
            weight = next(each.weight for each in args if type(each) is _Factor)
            return _DIRECT[func](weight, *(a.tensor if type(a) is _Factor else a for a in args))
        return call(func, args, kwargs or {}, lambda factor: factor.tensor, _Factor)


@functools.lru_cache(maxsize=16)
def _looks_in(backward_pass: int) -> Iterator[int]:
    return itertools.count()


def towards_store(saved: torch.Tensor) -> torch.Tensor:
    """What to give autograd for a plain tensor that it has saved, and now asks for."""
    if next(_looks_in(torch._C._current_graph_task_id())) >= LONGEST_CHAIN:
        return saved
    node = torch._C._current_autograd_node()
    if node is None or saved.is_complex() or not saved.numel():
        return saved
    for position in _MAKERS.get(type(node).__name__, ()):
        weight = weight_behind(node.next_functions[position][0])
        if weight is not None and weight.pool.can_take(saved):
            return cast(torch.Tensor, _Factor(saved, weight))
    return saved
