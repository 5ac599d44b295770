"""Ends steps at an optimizer, and keeps its state in the store."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from ._buffer import put
from ._pool import Pool
from ._tensor import Stored, never_compiled, wrap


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
            if value.dim() == 0 or value.requires_grad or not buffer.pool.can_take(value):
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
