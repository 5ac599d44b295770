"""Views stay lazy, so that no alias outlives a lease."""

from __future__ import annotations

from typing import Any

import torch

from ._buffer import Place
from ._errors import Unsupported
from ._mirrored import view_like
from ._run import Arguments, Keywords, call
from ._tensor import Op, Stored, rebind, wrap

_MOST_CACHED_VIEWS = 256
# Their arguments often come from the data: an expert, or the positions of a prompt.
_PICKERS = "aten::select", "aten::slice", "aten::narrow"


def _place_of(func: Op, base: Place, meta: torch.Tensor) -> Place:
    offset = int(meta.storage_offset())
    place = Place(base.buffer, meta.dtype, meta.shape, meta.stride(), offset, base.steady)
    if func.name().startswith(_PICKERS) and (place.begin, place.end) != (base.begin, base.end):
        place.steady = False
    return place


def view(func: Op, args: Arguments, kwargs: Keywords) -> Any:
    base = args[0]
    if not isinstance(base, Stored):
        return call(func, args, kwargs, Stored.plain)
    place = base._place
    key = (func, repr((args[1:], kwargs))) if len(args) > 1 or kwargs else func
    found: Any = place.views.get(key)
    if found is None:
        out = func._op(place.meta(), *args[1:], **kwargs)
        if not isinstance(out, torch.Tensor):
            found = [_place_of(func, place, each) for each in out]
        elif out.is_conj() or out.is_neg():
            return view_like(base, out)
        else:
            found = _place_of(func, place, out)
        if len(place.views) < _MOST_CACHED_VIEWS:
            place.views[key] = found
    # A view is an inference tensor exactly when its base is.
    if torch.is_inference_mode_enabled() != base.is_inference():
        with torch._C._InferenceMode(base.is_inference()):
            return wrap(found) if type(found) is Place else [wrap(each) for each in found]
    return wrap(found) if type(found) is Place else [wrap(each) for each in found]


def set_to(func: Op, args: Arguments, kwargs: Keywords) -> Any:
    """Parametrizations do this to the original weight."""
    tensor, source = args
    if not isinstance(tensor, Stored) or source.device != tensor.device:
        return view_in_place(func, args, kwargs)  # It refuses.
    if source.dtype != tensor.dtype:
        raise RuntimeError(f"set_: a tensor of {tensor.dtype} cannot take one of {source.dtype}")
    tensor.data = source
    return tensor


def view_in_place(func: Op, args: Arguments, kwargs: Keywords) -> Any:
    tensor = args[0]
    if isinstance(tensor, Stored) and not func.name().startswith("aten::set_"):
        meta = call(func, args, kwargs, lambda each: each._place.meta())
        place = _place_of(func, tensor._place, meta)
        if place.end <= place.buffer.nbytes:
            rebind(tensor, place)
            return tensor
    raise Unsupported(f"spillway: {func} cannot give a stored tensor other memory; assign to .data")
