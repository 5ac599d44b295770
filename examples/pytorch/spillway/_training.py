"""Keeps gradients, optimizers' state and saved activations in the store."""

from __future__ import annotations

import contextlib
import weakref
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from ._buffer import Place, put
from ._errors import OverBudget
from ._pool import Pool
from ._tensor import Stored, never_compiled, wrap

_LEAST_ACTIVATION_BYTES = 16 << 10


def _is_plain(tensor: torch.Tensor, pool: Pool) -> bool:
    return (
        type(tensor) is torch.Tensor
        and tensor.layout == torch.strided
        and tensor.device == pool.device
        and not (tensor.is_nested or tensor.is_quantized)
        and torch._C._has_storage(tensor)
    )


# Gradients ---------------------------------------------------------------------------------------


@torch.utils.hooks.unserializable_hook  # type: ignore[untyped-decorator]
@never_compiled
def _take_gradient(parameter: torch.Tensor) -> None:
    """Later gradients are added to the stored one by PyTorch itself."""
    gradient = parameter.grad
    if isinstance(parameter, Stored) and gradient is not None:
        buffer = parameter._place.buffer
        buffer.pool.steps.local.idle_calls = 0
        if buffer.pool.can_swap and _is_plain(gradient, buffer.pool) and not gradient.requires_grad:
            parameter.grad = wrap(put(buffer.pool, f"{buffer.name}.grad", gradient))
        else:
            buffer.pool.heap.note_temporary(buffer.nbytes)


def with_gradient_stored(weight: Stored) -> torch.Tensor:
    """Autograd keeps a tied head's gradient until the embedding's arrives, a whole pass later."""
    buffer = weight._place.buffer
    pool = buffer.pool
    worth_it = pool.can_swap and weight._place.is_large() and torch.is_grad_enabled()
    if not worth_it or torch.is_autocast_enabled(pool.device.type):  # It casts a leaf only once.
        return weight

    def take(gradient: torch.Tensor | None) -> torch.Tensor | None:
        if gradient is None or gradient.requires_grad or not _is_plain(gradient, pool):
            return None
        return wrap(put(pool, f"{buffer.name}.grad.part", gradient))

    with torch._C.DisableTorchFunctionSubclass():
        alias = weight.view(weight.shape)
    if alias.requires_grad:
        alias.register_hook(take)  # type: ignore[no-untyped-call]
    return alias


def store_gradients_of(parameter: Stored) -> None:
    hooks = parameter._post_accumulate_grad_hooks or {}
    can_train = parameter.is_floating_point() or parameter.is_complex()
    if can_train and not parameter.is_inference() and _take_gradient not in hooks.values():
        requires_grad, parameter.requires_grad = parameter.requires_grad, True  # It may thaw.
        parameter.register_post_accumulate_grad_hook(_take_gradient)  # type: ignore[no-untyped-call]
        parameter.requires_grad = requires_grad


# Optimizers --------------------------------------------------------------------------------------


def _pools_of(optimizer: torch.optim.Optimizer) -> set[Pool]:
    parameters = (each for group in optimizer.param_groups for each in group["params"])
    return {each._place.buffer.pool for each in parameters if isinstance(each, Stored)}


def _store_state(optimizer: torch.optim.Optimizer) -> None:
    """Most state is born in the store. This takes what was loaded, or computed anew."""
    for parameter, state in optimizer.state.items():
        if not isinstance(parameter, Stored) or not parameter._place.buffer.pool.can_swap:
            continue
        buffer = parameter._place.buffer

        def stored(value: torch.Tensor, buffer: Any = buffer) -> torch.Tensor:
            if value.dim() == 0 or value.requires_grad or not _is_plain(value, buffer.pool):
                return value
            return wrap(put(buffer.pool, f"{buffer.name}.state", value))

        for key, value in state.items():
            if type(value) is torch.Tensor:
                state[key] = stored(value)
            elif type(value) is list:
                value[:] = tree_map_only(torch.Tensor, stored, value)


