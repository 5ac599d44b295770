"""Ops that make a new tensor from a stored one, and need not read it now."""

from __future__ import annotations

from typing import Any

import torch

from ._buffer import Place, zeros
from ._recipe import copy_of, joined
from ._run import Arguments, Keywords, compute, mapped, mutate, tensors_in
from ._tensor import Op, Stored, wrap

aten = torch.ops.aten


def _strides_like(place: Place, kwargs: Keywords) -> tuple[int, ...]:
    layout = kwargs.get("memory_format") or torch.preserve_format
    if layout == torch.preserve_format and place.is_dense():
        return place.stride
    return torch.empty_like(place.meta(), memory_format=layout).stride()


def _stays(place: Place, kwargs: Keywords) -> bool:
    device, own = kwargs.get("device"), place.buffer.pool.device
    return (
        (device is None or (device.type == own.type and device.index in (None, own.index)))
        and kwargs.get("layout") in (None, torch.strided)
        and not kwargs.get("pin_memory")
        and place.numel > 0
    )


def copy(func: Op, args: Arguments, kwargs: Keywords) -> Any:
    place = args[0]._place
    dtype, stride = kwargs.get("dtype") or place.dtype, _strides_like(place, kwargs)
    if _stays(place, kwargs):
        return wrap(copy_of(place, dtype, stride))
    if kwargs.get("layout") not in (None, torch.strided):
        return compute(func, args, kwargs)
    out = torch.empty_strided(
        place.shape,
        stride,
        dtype=dtype,
        device=kwargs.get("device") or place.buffer.pool.device,
        pin_memory=bool(kwargs.get("pin_memory")),
    )
    return out if out.is_meta else place.read_into(out)


def join(func: Op, args: Arguments, kwargs: Keywords) -> Any:
    tensors, dim = args[0], args[1] if len(args) > 1 else 0
    if all(isinstance(each, Stored) and each.numel() for each in tensors):
        parts = [each._place for each in tensors]
        stacks = func is aten.stack.default
        rank = len(parts[0].shape) + stacks
        if -rank <= dim < rank:
            dim %= rank
            if stacks:
                parts = [
                    p.like(
                        (*p.shape[:dim], 1, *p.shape[dim:]),
                        (*p.stride[:dim], 1, *p.stride[dim:]),
                        p.offset,
                    )
                    for p in parts
                ]
            kinds = {
                (p.buffer.pool, p.dtype, len(p.shape), p.shape[:dim], p.shape[dim + 1 :])
                for p in parts
            }
            # From 4 dims on, the result may be channels-last.
            if len(kinds) == 1 and (rank < 4 or all(p.is_contiguous() for p in parts)):
                return wrap(joined(parts, dim))
    return func._op(mapped(Stored.plain, tensors), *args[1:], **kwargs)


def like(func: Op, args: Arguments, kwargs: Keywords) -> Any:
    """Outside a model's passes, a tensor like a weight is an optimizer's state or an average."""
    if len(tensors_in([*args[1:], *kwargs.values()])) > 0:
        return mutate(func, args, kwargs)
    place = args[0]._place
    pool = place.buffer.pool
    fills = {aten.zeros_like.default: 0, aten.empty_like.default: 0, aten.ones_like.default: 1}
    value = args[1] if func is aten.full_like.default else fills.get(func)
    if value is None or not pool.can_swap or pool.steps.in_pass() or not _stays(place, kwargs):
        return func._op(place.blank(), *args[1:], **kwargs)
    name, dtype = f"{place.buffer.name}.state", kwargs.get("dtype") or place.dtype
    out = wrap(zeros(pool, name, dtype, place.shape, _strides_like(place, kwargs)))
    return out.fill_(value) if value != 0 or func is aten.full_like.default else out
