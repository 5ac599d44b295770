"""Puts a fused optimizer's update of a parameter off until any of its tensors is next used.

An update moves far more bytes than it computes on. Spread over the next forward pass, its transfers
are hidden behind that pass.
"""

from __future__ import annotations

import traceback
from typing import Any

import torch

from ._buffer import READ, UPDATE, Place
from ._run import Arguments, Keywords, mapped, tensors_in, written_by
from ._tensor import Op, Stored, never_compiled
from ._tiles import cuts


def _as_it_is_now(tensor: torch.Tensor) -> Place | torch.Tensor:
    return tensor._place if isinstance(tensor, Stored) else tensor.clone()


class Update:
    """After a failure or Ctrl-C, it goes on with the tile that it had not yet begun."""

    def __init__(self, func: Op, args: Arguments, kwargs: Keywords) -> None:
        self._op = func._op
        self._args = mapped(_as_it_is_now, args, torch.Tensor)
        self._kwargs = {k: mapped(_as_it_is_now, v, torch.Tensor) for k, v in kwargs.items()}
        self._written = {each._place.buffer for each in written_by(func, args, kwargs)}
        self._buffers = [each.buffer for each in tensors_in(self._args, Place)]
        first: Place = self._args[0][0]
        self._pool = first.buffer.pool
        tiles = cuts(first.numel, self._pool.tile_elements)
        self._tiles = list(tiles) if first.is_large() else [(0, first.numel)]
        self._done = 0
        self._running = False
        for buffer in self._buffers:
            buffer.catch_up()
        for buffer in self._written:
            buffer.prepare_write()
        for buffer in self._buffers:
            buffer.update = self
        if first.is_large() and first.buffer.leased_whole:
            self._pool.keep_resident(first.buffer)

    def _run_tile(self, begin: int, end: int) -> None:
        def lease(place: Place) -> torch.Tensor:
            mode = UPDATE if place.buffer in self._written else READ
            if place.buffer in self._pool.resident:  # A tile of its own would be a second copy.
                whole = place.buffer.flat(place.dtype).lease(mode)
                return whole.as_strided((end - begin,), (1,), place.offset + begin)
            return place.elements(begin, end).lease(mode)

        op, kwargs, args = self._op, self._kwargs, mapped(lease, self._args, Place)
        self._done += 1  # Python handles no signal between these two lines.
        op(*args, **kwargs)

    @never_compiled
    def run(self) -> None:
        with self._pool.lock, torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            if self._running:
                return
            try:
                self._running = True
                for tile in self._tiles[self._done :]:
                    self._run_tile(*tile)
                for buffer in self._buffers:
                    if buffer.update is self:
                        buffer.update = None
            except BaseException as error:
                traceback.clear_frames(error.__traceback__)  # They hold leases.
                raise
            finally:
                self._running = False


def can_put_off(func: Op, args: Arguments, kwargs: Keywords) -> bool:
    """Of a fused op on one parameter. Whatever its kernel might refuse runs at once."""
    places: list[Any] = [each._place for each in tensors_in(args)]
    if not isinstance(args[0][0], Stored) or tensors_in(kwargs.values()):
        return False
    first, others = places[0], tensors_in([*args, *kwargs.values()], torch.Tensor)
    pool = first.buffer.pool
    return (
        pool.steps.local.optimizing
        and not pool.on_cuda
        and first.numel > 1
        and first.dtype in (torch.float64, torch.float32, torch.float16, torch.bfloat16)
        and first.is_dense()
        and len({each.buffer for each in places}) == len(places)
        and all(
            (each.dtype, each.shape, each.stride) == (first.dtype, first.shape, first.stride)
            and each.buffer.pool is pool
            and each.buffer.bytes is not None
            for each in places
        )
        and all(isinstance(each, Stored) or each.dim() == 0 for each in others)
        and all(isinstance(each, Stored) for each in written_by(func, args, kwargs, torch.Tensor))
    )
