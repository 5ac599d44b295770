"""Ops over lists of parameters: those of foreach and fused optimizers."""

from __future__ import annotations

import functools
from typing import Any

import torch

from ._elementwise import elementwise, kept_like, stores_result
from ._run import Arguments, Keywords, mutate, tensors_in, written_by
from ._tensor import Op
from ._updates import Update, can_put_off

aten = torch.ops.aten


@functools.cache
def _is_elementwise(func: Op) -> bool:
    name = func.name().partition(".")[0].removeprefix("aten::")
    if name.startswith("_fused_") or name in ("_foreach_copy_", "_foreach_zero_"):
        return True
    single = getattr(aten, name.removeprefix("_foreach_").removesuffix("_"), None)
    return (
        name.startswith("_foreach_")
        and name != "_foreach_max"
        and single is not None
        and any(torch.Tag.pointwise in getattr(single, each).tags for each in single.overloads())
    )


def _fused_update(func: Op, args: Arguments, kwargs: Keywords) -> None:
    (Update if can_put_off(func, args, kwargs) else elementwise)(func, args, kwargs)


def one_by_one(func: Op, args: Arguments, kwargs: Keywords) -> Any:
    """Whole, it would lease the whole model at once."""
    count = len(next(each for each in args if type(each) in (list, tuple)))
    named = [(each.name, value) for each, value in zip(func._schema.arguments, args)]
    lists = {
        name
        for name, value in [*named, *kwargs.items()]
        if name == "scalars" or (type(value) in (list, tuple) and len(value) > 0)
    }
    if any(len(value) != count for name, value in [*named, *kwargs.items()] if name in lists):
        raise RuntimeError(f"{func}: its lists must have the same number of elements")
    run = elementwise if _is_elementwise(func) else mutate
    if func.name().startswith("aten::_fused_") and not func._schema.returns:
        run = _fused_update

    def one(i: int) -> Any:
        own = tuple(value[i : i + 1] if name in lists else value for name, value in named)
        out = run(func, own, {k: v[i : i + 1] if k in lists else v for k, v in kwargs.items()})
        stored = tensors_in(own) if type(out) is list else []
        if stored and stores_result(func, stored[0]._place.buffer.pool):  # Small ones add up too.
            return [kept_like(stored[0]._place, out[0])]
        return out

    if func.name().startswith("aten::_foreach_"):  # Autograd leaves this to their kernels.
        torch.autograd.graph.increment_version(written_by(func, args, kwargs, torch.Tensor))
    outs = [one(i) for i in range(count)]
    if type(outs[0]) is tuple:
        return tuple([each for part in parts for each in part] for parts in zip(*outs))
    return None if outs[0] is None else [out[0] for out in outs]
