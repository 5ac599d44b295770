"""Ops that use a few rows of a table, or a few experts, and read only those."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from ._buffer import READ, Place
from ._elementwise import elementwise
from ._run import Arguments, Keywords, compute, mapped, mutate
from ._tensor import Op, Stored

# Rows of this size are experts, which are worth caching.
_CACHED_ROW_BYTES = 64 << 10
_BAG_OF_MAXIMA = 2


def _fill_with_rows(table: Place, rows: list[int], out: torch.Tensor) -> None:
    table = table.resolved()
    buffer, row = table.buffer, out[0].numel()
    buffer.catch_up()
    recipe = buffer.recipe
    source = recipe.cast_from() if recipe is not None and recipe.dtype == table.dtype else None
    aligned = table.is_whole() and table.offset == 0 and table.shape[0] == buffer.rows
    if buffer.bytes is not None and aligned and out[0].nbytes < _CACHED_ROW_BYTES:
        to = torch._C._to_dlpack(out.view(len(rows), row).view(torch.uint8))
        buffer.bytes.gather_rows(rows, to, buffer.pool.stream())
    elif source is not None and aligned:
        out.copy_(_gather(source.like(table.shape, table.stride, source.offset), rows))
    else:
        parts = [table.narrow(0, each, each + 1) for each in rows]
        for part in parts:
            part.prefetch()
        for at, part in enumerate(parts):
            part.read_into(out[at : at + 1])


def _gather(table: Place, rows: list[int]) -> torch.Tensor:
    device = table.buffer.pool.device
    out = torch.empty((len(rows), *table.shape[1:]), dtype=table.dtype, device=device)
    if rows:
        _fill_with_rows(table, rows, out)
    return out


class _Compact(NamedTuple):
    """A plain table of the rows in use, the indices into that, and which rows those are."""

    table: torch.Tensor
    indices: torch.Tensor
    rows: torch.Tensor

    def put_back(self, target: Stored) -> Stored:
        place = target._place
        place.buffer.prepare_write()
        for at, row in enumerate(self.rows.tolist()):
            place.narrow(0, row, row + 1).write(self.table[at : at + 1], False)
        return target


def _compact(table: Any, indices: Any, wraps: bool = False) -> _Compact | None:
    if not (
        isinstance(table, Stored)
        and table.dim() > 0
        and table.numel() > 0
        and table.is_contiguous()
        and indices is not None
        and indices.dtype in (torch.int32, torch.int64)
    ):
        return None
    place, size = table._place, table.shape[0]
    if place.buffer.pool.steps.local.step is None:
        place.buffer.pool.steps.note_stray_access()
    indices = mapped(Stored.plain, indices)
    if wraps:
        indices = torch.where(indices < 0, indices + size, indices)
    unique, inverse = torch.unique(indices, return_inverse=True)
    rows = unique.tolist()
    if rows and (rows[0] < 0 or rows[-1] >= size):
        raise IndexError(f"index out of range in self: '{place.buffer.name}' has {size} rows")
    return _Compact(_gather(place, rows), torch.empty_like(indices).copy_(inverse), unique)


def embedding(func: Op, args: Arguments, kwargs: Keywords) -> Any:
    small = _compact(*args[:2])
    return compute(func, args, kwargs) if small is None else func._op(*small[:2])


def embedding_bag(func: Op, args: Arguments, kwargs: Keywords) -> Any:
    """The padding row and the maxima's rows are named by their places in the table."""
    table, indices, *rest = args
    pad = rest[6] if len(rest) > 6 else -1
    of_maxima = len(rest) > 2 and rest[2] == _BAG_OF_MAXIMA
    # An empty bag's maximum is in row 0.
    named = indices.new_tensor([pad] * (pad >= 0) + [0] * of_maxima)
    small = _compact(table, torch.cat([indices, named])) if indices.dim() == 1 else None
    if small is None:
        return compute(func, args, kwargs)
    if pad >= 0:
        rest[6] = int(small.indices[len(indices)])
    *outs, maxima = compute(func, (small.table, small.indices[: len(indices)], *rest), kwargs)
    if of_maxima:
        maxima = torch.where(maxima < 0, maxima, small.rows[maxima])
    return *outs, maxima


