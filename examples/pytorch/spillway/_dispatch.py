"""Chooses how each kind of op runs on stored tensors."""

from __future__ import annotations

from typing import Any, NoReturn

import torch

from . import _copies, _rows, _views
from ._elementwise import elementwise, equal, overwrite
from ._errors import Unsupported
from ._lists import one_by_one
from ._run import compute, decompose, has_kernel, is_composite, mutate, written_arguments
from ._tensor import Handler, Op, Stored

aten = torch.ops.aten
_Key = torch._C.DispatchKey

_BY_NAME: dict[str, Handler] = {
    "aten::embedding": _rows.embedding,
    "aten::_embedding_bag": _rows.embedding_bag,
    "aten::_embedding_bag_forward_only": _rows.embedding_bag,
    "aten::embedding_renorm_": _rows.renorm,
    "aten::add_.Tensor": _rows.add_to,
    "aten::sparse_mask": _rows.sparse_mask,
    "aten::index.Tensor": _rows.index,
    "aten::index_select": _rows.index_select,
    "aten::_grouped_mm": _rows.grouped_mm,
    "aten::_to_copy": _copies.copy,
    "aten::clone": _copies.copy,
    "aten::cat": _copies.join,
    "aten::stack": _copies.join,
    "aten::equal": equal,
    "aten::masked_fill_.Scalar": elementwise,
    "aten::masked_fill_.Tensor": elementwise,
    "aten::copy_": overwrite,
    "aten::zero_": overwrite,
    "aten::fill_.Scalar": overwrite,
    "aten::set_.source_Tensor": _views.set_to,
    "aten::_unsafe_view": _views.view,
    "aten::unsafe_split.Tensor": _views.view,
    "aten::unsafe_split_with_sizes": _views.view,
    "aten::_has_compatible_shallow_copy_type": lambda _, args, __: all(
        isinstance(each, Stored) for each in args
    ),
}


def _refuse_collective(func: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> NoReturn:
    raise Unsupported(f"spillway: torch.distributed cannot send a stored tensor ({func})")


def _with_autocast(name: str, handler: Handler) -> Handler:
    """PyTorch turns autocast off for a subclass, but the ops inside einsum and its like need it."""
    keys = [key for key in (_Key.AutocastCPU, _Key.AutocastCUDA) if not has_kernel(name, key)]

    def run(func: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with torch._C._RestorePythonTLSSnapshot():  # type: ignore[attr-defined]
            excluded = torch._C._dispatch_tls_local_exclude_set()
        for key in keys:
            if not excluded.has(key):
                with torch._C._SetExcludeDispatchKeyGuard(key, False):
                    return handler(func, args, kwargs)
        return handler(func, args, kwargs)

    return run


def handler_for(func: Op) -> Handler:
    name: str = func.name()
    base = name.partition(".")[0]
    if name in _BY_NAME:
        return _BY_NAME[name]
    if "c10d" in func.namespace:
        return _refuse_collective
    if name == "aten::_trilinear":
        return _with_autocast("aten::bilinear", compute)
    if is_composite(func):
        return _with_autocast(name, decompose)
    if torch.Tag.inplace_view in func.tags:
        return _views.view_in_place
    if func.is_view:
        return _views.view
    if func.namespace == "aten" and (base.endswith("_like") or base.startswith("aten::new_")):
        return _copies.like
    if base.startswith(("aten::_foreach_", "aten::_amp_foreach_")) or (
        base.startswith("aten::_fused_") and str(func._schema.arguments[0].type) == "List[Tensor]"
    ):
        return one_by_one
    if torch.Tag.pointwise in func.tags and torch.Tag.nondeterministic_seeded not in func.tags:
        return elementwise
    return mutate if written_arguments(func) else compute
