"""A Buffer is to a stored tensor what a storage is to a plain one, and a Place is a view of it."""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch

from . import _cpu
from ._errors import OverBudget
from ._files import Extents
from ._tiles import cuts

if TYPE_CHECKING:
    from ._pool import Pool
    from ._recipe import Recipe
    from ._updates import Update

READ, UPDATE, OVERWRITE = range(3)  # spillway::AccessMode

_ALIGNMENT = 64
_DLPACK_UINT = 1
_DLPACK_CODES = {
    **dict.fromkeys([torch.int8, torch.int16, torch.int32, torch.int64], 0),
    **dict.fromkeys([torch.float16, torch.float32, torch.float64], 2),
    **dict.fromkeys([torch.complex64, torch.complex128], 5),
    torch.uint8: _DLPACK_UINT,
    torch.bfloat16: 4,
}
_from_dlpack = torch._C._from_dlpack


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(max(n, 1) for n in shape[dim + 1 :]) for dim in range(len(shape)))


class Buffer:
    """Bytes that are in the store, or else follow from a recipe, or else are borrowed."""

    def __init__(self, pool: Pool, name: str, nbytes: int, rows: int = 1) -> None:
        self.pool = pool
        self.name = name
        self.nbytes = nbytes
        self.rows = rows if nbytes else 1
        self.bytes: _cpu.Bytes | None = None
        self.recipe: Recipe | None = None
        self.borrowed: torch.UntypedStorage | None = None
        self.extents: Extents | None = None  # For as long as a file has the same bytes.
        self.lasting = False  # Its recipe is worth running only once.
        self.dependents: weakref.WeakSet[Buffer] | None = None
        self.leased_whole = False
        self.update: Update | None = None  # It must run before the bytes are used.

    def create(self) -> Buffer:
        self.bytes = self.pool.native.create(self.name, self.rows, self.nbytes // self.rows)
        return self

    def attach(self, extents: Extents) -> Buffer:
        pieces = [(file.path, offset, nbytes) for file, offset, nbytes in extents.pieces]
        row_bytes = self.nbytes // self.rows
        self.bytes = self.pool.native.attach(self.name, self.rows, row_bytes, pieces)
        self.extents, self.recipe = extents, None
        return self

    def flat(self, dtype: torch.dtype) -> Place:
        return Place(self, dtype, (self.nbytes // dtype.itemsize,), (1,))

    def keep(self) -> None:
        """Says that it will be used again and again."""
        self.lasting = True
        if self.recipe is not None and self.recipe.original is None:
            extents = self.recipe.extents()
            if extents is not None and extents.are_current():
                self.attach(extents)

    def settle(self, record: bool = False) -> None:
        """Gives it bytes of its own in the store."""
        with self.pool.lock, torch._C.DisableTorchFunction():
            if self.bytes is not None:
                return
            made = Buffer(self.pool, self.name, self.nbytes, self.rows).create()
            if self.recipe is not None:
                for tile in made.flat(self.recipe.dtype).tiles():
                    self.recipe.fill(tile.lease(OVERWRITE, record), tile.offset, record)
            elif self.borrowed is not None:
                whole = made.flat(torch.float32 if self.nbytes % 4 == 0 else torch.uint8)
                whole.write(whole.view_of(self.borrowed), False)
                self.pool.borrowed.pop(self.borrowed._cdata, None)
            self.bytes, self.recipe, self.borrowed = made.bytes, None, None

    def catch_up(self) -> None:
        if (update := self.update) is not None:
            update.run()

    def prepare_write(self) -> None:
        """Call it before any lease of the op: copies that were put off are made now."""
        self.catch_up()
        if self.recipe is not None:
            self.settle()
        if self.dependents:
            for dependent in list(self.dependents):
                dependent.settle()
        self.dependents = self.extents = None


class Place:
    """A shape, strides and an offset in a buffer. It holds no memory, and never changes."""

    __slots__ = (
        *("buffer", "dtype", "shape", "stride", "offset", "steady"),
        *("numel", "begin", "end", "views", "_window"),
    )

    def __init__(
        self,
        buffer: Buffer,
        dtype: torch.dtype,
        shape: Sequence[int],
        stride: Sequence[int],
        offset: int = 0,
        steady: bool = True,
    ) -> None:
        self.buffer = buffer
        self.dtype = dtype
        self.shape = tuple(shape)
        self.stride = tuple(stride)
        self.offset = offset
        self.steady = steady  # False if the data chose it, so that no plan can foresee it.
        self.numel = math.prod(shape)
        span = 1 + sum((n - 1) * s for n, s in zip(shape, stride)) if self.numel else 0
        # Kernels see the alignment that a plain view would have.
        self.begin = offset * dtype.itemsize // _ALIGNMENT * _ALIGNMENT
        self.end = (offset + span) * dtype.itemsize
        self.views: dict[Any, Any] = {}
        self._window: _cpu.Window | None = None

    # Geometry ----------------------------------------------------------------------------------

    def like(self, shape: Sequence[int], stride: Sequence[int], offset: int) -> Place:
        return Place(self.buffer, self.dtype, shape, stride, offset, self.steady)

    def narrow(self, dim: int, begin: int, end: int) -> Place:
        shape = (*self.shape[:dim], end - begin, *self.shape[dim + 1 :])
        return self.like(shape, self.stride, self.offset + begin * self.stride[dim])

    def elements(self, begin: int, end: int) -> Place:
        """Of a dense place, in the order of memory."""
        return self.like((end - begin,), (1,), self.offset + begin)

    def has_strides(self, stride: Sequence[int]) -> bool:
        return all(n == 1 or a == b for n, a, b in zip(self.shape, self.stride, stride))

    def is_contiguous(self) -> bool:
        return self.has_strides(contiguous_strides(self.shape))

    def is_dense(self) -> bool:
        expected = 1
        for stride, size in sorted(zip(self.stride, self.shape)):
            if size != 1 and stride != expected:
                return False
            expected *= size
        return True

    def is_whole(self) -> bool:
        return self.begin == 0 and self.end == self.buffer.nbytes

    def is_large(self) -> bool:
        return self.end - self.begin > self.buffer.pool.whole_bytes and self.numel > 1

    def tiles(self) -> Iterator[Place]:
        """Of a dense place."""
        if not self.is_large():
            yield self.elements(0, self.numel)
            return
        for begin, end in cuts(self.numel, self.buffer.pool.tile_elements):
            yield self.elements(begin, end)

    def view_of(self, storage: torch.UntypedStorage) -> torch.Tensor:
        empty = torch.empty(0, dtype=self.dtype, device=storage.device)
        return empty.set_(storage, self.offset, self.shape, self.stride)

    def meta(self) -> torch.Tensor:
        whole = torch.empty(
            self.buffer.nbytes // self.dtype.itemsize, dtype=self.dtype, device="meta"
        )
        return whole.as_strided(self.shape, self.stride, self.offset)

    def blank(self) -> torch.Tensor:
        """A plain tensor of the same geometry, not yet written."""
        device = self.buffer.pool.device
        return torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device=device)

    # Memory ------------------------------------------------------------------------------------

    def resolved(self) -> Place:
        """The place that has its bytes, if it is of a plain copy that has been put off."""
        recipe = self.buffer.recipe
        if recipe is None or recipe.original is None or recipe.dtype != self.dtype:
            return self
        source, offset = recipe.original.buffer, recipe.original.offset + self.offset
        return Place(source, self.dtype, self.shape, self.stride, offset, self.steady).resolved()

    def window(self) -> _cpu.Window | None:
        if self._window is None and self.numel and self.buffer.bytes is not None:
            self.buffer.leased_whole |= self.is_whole()
            size = self.dtype.itemsize
            code = _DLPACK_CODES.get(self.dtype, _DLPACK_UINT)
            skip = self.offset * size - self.begin
            self._window = self.buffer.bytes.window(
                self.begin, self.end, skip, code, 8 * size, self.shape, self.stride
            )
        return self._window

    def lease(self, mode: int = READ, record: bool = True) -> torch.Tensor:
        """A plain tensor on the store's memory, which is leased for as long as that lives."""
        window = self._window or self.window()
        if window is None:
            return self._lease_without_bytes(record)
        pool = self.buffer.pool
        if self.buffer.update is not None:
            self.buffer.catch_up()
        if record and self.steady and pool.steps.local.step is None:
            pool.steps.note_stray_access()
        if mode == OVERWRITE and not self.can_overwrite():
            mode = UPDATE
        stream = pool.stream() if pool.on_cuda else 0
        try:
            capsule = window.lease(mode, record and self.steady, stream)
        except OverBudget:
            if not pool.give_up_resident():
                raise
            capsule = window.lease(mode, record and self.steady, stream)
        tensor = _from_dlpack(capsule)
        return tensor if self.dtype in _DLPACK_CODES else tensor.view(self.dtype)

    def can_overwrite(self) -> bool:
        return self.end - self.begin == self.numel * self.dtype.itemsize and self.is_dense()

    def replace(self, value: torch.Tensor, record: bool = True) -> None:
        target = self.lease(OVERWRITE, record)
        try:
            target.copy_(value)
        except BaseException:
            del target
            if self._window is not None and self.can_overwrite():
                self._window.abandon(self.buffer.pool.stream())
            raise

    def _lease_without_bytes(self, record: bool) -> torch.Tensor:
        buffer, pool = self.buffer, self.buffer.pool
        borrowed, recipe = buffer.borrowed, buffer.recipe
        if not self.numel:
            return self.blank()
        if borrowed is not None:
            return self.view_of(borrowed)
        if (original := self.resolved()) is not self:
            return original.lease(READ, record)
        if recipe is None or (buffer.lasting and pool.can_swap and self.is_whole()):
            buffer.settle()
            return self.lease(READ, record)
        size = max(recipe.dtype.itemsize, self.dtype.itemsize)
        nbytes = -(-(self.end - self.begin) // size) * size
        scratch = Buffer(pool, f"a copy of {buffer.name}", nbytes).create()
        flat = scratch.flat(recipe.dtype).lease(OVERWRITE, False)
        recipe.fill(flat, self.begin // recipe.dtype.itemsize, record and self.steady)
        skip = self.offset - self.begin // self.dtype.itemsize
        return flat.view(self.dtype).as_strided(self.shape, self.stride, skip)

    def prefetch(self) -> None:
        if (window := self.resolved().window()) is not None:
            window.prefetch()

    def _pieces(self, other: torch.Tensor) -> Iterator[tuple[Place, torch.Tensor]]:
        """Pieces that are small to lease, each with the same part of a plain tensor."""
        if not self.is_large():
            yield self, other
        elif self.is_dense() and (self.has_strides(other.stride()) or not any(other.stride())):
            flat = other.as_strided((self.numel,), (int(any(other.stride())),))
            for tile in self.tiles():
                yield tile, flat.narrow(0, tile.offset - self.offset, tile.numel)
        else:
            dims = [dim for dim, size in enumerate(self.shape) if size > 1]
            dim = max(dims, key=self.stride.__getitem__)
            half = self.shape[dim] // 2
            for begin, end in (0, half), (half, self.shape[dim]):
                yield from self.narrow(dim, begin, end)._pieces(
                    other.narrow(dim, begin, end - begin)
                )

    def read_into(self, out: torch.Tensor, record: bool = False) -> torch.Tensor:
        for piece, part in self._pieces(out):
            part.copy_(piece.lease(READ, record))
        return out

    def write(self, value: torch.Tensor, record: bool = True) -> None:
        self.buffer.pool.heap.note_temporary(self.end - self.begin)
        for piece, part in self._pieces(value):
            piece.replace(part, record)

    def plain(self, record: bool = False) -> torch.Tensor:
        """A copy in PyTorch's own memory, with the same strides."""
        out = self.blank()
        if self.is_dense() or not self.numel:
            return self.read_into(out, record)
        span = self.elements(0, self.end // self.dtype.itemsize - self.offset)
        span.read_into(out.as_strided(span.shape, (1,)), record)
        return out

    def host_bytes(self) -> torch.Tensor:
        """A copy of a dense place, in the order of memory. It needs no room in the store."""
        place = self.resolved()
        place.buffer.pool.heap.note_temporary(self.end - self.begin)
        out = torch.empty(self.numel * self.dtype.itemsize, dtype=torch.uint8, device="cpu")
        if place.buffer.bytes is None:
            place.elements(0, self.numel).read_into(out.view(self.dtype))
        elif self.numel:
            place.buffer.catch_up()
            to = torch._C._to_dlpack(out)
            place.buffer.bytes.copy_out(place.offset * self.dtype.itemsize, to)
        return out


def allocate(
    pool: Pool, name: str, dtype: torch.dtype, shape: Sequence[int], stride: Sequence[int]
) -> Place:
    """A dense place in a buffer that has no contents yet."""
    nbytes = math.prod(shape) * dtype.itemsize
    return Place(Buffer(pool, name, nbytes, shape[0] if shape else 1), dtype, shape, stride)


def zeros(
    pool: Pool, name: str, dtype: torch.dtype, shape: Sequence[int], stride: Sequence[int]
) -> Place:
    place = allocate(pool, name, dtype, shape, stride)
    place.buffer.create()
    return place


def put(pool: Pool, name: str, value: torch.Tensor) -> Place:
    """A copy of a plain tensor, with its strides."""
    value = value.detach().resolve_conj().resolve_neg()
    place = Place(Buffer(pool, name, 0), value.dtype, value.shape, value.stride())
    if place.is_dense():
        place = zeros(pool, name, value.dtype, value.shape, value.stride())
        place.write(value)
    else:
        place.buffer.nbytes = place.end
        span = place.buffer.create().flat(value.dtype)
        span.write(value.as_strided(span.shape, (1,)))
    return place


def borrow(pool: Pool, name: str, value: torch.Tensor) -> Place:
    """A place that is a plain tensor's own memory, until its buffer settles."""
    storage = value.untyped_storage()
    buffer = pool.borrowed.get(storage._cdata)
    if buffer is None:
        whole = value.dim() > 0 and value.nbytes == storage.nbytes()
        buffer = Buffer(pool, name, storage.nbytes(), value.shape[0] if whole else 1)
        buffer.borrowed = storage
        pool.borrowed[storage._cdata] = buffer
    return Place(buffer, value.dtype, value.shape, value.stride(), int(value.storage_offset()))
