"""The tensor subclass, which has its memory for one op at a time."""

from __future__ import annotations

import copy
import functools
import sys
import traceback
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import torch

from ._buffer import Place, borrow
from ._errors import Unsupported
from ._recipe import copy_of
from ._storage import NO_POINTER, Address, Storage

Op = Any  # torch._ops.OpOverload
Handler = Callable[[Op, tuple[Any, ...], dict[str, Any]], Any]
Function = TypeVar("Function", bound=Callable[..., Any])

# These find tied weights by comparing addresses.
_ADDRESS_READERS = {"transformers", "diffusers", "peft", "accelerate", "huggingface_hub"}

plain_data: Any = torch._C.TensorBase.data
_handlers: dict[Op, Handler] = {}


def never_compiled(function: Function) -> Function:
    """Keeps torch.compile out of a function and all that it calls, at no cost to a call."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return function


class Stored(torch.Tensor):
    """A tensor that lives in a store. Its views, copies and casts are stored too."""

    _place: Place
    __torch_function__: Any = torch._C._disabled_torch_function_impl

    def __new__(cls, data: torch.Tensor, requires_grad: bool = True, **_: Any) -> Any:
        """Libraries make a parameter anew by calling the old one's type."""
        return torch.nn.Parameter(data, requires_grad)

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    @classmethod
    @never_compiled
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Op, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if len(types) > 1 and any(hasattr(each, "_goes_first") for each in types):
            return NotImplemented
        handler = _handlers.get(func)
        if handler is None:
            from ._dispatch import handler_for  # It imports this module.

            handler = _handlers[func] = handler_for(func)
        try:
            return handler(func, args, kwargs or {})
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # They hold leases.
            raise

    # Every RMS norm multiplies by its weight, and this spares it the dispatcher.
    @never_compiled
    def __mul__(self, other: Any) -> torch.Tensor:
        place = self._place
        if type(other) is torch.Tensor and not torch.is_grad_enabled() and not place.is_large():
            return place.lease().mul(other)
        return super().__mul__(other)

    def plain(self) -> torch.Tensor:
        """A detached copy in PyTorch's own memory, outside the budget."""
        return self._place.plain()

    @property
    def data(self) -> torch.Tensor:
        return plain_data.__get__(self)  # type: ignore[no-any-return]

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        """Assigning never reaches the dispatcher."""
        buffer = self._place.buffer
        if isinstance(value, Stored):
            value._place.buffer.keep()
            rebind(self, value._place)
        elif value.device != buffer.pool.device or value.layout != torch.strided:
            become(self, value)
        else:
            buffer.pool.take_borrowed()
            rebind(self, borrow(buffer.pool, buffer.name, value.resolve_conj().resolve_neg()))

    # Whatever would read the memory without an op -----------------------------------------------

    def data_ptr(self) -> Any:
        if sys._getframe(1).f_globals.get("__name__", "").partition(".")[0] not in _ADDRESS_READERS:
            raise Unsupported(NO_POINTER)
        return Address(id(self._place.buffer), self._place.offset * self.itemsize)

    def untyped_storage(self) -> Any:
        return Storage(self._place.buffer)

    def _typed_storage(self) -> torch.TypedStorage:
        return Storage(self._place.buffer).typed(self.dtype)

    def is_shared(self) -> bool:
        return False

    def share_memory_(self) -> NoReturn:
        raise Unsupported("spillway: share_memory_ cannot show a stored tensor to another process")

    def __dlpack__(self, *_: Any, **__: Any) -> NoReturn:
        raise Unsupported(NO_POINTER)

    def tolist(self) -> Any:
        return self.plain().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self.plain().requires_grad_(self.requires_grad).numpy(force=force)
        array.flags.writeable = False  # It is a copy, so a write would be lost.
        return array

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Stored({self._place.buffer.name!r}, {tuple(self.shape)}, {self.dtype})"

    def __format__(self, spec: str) -> str:
        return (
            format(self.item(), spec) if spec and not self.dim() else object.__format__(self, spec)
        )

    def __reduce_ex__(self, protocol: Any) -> Any:
        """It is saved as a plain tensor, which loads without spillway."""
        utils: Any = torch._utils
        if isinstance(self, torch.nn.Parameter):
            return utils._rebuild_parameter, (self.data, self.requires_grad, OrderedDict())
        if self.dtype in torch.storage._new_dtypes():
            return self.plain().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]
        geometry = self._place.offset, self._place.shape, self._place.stride
        storage = self._typed_storage()
        return utils._rebuild_tensor_v2, (storage, *geometry, self.requires_grad, OrderedDict())

    def __copy__(self) -> Stored:
        return self._twin(self._place, dict(vars(self)))

    def __deepcopy__(self, memo: dict[Any, Any]) -> Stored:
        if not self.is_leaf:
            raise RuntimeError("Only graph leaves support the deepcopy protocol")
        place = self._place
        key = id(place.buffer), place.dtype  # Views of one buffer stay views of one.
        if key not in memo:
            memo[key] = copy_of(place.buffer.flat(place.dtype), place.dtype, (1,)).buffer
            memo[key].rows = place.buffer.rows
        state = {name: value for name, value in vars(self).items() if name != "_place"}
        twin = self._twin(
            Place(memo[key], place.dtype, place.shape, place.stride, place.offset),
            copy.deepcopy(state, memo),
        )
        if self.grad is not None and not isinstance(self, torch.nn.Parameter):
            twin.grad = copy.deepcopy(self.grad, memo)
        return twin

    def _twin(self, place: Place, state: dict[str, Any]) -> Stored:
        twin = wrap(place)
        twin.__class__ = type(self)
        vars(twin).update(state, _place=place)
        return twin.requires_grad_(self.requires_grad)  # type: ignore[return-value]


