"""The native store, with what all of its tensors share."""

from __future__ import annotations

import contextlib
import importlib
import threading
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from . import _cpu
from ._errors import Error, OverBudget, Unsupported
from ._files import PathLike
from ._heap import Heap
from ._steps import Steps

if TYPE_CHECKING:
    from ._buffer import Buffer

_LARGEST_TILE_BYTES = 16 << 20
_ALWAYS_KEPT_BYTES = 1 << 20


class Pool:
    all: weakref.WeakSet[Pool] = weakref.WeakSet()

    def __init__(
        self,
        budget: int,
        swap_dirs: Sequence[PathLike],
        device: torch.device,
        device_budget: int,
    ) -> None:
        self.on_cuda = device.type == "cuda"
        self.native: _cpu.Store
        if self.on_cuda:
            if not torch.cuda.is_available():
                raise Error("Store: PyTorch finds no CUDA device; pass device='cpu'")
            try:
                cuda = importlib.import_module("spillway._cuda")
            except ModuleNotFoundError:
                raise Unsupported(
                    "Store: spillway was built without CUDA; "
                    "install it again where the CUDA toolkit is found"
                ) from None
            self.device = torch.empty(0, device=device).device
            self.native = cuda.Store(budget, swap_dirs, self.device.index, device_budget)
        elif device.type == "cpu":
            self.device = torch.device("cpu")
            self.native = _cpu.Store(budget, swap_dirs, 0, 0)
        else:
            raise Unsupported(f"Store: the device is '{device}'; give 'cpu' or a CUDA device")

        self.can_swap = bool(swap_dirs)
        self.budget = min(budget, device_budget) if self.on_cuda else budget
        # A larger tensor goes by tiles wherever it can, and they are always the same tiles.
        self.whole_bytes = self.budget // 16
        tile_bytes = max(min(self.whole_bytes, _LARGEST_TILE_BYTES), 2048)
        self.tile_elements = 1 << (tile_bytes // 4).bit_length() - 1
        # A smaller temporary of a weight is not worth storing, even if every weight has one.
        self.least_kept_bytes = min(self.budget // 256, _ALWAYS_KEPT_BYTES)

        self.heap = Heap(min(max(budget // 5, 8 << 20), 256 << 20))
        self.lock = threading.RLock()
        self.steps = Steps(self)
        self.borrowed: weakref.WeakValueDictionary[int, Buffer] = weakref.WeakValueDictionary()
        self.resident: weakref.WeakSet[Buffer] = weakref.WeakSet()
        self._most_resident_bytes = self.budget // 4
        Pool.all.add(self)

    def stream(self) -> int:
        return torch._C._cuda_getCurrentRawStream(self.device.index) if self.on_cuda else 0

    def can_take(self, tensor: torch.Tensor) -> bool:
        """Whether it is a plain tensor that `put` can copy."""
        return (
            type(tensor) is torch.Tensor
            and tensor.layout == torch.strided
            and tensor.device == self.device
            and not (tensor.is_nested or tensor.is_quantized)
            and torch._C._has_storage(tensor)
        )

    def keep_resident(self, buffer: Buffer) -> None:
        """For a large weight that changes among many small ones, which scatter the free memory.
        Finding it room in one piece would cost page faults in every step."""
        nbytes = buffer.nbytes + sum(each.nbytes for each in self.resident)
        if buffer.bytes and buffer not in self.resident and nbytes <= self._most_resident_bytes:
            with contextlib.suppress(OverBudget):
                buffer.bytes.set_resident(True)
                self.resident.add(buffer)

    def give_up_resident(self) -> bool:
        """Returns whether that has made room."""
        with self.lock:
            buffers = list(self.resident)
            for buffer in buffers:
                assert buffer.bytes
                buffer.bytes.set_resident(False)
                self.resident.remove(buffer)
                self._most_resident_bytes = 0
            return bool(buffers)

    def take_borrowed(self) -> None:
        """Moves in the memory that `.data =` gave, once nobody else can see it change."""
        for buffer in list(self.borrowed.values()):
            lent = buffer.borrowed
            if lent is not None and torch._C._storage_Use_Count(lent._cdata) == 1:
                buffer.settle()
