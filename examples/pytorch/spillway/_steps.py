"""Finding the steps of a program that does not mark them.

A step is a call of the outermost module. With gradients it stays open, and so covers the backward
pass, further micro-batches, the optimizer and zero_grad.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

from . import _cpu

if TYPE_CHECKING:
    from ._pool import Pool

# After so many calls with no gradient, the program is no longer training.
_MOST_CALLS_BEFORE_BACKWARD = 16


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


class _Thread(threading.local):
    step: _cpu.Step | None = None
    in_call = False
    optimizing = False
    optimized = False  # Since the step began.
    accumulates = False  # An optimizer ends its steps, and not the next call.
    idle_calls = 0
    saved_tensors = 0
    copy_earlier: weakref.WeakMethod[Callable[[], None]] | None = (
        None  # The last call's activations.
    )


class Steps:
    def __init__(self, pool: Pool) -> None:
        self._pool = weakref.ref(pool)
        self._native = pool.native
        self._training: _cpu.Step | None = None
        self.local = _Thread()

    def in_pass(self) -> bool:
        return self.local.in_call or in_backward()

    def begin(self, name: str) -> None:
        self.finish()
        self.local.step = self._native.step(name)

    def finish(self) -> None:
        local = self.local
        step, local.step = local.step, None
        local.optimized = False
        local.idle_calls = local.saved_tensors = 0
        if step is not None:
            if self._training is step:
                self._training = None
            step.finish()

    def enter_call(self, name: str) -> bool:
        """Returns whether the step ends with this call."""
        local = self.local
        local.idle_calls += 1
        if local.idle_calls > _MOST_CALLS_BEFORE_BACKWARD:
            local.accumulates = False
        if local.step is not None and local.accumulates and not local.optimized:
            return False
        if not torch.is_grad_enabled():
            self.begin(name)
            return True
        self.begin(f"{name} with gradients")
        self._training = local.step
        return False

    def enter_optimizer(self) -> None:
        if self.local.step is None:
            self.begin("optimizer")
        self.local.optimizing = True

    def leave_optimizer(self) -> None:
        self.local.optimizing = False
        self.local.optimized = self.local.accumulates = True

    def note_stray_access(self) -> None:
        """The calling thread has no step open."""
        if in_backward():
            if (training := self._training) is not None:
                training.join()  # CUDA's backward pass has its own thread.
        elif (pool := self._pool()) is not None:
            from ._modules import watch_outermost_caller  # It imports this module.

            watch_outermost_caller(pool)