_make_wrapper = torch.Tensor._make_wrapper_subclass
_real_storage = torch._C.TensorBase.untyped_storage
_refuse_pointers = torch._C._set_storage_data_ptr_access_error_msg


def shell(cls: type[torch.Tensor], place: Place) -> Any:
    device = place.buffer.pool.device
    tensor: Any = _make_wrapper(
        cls, place.shape, place.stride, place.offset, dtype=place.dtype, device=device
    )
    tensor._place = place
    _refuse_pointers(_real_storage(tensor)._cdata, NO_POINTER)  # Or C++ would get a null one.
    return tensor


wrap: Callable[[Place], Stored] = functools.partial(shell, Stored)


def rebind(tensor: Stored, place: Place) -> None:
    with torch.inference_mode(tensor.is_inference()):
        plain_data.__set__(tensor, wrap(place))
    tensor._place = place


def in_graph(leaf: torch.Tensor) -> bool:
    """Whether a backward pass may be on its way to it."""
    return leaf.requires_grad and leaf._use_count() > 1


def _refuse_gradient(_: Any) -> NoReturn:
    raise Unsupported(
        "spillway: a parameter moved into or out of the store after this forward pass, so its "
        "gradient would be lost; run the forward pass again"
    )


def become(tensor: torch.Tensor, value: torch.Tensor) -> None:
    """Turns a plain leaf into a stored one or back. It stays the object that optimizers know."""
    is_parameter = isinstance(tensor, torch.nn.Parameter)
    gradient, requires_grad = tensor.grad, tensor.requires_grad
    hooks, later_hooks = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    with torch.inference_mode(False):
        if in_graph(tensor):
            torch.autograd.graph.get_gradient_edge(tensor).node.register_prehook(_refuse_gradient)
        fresh = wrap(value._place) if isinstance(value, Stored) else value.data
        torch._C._swap_tensor_impl(tensor, fresh)
    if isinstance(value, Stored):
        tensor.__class__ = Stored
        vars(tensor).update(_place=value._place, _is_param=is_parameter)
    else:
        tensor.__class__ = torch.nn.Parameter if is_parameter else torch.Tensor
        del vars(tensor)["_place"]
    tensor.requires_grad = requires_grad
    if hooks:
        tensor._backward_hooks = hooks
    if later_hooks:
        tensor._post_accumulate_grad_hooks = later_hooks
    if gradient is not None and gradient.shape == tensor.shape:
        tensor.grad = gradient.to(tensor.device, tensor.dtype)
