"""Copies, casts and concatenations that are put off until their result is needed.

Loaders and savers make them of every weight, and autocast keeps them for the backward pass.
"""

from __future__ import annotations

import abc
import bisect
import math
import weakref
from collections.abc import Sequence

import torch

from ._buffer import Place, allocate, contiguous_strides
from ._files import Extents

_MOST_EXTENTS = 1 << 16


class Recipe(abc.ABC):
    dtype: torch.dtype
    original: Place | None = None  # If it only copies those bytes.

    @abc.abstractmethod
    def fill(self, out: torch.Tensor, first: int, record: bool = False) -> None:
        """Writes its elements from `first` on."""

    def cast_from(self) -> Place | None:
        """The place whose elements it has, in the same order."""
        return None

    def extents(self) -> Extents | None:
        """Where its bytes lie, if it only rearranges those of files."""
        return None


class RowsAmongZeros(Recipe):
    """A table in which only the ascending `rows` have `values`."""

    def __init__(self, rows: list[int], values: torch.Tensor) -> None:
        self.rows, self.values, self.dtype = rows, values, values.dtype

    def fill(self, out: torch.Tensor, first: int, record: bool = False) -> None:
        width = self.values.shape[1]
        out.zero_()
        head = min(-first % width, len(out))
        tail = len(out) - (len(out) - head) % width
        # The end of a row, whole rows, and the start of a row.
        for low, high in (0, head), (head, tail), (tail, len(out)):
            if low < high:
                top, skip = divmod(first + low, width)
                part = out[low:high].view(-1, min(width, high - low))
                begin, end = (bisect.bisect_left(self.rows, row) for row in (top, top + len(part)))
                rows = torch.tensor(self.rows[begin:end], dtype=torch.int64, device=out.device)
                part.index_copy_(0, rows - top, self.values[begin:end, skip : skip + part.shape[1]])


class Joined(Recipe):
    """The contiguous concatenation of `parts` along `dim`, as `dtype`."""

    def __init__(self, parts: Sequence[Place], dim: int, dtype: torch.dtype) -> None:
        self.parts, self.dim, self.dtype = parts, dim, dtype
        first = parts[0]
        length = sum(part.shape[dim] for part in parts)
        self.shape = (*first.shape[:dim], length, *first.shape[dim + 1 :])
        is_copy = len(parts) == 1 and first.dtype == dtype and first.is_contiguous()
        self.original = first if is_copy else None

    def cast_from(self) -> Place | None:
        return self.parts[0] if len(self.parts) == 1 and self.parts[0].stride == (1,) else None

    def fill(self, out: torch.Tensor, first: int, record: bool = False) -> None:
        row = math.prod(self.shape[1:])
        count = min(out.numel(), math.prod(self.shape) - first)
        if not count:
            return
        begin, end = first // row, -(-(first + count) // row)
        exact = (end - begin) * row == count
        flat = out[:count] if exact else out.new_empty((end - begin) * row)
        rows = flat.view(end - begin, *self.shape[1:])
        at = 0
        for part in self.parts:
            size = part.shape[self.dim]
            if self.dim != 0:
                part.narrow(0, begin, end).read_into(rows.narrow(self.dim, at, size), record)
            elif (low := max(begin, at)) < (high := min(end, at + size)):
                part.narrow(0, low - at, high - at).read_into(
                    rows[low - begin : high - begin], record
                )
            at += size
        if not exact:
            out[:count] = flat.narrow(0, first - begin * row, count)

    def extents(self) -> Extents | None:
        runs = math.prod(self.shape[: self.dim])
        if not 0 < runs * len(self.parts) <= _MOST_EXTENTS:
            return None
        sources = []
        for part in self.parts:
            recipe = part.buffer.recipe
            extents = part.buffer.extents if recipe is None else recipe.extents()
            if extents is None or part.dtype != self.dtype or not part.is_contiguous():
                return None
            size = self.dtype.itemsize
            sources.append((extents, part.offset * size, part.numel // runs * size))
        return Extents(
            piece
            for run in range(runs)
            for extents, start, nbytes in sources
            for piece in extents.between(start + run * nbytes, start + (run + 1) * nbytes)
        )


def _deferred(recipe: Joined, shape: Sequence[int], stride: Sequence[int]) -> Place:
    first = recipe.parts[0].buffer
    place = allocate(first.pool, first.name, recipe.dtype, shape, stride)
    place.buffer.recipe = recipe
    sources = {part.buffer for part in recipe.parts}
    for source in sources:
        if source.dependents is None:
            source.dependents = weakref.WeakSet()
        source.dependents.add(place.buffer)
    if any(source.borrowed is not None for source in sources):  # Their changes are not seen.
        place.buffer.settle()
    return place


def copy_of(source: Place, dtype: torch.dtype, stride: Sequence[int]) -> Place:
    if source.is_dense() and source.has_strides(stride):
        part = source.elements(0, source.numel)
    else:
        order = sorted(
            (dim for dim, n in enumerate(source.shape) if n != 1), key=stride.__getitem__
        )
        shape, strides = zip(*((source.shape[dim], source.stride[dim]) for dim in reversed(order)))
        part = source.like(shape, strides, source.offset)
    return _deferred(Joined([part], 0, dtype), source.shape, stride)


def joined(parts: Sequence[Place], dim: int) -> Place:
    recipe = Joined(parts, dim, parts[0].dtype)
    return _deferred(recipe, recipe.shape, contiguous_strides(recipe.shape))
