"""Keeps gradients, optimizers' state and saved activations in the store."""

from __future__ import annotations

import contextlib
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

    def __init__(self, tensor: torch.Tensor) -> None:
        self.place: Place | None = None
        # Without detach, an output would keep its own graph alive.
        self.tensor: torch.Tensor | None = tensor if isinstance(tensor, Stored) else tensor.detach()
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
    """Copies memory only once nothing else holds it. Until then a copy would free nothing, and
    would miss the edits that PyTorch does not count: those through .data, and rrelu's noise."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._waiting: dict[int, list[_Saved]] = {}  # By storage.
        self._op_number = -1
        super().__init__(self._pack, _Saved.unpack)

    def __exit__(self, *error: object) -> None:
        super().__exit__(*error)
        try:
            if error[0] is None:
                self._copy_waiting(even_held=True)
        finally:
            self._waiting.clear()
            del self.pack_hook  # It refers to this object.

    @never_compiled
    def _copy_waiting(self, even_held: bool = False) -> None:
        for storage, savers in list(self._waiting.items()):
            # Its Python object holds it too.
            if even_held or torch._C._storage_Use_Count(storage) <= len(savers) + 1:
                self._copy(self._waiting.pop(storage))

    @never_compiled
    def _pack(self, tensor: torch.Tensor) -> _Saved:
        if (op_number := torch._C._autograd._get_sequence_nr()) != self._op_number:
            self._op_number = op_number
            self._copy_waiting()
        saved = _Saved(tensor)
        if not _is_plain(tensor, self._pool) or tensor.nbytes < _LEAST_ACTIVATION_BYTES:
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
