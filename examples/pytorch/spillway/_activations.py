"""Keeps the tensors that autograd saves in the store."""

from __future__ import annotations

import contextlib
import sys
import weakref
from types import FrameType
from typing import Any

import torch

from ._buffer import Place, put
from ._errors import OverBudget
from ._gradients import towards_store
from ._pool import Pool
from ._steps import in_backward
from ._tensor import Stored, never_compiled

_LEAST_ACTIVATION_BYTES = 16 << 10


def _is_for_one_op(asker: FrameType | None) -> bool:
    """Whether autograd itself asks for a saved tensor. A new graph or any Python code, such as a
    checkpoint that runs again, might keep it for good or look inside it."""
    by_engine = asker is None or asker.f_code is torch.autograd.graph._engine_run_backward.__code__
    return by_engine and in_backward() and not torch.is_grad_enabled()


class _Saved(weakref.ref[torch.Tensor]):
    """A copy of an activation, or else the tensor itself. It is a weak reference to the original,
    so that it can be found from that."""

    __slots__ = "new_data", "op_number", "place", "tensor", "version"

    def __init__(self, tensor: torch.Tensor) -> None:
        self.place: Place | None = None
        # Without detach, an output would keep its own graph alive.
        self.tensor: torch.Tensor | None = tensor if isinstance(tensor, Stored) else tensor.detach()
        self.version = tensor._version
        self.op_number = torch._C._autograd._get_sequence_nr() - 1
        self.new_data: _Saved | None = None

    def unpack(self, may_lease: bool) -> torch.Tensor:
        if self.new_data is not None:
            return self.new_data.unpack(may_lease)
        if (tensor := self.tensor) is not None:
            if tensor._version != self.version:  # Autograd leaves this check to hooks.
                raise RuntimeError(
                    "one of the variables needed for gradient computation has been modified by an "
                    f"inplace operation: {tuple(tensor.shape)} is at version {tensor._version}; "
                    f"expected version {self.version} instead"
                )
            return tensor
        assert self.place is not None
        place = self.place
        whole = place.buffer.flat(place.dtype)
        memory = None
        if may_lease and not whole.is_large():
            with contextlib.suppress(OverBudget):
                memory = whole.lease()
        if memory is None:
            memory = whole.plain(record=True)
        return memory.as_strided(place.shape, place.stride, place.offset)


def note_new_data(tensor: torch.Tensor) -> None:
    """Without hooks, autograd sees an assignment to a saved input's .data, but not a result's."""
    for saved in weakref.getweakrefs(tensor):
        if isinstance(saved, _Saved):
            maker: Any = tensor.grad_fn
            if maker is None or maker._sequence_nr() != saved.op_number:
                saved.new_data = _Saved(tensor.detach())


class _Activations(torch.autograd.graph.saved_tensors_hooks):
    """Copies memory only once nothing else holds it. Until then a copy would free nothing, and
    would miss the edits that PyTorch does not count: those through .data, and rrelu's noise."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._waiting: dict[int, list[_Saved]] = {}  # By storage.
        self._op_number = -1
        super().__init__(self._pack, self._unpack)

    def __exit__(self, *error: object) -> None:
        """What the call has returned is let go later, so the next call looks at it again."""
        super().__exit__(*error)
        del self.pack_hook, self.unpack_hook  # They refer to this object.
        if error[0] is None:
            local = self._pool.steps.local
            if local.copy_earlier is not None and (copy_earlier := local.copy_earlier()):
                copy_earlier()
            local.copy_earlier = weakref.WeakMethod(self._copy_waiting)
            self._copy_waiting()

    @never_compiled
    def _copy_waiting(self) -> None:
        for storage, savers in list(self._waiting.items()):
            # Its Python object holds it too.
            if torch._C._storage_Use_Count(storage) <= len(savers) + 1:
                self._copy(self._waiting.pop(storage, []))

    @never_compiled
    def _unpack(self, saved: _Saved) -> torch.Tensor:
        if self._waiting and not self._pool.steps.local.in_call:
            self._copy_waiting()
            self._waiting.clear()  # The backward pass frees the rest.
        if _is_for_one_op(sys._getframe().f_back):
            return towards_store(saved.unpack(may_lease=True))
        return saved.unpack(may_lease=False)

    @never_compiled
    def _pack(self, tensor: torch.Tensor) -> _Saved:
        if (op_number := torch._C._autograd._get_sequence_nr()) != self._op_number:
            self._op_number = op_number
            self._copy_waiting()
        saved = _Saved(tensor)
        if not self._pool.can_take(tensor) or tensor.nbytes < _LEAST_ACTIVATION_BYTES:
            return saved
        if isinstance(tensor._base, torch.nn.Parameter) or tensor.is_conj() or tensor.is_neg():
            return saved
        self._waiting.setdefault(tensor.untyped_storage()._cdata, []).append(saved)
        return saved

    def _copy(self, savers: list[_Saved]) -> None:
        """Several ops often save the same memory, transposed or in slices."""
        pool = self._pool
        copies: dict[tuple[torch.dtype, int, int], Place] = {}
        for saved in savers:
            tensor = saved.tensor
            if tensor is None or tensor._version != saved.version:
                continue
            first = int(tensor.storage_offset())
            span = 1 + sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride()))
            if 2 * span > (elements := tensor.untyped_storage().nbytes() // tensor.itemsize):
                first, span = 0, elements
            if (key := (tensor.dtype, first, span)) not in copies:
                pool.steps.local.saved_tensors += 1
                name = f"activation {pool.steps.local.saved_tensors}"
                copies[key] = put(pool, name, tensor.as_strided((span,), (1,), first))
            offset = int(tensor.storage_offset()) - first
            saved.place, saved.tensor = (
                copies[key].like(tensor.shape, tensor.stride(), offset),
                None,
            )


def saving_activations(pool: Pool) -> contextlib.AbstractContextManager[None]:
    """The program's own hooks, such as those of checkpointing, come first."""
    autograd: Any = torch._C._autograd
    if (
        pool.can_swap
        and torch.is_grad_enabled()
        and autograd._saved_tensors_hooks_is_enabled()
        and autograd._top_saved_tensors_default_hooks(True) is None
    ):
        return _Activations(pool)
    return contextlib.nullcontext()
