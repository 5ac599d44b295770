"""Ops that treat each element alone. They go by tiles, so their tensors need not fit."""

from __future__ import annotations

import functools
from typing import Any

import torch

from ._buffer import OVERWRITE, READ, UPDATE, Place, put, zeros
from ._loading import is_loading
from ._pool import Pool
from ._run import (
    Arguments,
    Keywords,
    call,
    catch_up,
    compute,
    mapped,
    mutate,
    tensors_in,
    written_arguments,
    written_by,
)
from ._steps import in_backward
from ._tensor import Op, Stored, wrap
from ._tiles import cuts

aten = torch.ops.aten

# Tiles are contiguous, and some other ops choose their kernel or their result's strides by that.
_FOR_ANY_STRIDES = {
    *("add", "sub", "mul", "div", "addcmul", "addcdiv", "lerp", "sqrt", "rsqrt", "reciprocal"),
    *(
        "neg",
        "abs",
        "sign",
        "maximum",
        "minimum",
        "clamp",
        "clamp_min",
        "clamp_max",
        "copy",
        "zero",
    ),
}


def _same_layout(tensors: list[torch.Tensor], model: Place) -> bool:
    return model.is_dense() and all(
        each.dim() == 0 or (each.shape == model.shape and model.has_strides(each.stride()))
        for each in tensors
    )


def _in_step(tensors: list[torch.Tensor], written: list[torch.Tensor]) -> bool:
    """Whether tile n of what is written is no other tile of any operand."""
    starts = {}
    for each in written:
        if each.dim() == 0:
            return False
        if isinstance(each, Stored):
            starts[each._place.buffer] = each._place.offset, each.dtype
    return all(
        starts.get(each._place.buffer, own := (each._place.offset, each.dtype)) == own
        and (each.dim() > 0 or each._place.buffer not in starts)
        for each in tensors_in(tensors)
    )


def _run_tile(
    func: Op, args: Arguments, kwargs: Keywords, modes: dict[Any, int], begin: int, end: int
) -> Any:
    leases: dict[Any, torch.Tensor] = {}

    def tile(tensor: torch.Tensor) -> torch.Tensor:
        if not isinstance(tensor, Stored):
            offset = int(tensor.storage_offset()) + begin
            return tensor.as_strided((end - begin,), (1,), offset) if tensor.dim() else tensor
        place = tensor._place
        if not place.shape:
            return place.lease()
        key = place.buffer, place.offset, place.dtype
        if key not in leases:
            leases[key] = place.elements(begin, end).lease(modes.get(place.buffer, READ))
        return leases[key]

    try:
        out = call(func, args, kwargs, tile, torch.Tensor)
        return None if func._schema.is_mutable else out
    finally:
        leases.clear()


@functools.cache
def _with_out(func: Op) -> Op | None:
    """The same op, with `out=` in place of its one result."""

    def inputs(op: Op) -> list[tuple[str, str]]:
        return [(each.name, str(each.type)) for each in op._schema.arguments]

    packet = func.overloadpacket
    twins = (getattr(packet, name) for name in packet.overloads())
    return next((op for op in twins if inputs(op) == [*inputs(func), ("out", "Tensor")]), None)


def _by_tiles(func: Op, args: Arguments, kwargs: Keywords, model: Place) -> Any:
    catch_up(args)
    pool = model.buffer.pool
    modes = {each._place.buffer: UPDATE for each in written_by(func, args, kwargs)}
    for buffer in modes:
        buffer.prepare_write()
    chunked = not pool.on_cuda and not func.name().startswith("aten::_fused_")
    tiles = (
        cuts(model.numel, pool.tile_elements, chunked) if model.is_large() else [(0, model.numel)]
    )
    if func._schema.is_mutable:
        for tile in tiles:
            _run_tile(func, args, kwargs, modes, *tile)
        written = written_by(func, args, kwargs, torch.Tensor) if func._schema.returns else [None]
        return written[0] if len(written) == 1 else tuple(written)

    empty = _run_tile(func, args, kwargs, modes, 0, 0)  # It tells the results' types.
    form = mapped(lambda out: _result_like(func, model, out.dtype), empty, torch.Tensor)
    results = tensors_in([form], torch.Tensor)
    if (with_out := _with_out(func)) is not None:  # No tile then passes through the heap.
        modes = {each._place.buffer: OVERWRITE for each in tensors_in(results)}
        for tile in tiles:
            _run_tile(with_out, args, {**kwargs, "out": form}, modes, *tile)
        return form
    for begin, end in tiles:
        outs = _run_tile(func, args, kwargs, modes, begin, end)
        pool.heap.note_temporary((end - begin) * model.dtype.itemsize)
        for result, out in zip(results, tensors_in([outs], torch.Tensor)):
            if isinstance(result, Stored):
                result._place.elements(begin, end).lease(OVERWRITE).copy_(out)
            else:
                result.as_strided((end - begin,), (1,), begin).copy_(out)
    return form