def renorm(func: Op, args: Arguments, kwargs: Keywords) -> Any:
    """An embedding's max_norm."""
    small = _compact(args[0], args[1], wraps=True) if _is_large_table(args[0]) else None
    if small is None:
        return mutate(func, args, kwargs)
    func._op(*small[:2], *args[2:], **kwargs)
    return small.put_back(args[0])


def _is_large_table(table: Any) -> bool:
    return isinstance(table, Stored) and table._place.is_large() and table.dim() > 1


def _sparse(like: torch.Tensor, indices: torch.Tensor, values: torch.Tensor, size: Any) -> Any:
    coalesced = like.is_coalesced()
    return torch.sparse_coo_tensor(
        indices, values, size, is_coalesced=coalesced, check_invariants=False
    )


def _compact_with(table: Any, sparse: Any) -> tuple[_Compact, torch.Tensor] | None:
    """For the gradient of a sparse embedding, and what optimizers make of it."""
    if not (
        isinstance(sparse, torch.Tensor)
        and sparse.is_sparse
        and _is_large_table(table)
        and (sparse.sparse_dim(), sparse.shape) == (1, table.shape)
        and (small := _compact(table, sparse._indices()))
    ):
        return None
    return small, _sparse(sparse, small.indices, sparse._values(), small.table.shape)


def add_to(func: Op, args: Arguments, kwargs: Keywords) -> Any:
    if (found := _compact_with(*args[:2])) is None:
        return elementwise(func, args, kwargs)
    small, sparse = found
    func._op(small.table, sparse, *args[2:], **kwargs)
    return small.put_back(args[0])


def sparse_mask(func: Op, args: Arguments, kwargs: Keywords) -> Any:
    table, mask = args
    found = _compact_with(table, mask) if mask.is_sparse and mask.is_coalesced() else None
    if found is None:
        return compute(func, args, kwargs)
    values = func._op(found[0].table, found[1])._values()
    return _sparse(mask, mask._indices().clone(), values, mask.shape)


def index(func: Op, args: Arguments, kwargs: Keywords) -> Any:
    table, (first, *rest) = args
    small = _compact(table, first, wraps=True)
    return compute(func, args if small is None else (small[0], [small[1], *rest]), kwargs)


def index_select(func: Op, args: Arguments, kwargs: Keywords) -> Any:
    table, dim, indices = args
    small = _compact(table, indices) if dim in (0, -table.dim()) else None
    return compute(func, args, kwargs) if small is None else func._op(small[0], 0, small[1])


def grouped_mm(func: Op, args: Arguments, kwargs: Keywords) -> Any:
    """Rows of `tokens` times the experts that `ends` deals them to."""
    tokens, experts, ends, *rest = (*args, None)
    if isinstance(tokens, Stored) or ends is None or (tokens.dim(), experts.dim()) != (2, 3):
        return compute(func, args, kwargs)
    bounds = [0, *ends.tolist()]
    used = [
        (experts._place.narrow(0, expert, expert + 1), begin, end)
        for expert, (begin, end) in enumerate(zip(bounds, bounds[1:]))
        if begin < end
    ]
    well_formed = len(ends) == len(experts) and bounds == sorted(bounds)
    if not used or not well_formed or bounds[-1] > len(tokens) or rest[0] is not None:
        return compute(func, args, kwargs)
    for place, _, _ in used:
        place.prefetch()
    parts = [
        func._op(
            tokens[begin:end],
            place.lease(READ, False),
            ends.new_tensor([end - begin]),
            *args[3:],
            **kwargs,
        )
        for place, begin, end in used
    ]
    width, padded = parts[0].shape[1], parts[0].stride(0)
    out = parts[0].new_zeros(len(tokens) * padded)
    out = out.as_strided((len(tokens), width), (padded, 1))
    for part, (_, begin, end) in zip(parts, used):
        out[begin:end] = part
    return out
