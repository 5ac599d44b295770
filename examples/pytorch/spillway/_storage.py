"""What a stored tensor shows to code that asks for its storage or its address."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any, NamedTuple, NoReturn

import torch

from ._buffer import Buffer
from ._errors import Unsupported

NO_POINTER = (
    "spillway: a stored tensor has no raw pointer (data_ptr), since it is in memory for one op at "
    "a time; register the kernel with torch.library.custom_op, or give it tensor.plain()"
)


class Address(NamedTuple):
    """It compares as addresses do, which is how ties are found, but it is no number."""

    buffer: int
    offset: int

    def __add__(self, nbytes: int) -> Address:  # type: ignore[override]
        return Address(self.buffer, self.offset + nbytes)

    def __index__(self) -> NoReturn:
        raise Unsupported(NO_POINTER)


class Storage:
    """torch.save asks a storage that is not on the CPU for its bytes only when it writes them."""

    device = SimpleNamespace(type="spillway")

    def __init__(self, buffer: Buffer) -> None:
        self._buffer = buffer
        self._cdata = id(buffer)

    def nbytes(self) -> int:
        return self._buffer.nbytes

    size = nbytes

    def data_ptr(self) -> Address:
        return Address(self._cdata, 0)

    def cpu(self) -> torch.UntypedStorage:
        return self._buffer.flat(torch.uint8).host_bytes().untyped_storage()

    def typed(self, dtype: torch.dtype) -> torch.TypedStorage:
        typed: Any = torch.TypedStorage(dtype=dtype, _internal=True)  # type: ignore[no-untyped-call]
        typed._untyped_storage = self
        return typed  # type: ignore[no-any-return]

    def _write_file(self, *args: Any) -> None:
        self.cpu()._write_file(*args)  # type: ignore[no-untyped-call]

    def __reduce__(self) -> tuple[Any, ...]:
        return torch.Tensor.untyped_storage, (self._buffer.flat(torch.uint8).host_bytes(),)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"spillway: a stored tensor's storage has no {name}; use its plain()")


def _location(storage: object) -> str | None:
    return "cpu" if isinstance(storage, Storage) else None


torch.serialization.register_package(9, _location, lambda *_: None)
