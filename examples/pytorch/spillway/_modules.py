"""Moving a module's parameters into the store, and noticing its calls."""

from __future__ import annotations

import itertools
import sys
import weakref
from types import FrameType
from typing import Any

import torch
from torch import nn

from ._activations import saving_activations
from ._buffer import Place, borrow
from ._errors import Unsupported
from ._gradients import store_gradients_of
from ._linear import mark_linear_weights
from ._pool import Pool
from ._steps import in_backward
from ._tensor import Stored, become, in_graph, never_compiled, wrap

_serials = itertools.count(1)
_models: weakref.WeakSet[_Model] = weakref.WeakSet()


@never_compiled
def note_registration(module: nn.Module, *_: Any) -> None:
    """A module is being given a parameter or a child."""
    for model in list(_models):
        model.changed |= id(module) in model.members


def pool_of(module: nn.Module) -> Pool | None:
    stored = (each for each in module.parameters() if isinstance(each, Stored))
    return next((each._place.buffer.pool for each in stored), None)


def _can_store(parameter: torch.Tensor) -> bool:
    return (
        type(parameter) is nn.Parameter
        and parameter.layout == torch.strided
        and not (parameter.is_meta or parameter.is_quantized or parameter.is_nested)
    )


def _store_parameters(pool: Pool, module: nn.Module) -> None:
    """Parameters that share memory go on sharing it."""
    groups: dict[int, list[tuple[str, torch.Tensor]]] = {}
    for name, parameter in module.named_parameters():
        if _can_store(parameter):
            groups.setdefault(parameter.untyped_storage()._cdata, []).append((name, parameter))
    for group in groups.values():
        places = [borrow(pool, name, parameter) for name, parameter in group]
        places[0].buffer.settle()
        for place, (_, sharer) in zip(places, group):
            become(sharer, wrap(place))


def _borrow_parameters(pool: Pool, module: nn.Module) -> None:
    """Nobody has asked for these to move, so whatever shares their memory goes on sharing it."""
    for name, parameter in module.named_parameters():
        if _can_store(parameter) and parameter.device == pool.device and not in_graph(parameter):
            become(parameter, wrap(borrow(pool, name, parameter)))


def _prepare(module: nn.Module) -> None:
    for parameter in module.parameters():
        if isinstance(parameter, Stored):
            old = parameter._place
            if not old.steady:
                parameter._place = Place(old.buffer, old.dtype, old.shape, old.stride, old.offset)
            old.buffer.keep()
            store_gradients_of(parameter)
    mark_linear_weights(module)


def offload(pool: Pool, module: nn.Module, plain_too: bool) -> None:
    for name, parameter in module.named_parameters():
        if isinstance(parameter, Stored):
            if parameter._place.buffer.pool is not pool:
                raise Unsupported(f"offload: '{name}' is in another store; use that one")
        elif plain_too and not _can_store(parameter):
            kind = "on the meta device" if parameter.is_meta else f"a {type(parameter).__name__}"
            raise Unsupported(
                f"offload: '{name}' is {kind}, with layout {parameter.layout}; only dense "
                "parameters with values can be stored, and no quantised or lazy ones"
            )
    if plain_too:
        _store_parameters(pool, module)
    _prepare(module)
    # Buffers are small, and kernels write them without saying so.
    copies: dict[torch.Tensor, torch.Tensor] = {}
    for child in module.modules():
        for name, buffer in child._buffers.items():
            if buffer is not None and (isinstance(buffer, Stored) or buffer.device != pool.device):
                if buffer not in copies:
                    stored = isinstance(buffer, Stored)
                    copies[buffer] = (Stored.plain(buffer) if stored else buffer).to(pool.device)  # type: ignore[arg-type]
                child._buffers[name] = copies[buffer]
    # Wrappers call a model's forward directly, and pipelines its parts.
    model = _Model(module, owned=True)
    for each in (module, *module.children()):
        if next(each.children(), None) is not None or each is module:
            _watch(pool, each, model)


class _Model:
    """A module whose parameters may be replaced. Only one that was offloaded is `owned`."""

    def __init__(self, module: nn.Module, owned: bool) -> None:
        self._module = weakref.ref(module)
        self._owned = owned
        self.members = {id(each) for each in module.modules()}
        self.changed = not owned
        _models.add(self)

    def refresh(self, pool: Pool) -> None:
        if self.changed and (module := self._module()) is not None:
            self.members = {id(each) for each in module.modules()}
            self.changed = False
            if self._owned and pool.can_swap:
                _borrow_parameters(pool, module)
            _prepare(module)


class _Call:
    """Takes the slot that Module.compile uses. Unlike a hook, it is left out of copies and pickles,
    and does not turn PyTorch's fused attention off."""

    def __init__(self, pool: Pool, module: nn.Module, model: _Model) -> None:
        self.pool = weakref.ref(pool)
        self.models = [model]
        self._module = weakref.ref(module)
        self._compiled = module._compiled_call_impl
        self._name = f"{type(module).__name__} {next(_serials)}"

    def __reduce__(self) -> tuple[Any, ...]:
        """Recurrent and parametrized modules copy the slot, and would then run the original."""
        return type(None), ()

    @never_compiled
    def _enter(self) -> tuple[Pool, bool] | None:
        pool = self.pool()
        if pool is None or pool.steps.local.in_call or in_backward():
            return None
        for model in self.models:
            model.refresh(pool)
        if pool.borrowed:
            pool.take_borrowed()
        return pool, pool.steps.enter_call(self._name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module: Any = self._module()
        run = self._compiled or module._call_impl
        if torch.compiler.is_compiling() or (entered := self._enter()) is None:
            return run(*args, **kwargs)
        pool, ends_step = entered
        try:
            pool.steps.local.in_call = True
            with saving_activations(pool):
                return run(*args, **kwargs)
        finally:
            pool.steps.local.in_call = False
            if ends_step:
                pool.steps.finish()


def _watch(pool: Pool, module: nn.Module, model: _Model) -> None:
    call: Any = module._compiled_call_impl
    if isinstance(call, _Call) and call.pool() is pool:
        call.models.append(model)
    else:
        module._compiled_call_impl = _Call(pool, module, model)


def watch_outermost_caller(pool: Pool) -> None:
    """Makes the next call of the module that is now running a step."""
    outermost = None
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code is nn.Module._call_impl.__code__:
            outermost = frame
        frame = frame.f_back
    if outermost is not None:
        module = outermost.f_locals["self"]
        call = module._compiled_call_impl
        while isinstance(call, _Call) and call.pool() is not pool:
            call = call._compiled
        if not isinstance(call, _Call):
            _watch(pool, module, _Model(module, owned=False))