@never_compiled
def before_optimizer(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    for pool in _pools_of(optimizer):
        pool.steps.enter_optimizer()


@never_compiled
def after_optimizer(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    pools = _pools_of(optimizer)
    if pools:
        _store_state(optimizer)
    for pool in pools:
        pool.steps.leave_optimizer()


# Activations -------------------------------------------------------------------------------------


class _Saved:
    """A copy of an activation, or else the tensor itself."""

    __slots__ = "place", "tensor", "version"

    def __init__(self, tensor: torch.Tensor, place: Place | None = None) -> None:
        self.place = place
        # Without detach, an output would keep its own graph alive.
        self.tensor = None if place else tensor if isinstance(tensor, Stored) else tensor.detach()
        self.version = tensor._version

    @never_compiled
    def unpack(self) -> torch.Tensor:
        if self.tensor is not None:
            if self.tensor._version != self.version:  # Autograd leaves this check to hooks.
                raise RuntimeError(
                    "one of the variables needed for gradient computation has been modified by an "
                    f"inplace operation: {tuple(self.tensor.shape)} is at version "
                    f"{self.tensor._version}; expected version {self.version} instead"
                )
            return self.tensor
        assert self.place is not None
        place = self.place
        whole = place.buffer.flat(place.dtype)
        memory = None
        if not whole.is_large() and not torch.is_grad_enabled():  # A new graph would keep leases.
            with contextlib.suppress(OverBudget):
                memory = whole.lease()
        if memory is None:
            memory = whole.plain(record=True)
        return memory.as_strided(place.shape, place.stride, place.offset)


class _Activations(torch.autograd.graph.saved_tensors_hooks):
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._copies: dict[Any, tuple[list[weakref.ref[Any]], Place]] = {}
        self._waiting: list[tuple[_Saved, torch.Tensor]] = []
        self._op_number = -1
        super().__init__(self._pack, _Saved.unpack)

    def __exit__(self, *error: object) -> None:
        super().__exit__(*error)
        try:
            if error[0] is None:
                self._copy_waiting()
        finally:
            self._copies.clear()
            del self.pack_hook  # It refers to this object.

    @never_compiled
    def _copy_waiting(self) -> None:
        while self._waiting:
            saved, tensor = self._waiting.pop(0)
            if tensor._version == saved.version:
                saved.place, saved.tensor = self._copy(tensor), None

    @never_compiled
    def _pack(self, tensor: torch.Tensor) -> _Saved:
        if (op_number := torch._C._autograd._get_sequence_nr()) != self._op_number:
            self._op_number = op_number
            self._copy_waiting()
        if not _is_plain(tensor, self._pool) or tensor.nbytes < _LEAST_ACTIVATION_BYTES:
            return _Saved(tensor)
        if isinstance(tensor._base, torch.nn.Parameter) or tensor.is_conj() or tensor.is_neg():
            return _Saved(tensor)
        if tensor.requires_grad:
            return _Saved(tensor, self._copy(tensor))
        # An op saves its inputs before it runs, and may then fill one, as rrelu does its noise.
        self._waiting.append((saved := _Saved(tensor), tensor))
        return saved

    def _copy(self, tensor: torch.Tensor) -> Place:
        pool = self._pool
        base = tensor if tensor._base is None else tensor._base
        owners = base, tensor.untyped_storage()  # Assigning to .data changes only the second.
        # Several ops often save the same memory, transposed or in slices.
        first = int(tensor.storage_offset())
        span = 1 + sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride()))
        if 2 * span > (elements := tensor.untyped_storage().nbytes() // tensor.itemsize):
            first, span = 0, elements
        key = *map(id, owners), tensor._version, tensor.dtype, first, span
        if key not in self._copies or any(owner() is None for owner in self._copies[key][0]):
            pool.steps.local.saved_tensors += 1
            name = f"activation {pool.steps.local.saved_tensors}"
            memory = tensor.detach().as_strided((span,), (1,), first)
            self._copies[key] = [weakref.ref(each) for each in owners], put(pool, name, memory)
        offset = int(tensor.storage_offset()) - first
        return self._copies[key][1].like(tensor.shape, tensor.stride(), offset)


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
