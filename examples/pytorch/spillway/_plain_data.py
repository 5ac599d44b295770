"""Assigning to a plain tensor's .data, which never reaches the dispatcher."""

from __future__ import annotations

from typing import Any

import torch

from ._activations import note_new_data
from ._errors import Unsupported
from ._mirrored import Mirrored
from ._tensor import Stored, become, never_compiled, plain_data


def _take_stored(tensor: torch.Tensor, value: Stored) -> None:
    """PyTorch would copy the value's shell, which has no memory."""
    buffer = value._place.buffer
    is_free = type(tensor) is torch.Tensor and tensor.is_leaf and tensor._use_count() == 1
    if is_free or isinstance(tensor, torch.nn.Parameter):
        buffer.keep()
        become(tensor, value)
    elif buffer.lasting:
        raise Unsupported(
            f"spillway: a tensor that autograd holds cannot share the memory of '{buffer.name}'; "
            "assign a clone to its .data"
        )
    else:
        plain_data.__set__(tensor, value.plain())


class Data:
    """Takes the place of Tensor.data. Read from the class, it is still PyTorch's own."""

    @never_compiled
    def __get__(self, tensor: torch.Tensor | None, cls: type | None = None) -> Any:
        return plain_data.__get__(tensor, cls)

    @never_compiled
    def __set__(self, tensor: torch.Tensor, value: Any) -> None:
        if isinstance(value, Stored):
            _take_stored(tensor, value)
        else:
            plain_data.__set__(tensor, value.clone() if isinstance(value, Mirrored) else value)
        note_new_data(tensor)

    def __delete__(self, tensor: torch.Tensor) -> None:
        plain_data.__delete__(tensor)
