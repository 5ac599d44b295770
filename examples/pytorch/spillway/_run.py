"""Running an op on whole leases."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch

from ._buffer import UPDATE, Buffer, Place
from ._errors import OverBudget
from ._steps import in_backward
from ._tensor import Op, Stored

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]
_Key = torch._C.DispatchKey


def mapped(function: Callable[[Any], Any], value: Any, kind: type = Stored) -> Any:
    if isinstance(value, kind):
        return function(value)
    if type(value) is list or type(value) is tuple:
        return type(value)([mapped(function, each, kind) for each in value])
    return value


def tensors_in(values: Iterable[Any], kind: type = Stored) -> list[Any]:
    found: list[Any] = []
    mapped(found.append, list(values), kind)
    return found


def call(
    func: Op, args: Arguments, kwargs: Keywords, swap: Callable[[Any], Any], kind: type = Stored
) -> Any:
    """Calls an op with each tensor of that kind swapped for another."""
    if kwargs:
        kwargs = {name: mapped(swap, value, kind) for name, value in kwargs.items()}
    swapped = [
        swap(a) if isinstance(a, kind) else mapped(swap, a, kind) if type(a) is list else a
        for a in args
    ]
    return func._op(*swapped, **kwargs)


def decompose(func: Op, args: Arguments, kwargs: Keywords) -> Any:
    """Under inference_mode. Views are tracked as for a plain weight, since matmul asks."""
    if args and type(args[0]) is torch.Tensor and args[0].is_nested:  # It has kernels of its own.
        return compute(func, args, kwargs)
    with torch._C._SetExcludeDispatchKeyGuard(_Key.ADInplaceOrView, False):
        return func._op_dk(_Key.CompositeImplicitAutograd, *args, **kwargs)


def has_kernel(name: str, *keys: torch._C.DispatchKey) -> bool:
    return any(torch._C._dispatch_has_kernel_for_dispatch_key(name, key) for key in keys)


def is_composite(func: Op) -> bool:
    name, own = func.name(), (_Key.CPU, _Key.CUDA, _Key.CompositeExplicitAutograd)
    return has_kernel(name, _Key.CompositeImplicitAutograd) and not has_kernel(name, *own)


def _for_whole_op(error: OverBudget, func: Op, args: Arguments, kwargs: Keywords) -> OverBudget:
    """The store knows only of the leases so far."""
    places = [tensor._place.resolved() for tensor in tensors_in([*args, *kwargs.values()])]
    sizes = {
        (place.buffer, place.begin, place.end): window.footprint()
        for place in places
        if (window := place.window()) is not None
    }
    pool = places[0].buffer.pool
    needed = pool.native.budget_for(sum(sizes.values()))
    if pool.on_cuda or len(sizes) < 2 or needed <= pool.budget:
        return error
    return OverBudget(f"{func} needs a budget of {needed} bytes for all of its tensors: {error}")


def _read(tensor: Stored) -> torch.Tensor:
    return tensor._place.lease()


def catch_up(args: Arguments) -> None:
    """Updates that were put off run before the op takes any of the budget."""
    for each in args:
        if isinstance(each, Stored):
            each._place.buffer.catch_up()
        elif type(each) is list:
            catch_up(tuple(each))


def _note_temporaries(args: Arguments, out: Any) -> None:
    """A forward pass needs no note, since each activation gets one when it is stored."""
    for tensor in tensors_in(args)[:1]:
        pool = tensor._place.buffer.pool
        if in_backward():
            results = tensors_in([out], torch.Tensor)
            pool.heap.note_temporary(sum(each.numel() * each.itemsize for each in results))
        elif not pool.steps.local.in_call:
            pool.heap.note_temporary(tensor.nbytes)  # A penalty's kernel may need that much.


def compute(func: Op, args: Arguments, kwargs: Keywords) -> Any:
    catch_up(args)
    try:
        out = call(func, args, kwargs, _read)
    except OverBudget as error:
        raise _for_whole_op(error, func, args, kwargs) from None
    if in_backward() or torch.is_grad_enabled():
        _note_temporaries(args, out)
    return out


@functools.cache
def written_arguments(func: Op) -> list[tuple[int, str]]:
    """Batch norm writes its statistics without saying so."""
    return [
        (position, argument.name)
        for position, argument in enumerate(func._schema.arguments)
        if (argument.alias_info is not None and argument.alias_info.is_write)
        or (argument.name in ("running_mean", "running_var") and "backward" not in func.name())
    ]


def written_by(func: Op, args: Arguments, kwargs: Keywords, kind: type = Stored) -> list[Any]:
    # A fused optimizer writes the gradients only to unscale them.
    keeps_gradients = func.name().startswith("aten::_fused_") and kwargs.get("grad_scale") is None
    return tensors_in(
        (
            args[position] if position < len(args) else kwargs.get(name)
            for position, name in written_arguments(func)
            if not (keeps_gradients and name == "grads")
        ),
        kind,
    )


def mutate(func: Op, args: Arguments, kwargs: Keywords) -> Any:
    catch_up(args)
    sharers: dict[Buffer, list[Place]] = {}
    for tensor in written_by(func, args, kwargs):
        tensor._place.buffer.pool.heap.note_temporary(tensor.nbytes)  # It is written from some.
        tensor._place.buffer.prepare_write()
        sharers[tensor._place.buffer] = []
    for tensor in tensors_in([*args, *kwargs.values()]):
        if tensor._place.numel:
            sharers.get(tensor._place.buffer, []).append(tensor._place)
    spans: dict[Buffer, tuple[int, torch.Tensor]] = {}
    leased: list[tuple[torch.Tensor, Stored]] = []

    def lease(tensor: Stored) -> torch.Tensor:
        place = tensor._place
        places = sharers.get(place.buffer)
        if places is None:
            return place.lease()
        if len(places) < 2 or not place.numel or place.buffer.bytes is None:
            real = place.lease(UPDATE)
        else:  # A buffer has one writer, so they share a lease.
            if place.buffer not in spans:
                begin, end = min(p.begin for p in places), max(p.end for p in places)
                span = place.buffer.flat(torch.uint8).elements(begin, end)
                spans[place.buffer] = begin, span.lease(UPDATE)
            begin, memory = spans[place.buffer]
            flat = memory[: place.end - begin].view(place.dtype)
            skip = place.offset - begin // place.dtype.itemsize
            real = flat.as_strided(place.shape, place.stride, skip)
        leased.append((real, tensor))
        return real

    def restored(out: torch.Tensor) -> torch.Tensor:
        for real, tensor in leased:
            if real is out:
                if out.shape != tensor.shape:
                    raise RuntimeError(f"spillway: {func} cannot resize a stored tensor")
                return tensor
        return out

    try:
        return mapped(restored, call(func, args, kwargs, lease), torch.Tensor)
    except OverBudget as error:
        raise _for_whole_op(error, func, args, kwargs) from None
    finally:
        spans.clear()
        leased.clear()
