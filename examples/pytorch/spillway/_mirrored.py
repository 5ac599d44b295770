"""Views that PyTorch conjugates or negates by a flag, such as conj() and the imag of that."""

from __future__ import annotations

from typing import Any

import torch

from ._buffer import Place
from ._errors import Unsupported
from ._run import Arguments, Keywords, call, decompose, is_composite, mapped, written_by
from ._tensor import Op, Stored, never_compiled, shell, wrap


def _flagged(tensor: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    torch._C._set_conj(tensor, like.is_conj())
    torch._C._set_neg(tensor, like.is_neg())
    return tensor


class Mirrored(torch.Tensor):
    """Each op gets a copy with the same flags, which goes back if the op writes it."""

    _place: Place
    _goes_first = True  # It is copied before an op leases a stored tensor, which may be its base.
    __torch_function__: Any = torch._C._disabled_torch_function_impl

    @classmethod
    @never_compiled
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Op, types: Any, args: Arguments = (), kwargs: Keywords | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if is_composite(func):
            return decompose(func, args, kwargs)
        base = args[0] if args else None
        if isinstance(base, Mirrored) and torch.Tag.inplace_view in func.tags:
            raise Unsupported(f"spillway: {func} cannot reshape a conjugate view in place")
        if isinstance(base, Mirrored) and func.is_view:
            out = call(func, args, kwargs, lambda _: _flagged(base._place.meta(), base), Mirrored)
            return mapped(lambda meta: view_like(base, meta), out, torch.Tensor)
        copies: dict[int, torch.Tensor] = {}
        out = call(func, args, kwargs, lambda t: copies.setdefault(id(t), t.plain()), Mirrored)
        for tensor in written_by(func, args, kwargs, Mirrored):
            copy, target = copies[id(tensor)], wrap(tensor._place)
            target.copy_(_flagged(copy, target))
            out = tensor if out is copy else out
        return out

    def plain(self) -> torch.Tensor:
        """With the alignment that a plain view would have."""
        place, size = self._place, self.itemsize
        span = place.buffer.flat(self.dtype).elements(place.begin // size, place.end // size)
        skip = place.offset - span.offset
        return _flagged(span.plain().as_strided(place.shape, place.stride, skip), self)

    def tolist(self) -> Any:
        return self.plain().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.plain().numpy(force=force)

    def __format__(self, spec: str) -> str:
        return format(self.plain(), spec)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self.plain())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.plain().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def __deepcopy__(self, memo: dict[Any, Any]) -> torch.Tensor:
        return self.plain()


def view_like(base: Stored | Mirrored, meta: torch.Tensor) -> torch.Tensor:
    old = base._place
    place = Place(old.buffer, meta.dtype, meta.shape, meta.stride(), int(meta.storage_offset()))
    with torch.inference_mode(base.is_inference()):
        if not (meta.is_conj() or meta.is_neg()):
            return wrap(place)
        return _flagged(shell(Mirrored, place), meta)