def stores_result(func: Op, pool: Pool) -> bool:
    """Outside a forward pass, what has a weight's shape is made for every weight: an optimizer's
    temporaries, a penalty's terms, and gradients and their sums."""
    if in_backward():  # With gradients enabled, it may be a forward pass that runs again.
        return pool.can_swap and (func is aten.add.Tensor or not torch.is_grad_enabled())
    return pool.can_swap and not pool.steps.local.in_call and not is_loading()


def _result_name(model: Place) -> str:
    """Plans know a result by its name, which is the same in every step."""
    return f"temporary of {model.numel}"


def _result_like(func: Op, model: Place, dtype: torch.dtype) -> torch.Tensor:
    pool = model.buffer.pool
    if stores_result(func, pool):
        return wrap(zeros(pool, _result_name(model), dtype, model.shape, model.stride))
    return torch.empty_strided(model.shape, model.stride, dtype=dtype, device=pool.device)


def _can_tile(func: Op, args: Arguments, kwargs: Keywords, model: Place) -> bool:
    name = func.overloadpacket.__name__.removeprefix("_foreach_").removesuffix("_")
    tensors = tensors_in([*args, *kwargs.values()], torch.Tensor)
    return (
        (model.is_contiguous() or name in _FOR_ANY_STRIDES or name.startswith("_fused_"))
        and all(tensor.layout == torch.strided and not tensor.is_nested for tensor in tensors)
        and _same_layout(tensors, model)
        and _in_step(tensors, written_by(func, args, kwargs, torch.Tensor))
    )


def kept_like(model: Place, result: torch.Tensor) -> torch.Tensor:
    pool = model.buffer.pool
    if pool.can_take(result) and result.shape == model.shape and model.numel > 1:
        return wrap(put(pool, _result_name(model), result))
    return result


def elementwise(func: Op, args: Arguments, kwargs: Keywords) -> Any:
    whole = mutate if written_arguments(func) else compute
    for each in args[0] if type(args[0]) is list else args:
        if not isinstance(each, Stored):
            continue
        place = each._place
        if place.end - place.begin >= place.buffer.pool.least_kept_bytes:
            stores = whole is compute and stores_result(func, place.buffer.pool)
            if (stores or place.is_large()) and _can_tile(func, args, kwargs, place):
                return _by_tiles(func, args, kwargs, place)
            if stores:
                out = compute(func, args, kwargs)
                return mapped(functools.partial(kept_like, place), out, torch.Tensor)
    return whole(func, args, kwargs)


def overwrite(func: Op, args: Arguments, kwargs: Keywords) -> Any:
    """copy_, fill_ and zero_, which need not fetch what they replace."""
    target, source, *_ = (*args, 0)
    if not isinstance(target, Stored):
        if target.shape != source.shape or target.layout != torch.strided or target.is_meta:
            return mutate(func, args, kwargs)
        return source._place.read_into(target, True)
    place = target._place
    if not isinstance(source, torch.Tensor):
        source = func._op(torch.empty((), dtype=place.dtype, device="cpu"), *args[1:])
    elif (
        source.shape != place.shape
        or source.layout != torch.strided
        or source.is_meta
        or (isinstance(source, Stored) and source._place.buffer is place.buffer)
    ):
        return mutate(func, args, kwargs)
    if not place.is_dense():
        return mutate(func, args, kwargs)
    place.buffer.prepare_write()
    if isinstance(source, Stored):
        origin = source._place
        if not origin.has_strides(place.stride):
            return mutate(func, args, kwargs)
        for tile in place.tiles():
            begin = tile.offset - place.offset
            tile.replace(origin.elements(begin, begin + tile.numel).lease())
    else:
        place.write(source.expand(place.shape))
    return target


def equal(func: Op, args: Arguments, kwargs: Keywords) -> Any:
    """Loaders ask this of tied weights."""
    if not all(isinstance(each, Stored) and each.dim() for each in args):
        return compute(func, args, kwargs)
    a, b = (each._place for each in args)
    if not _same_layout(list(args), a):
        return compute(func, args, kwargs)
    if is_loading() and (a.buffer, a.offset, a.dtype) == (b.buffer, b.offset, b.dtype):
        return True
    return all(
        func._op(a.elements(*cut).lease(), b.elements(*cut).lease())
        for cut in cuts(a.numel, a.buffer.pool.tile_elements)
    )
