"""Has other libraries' loaders read checkpoints in place, by giving them stored tensors."""

from __future__ import annotations

import contextlib
import contextvars
import json
import os
import sys
import threading
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch.utils._pytree import tree_map_only

from . import _cpu
from ._buffer import Buffer, Place, allocate, contiguous_strides
from ._errors import Error, Unsupported
from ._files import Extent, Extents, File, PathLike
from ._pool import Pool
from ._replace import replaced
from ._saving import SAFETENSORS_NAMES
from ._tensor import Stored, wrap

_TYPES = {name: dtype for dtype, name in SAFETENSORS_NAMES.items()}
_loading = threading.RLock()
_is_loading = contextvars.ContextVar("is_loading", default=False)
is_loading = _is_loading.get


def refuse_quantised(folder: PathLike, options: dict[str, Any]) -> None:
    config: Any = None
    with contextlib.suppress(OSError, ValueError):  # The loader reports these.
        config = json.loads(Path(folder, "config.json").read_bytes())
    for each in (options, config):
        if isinstance(each, dict) and (each.get("quantization_config") or each.get("gguf_file")):
            raise Unsupported(
                f"from_pretrained '{folder}': quantised checkpoints (quantization_config, "
                "gguf_file) are not supported; load the model's unquantised weights"
            )


class _Slice:
    def __init__(self, tensor: Stored) -> None:
        self._tensor = tensor

    def get_shape(self) -> list[int]:
        return list(self._tensor.shape)

    def get_dtype(self) -> str:
        return SAFETENSORS_NAMES[self._tensor.dtype]

    def __getitem__(self, index: Any) -> torch.Tensor:
        return self._tensor[index]


class _Safetensors(contextlib.AbstractContextManager["_Safetensors"]):
    """What safetensors.safe_open returns. Only the header is read."""

    def __init__(self, pool: Pool, path: PathLike) -> None:
        self._pool, self._file = pool, File(path)
        entries, self._metadata = _cpu.list_safetensors(path)
        self._entries = {name: (kind, shape, offset) for name, kind, shape, offset in entries}

    def __exit__(self, *_: object) -> None:
        if not self._file.is_at(self._file.path):
            raise Error(f"'{self._file.path}' was replaced while it was being loaded; try again")

    def metadata(self) -> dict[str, str] | None:
        return self._metadata or None

    def offset_keys(self) -> list[str]:
        return list(self._entries)

    def keys(self) -> list[str]:
        return sorted(self._entries)

    def get_tensor(self, name: str) -> Stored:
        kind, shape, offset = self._entries[name]
        dtype = _TYPES.get(kind.upper())
        if dtype is None:
            raise Unsupported(f"'{name}' of '{self._file.path}' has the quantised type {kind}")
        place = allocate(self._pool, name, dtype, shape, contiguous_strides(shape))
        place.buffer.attach(Extents([Extent(self._file, offset, place.buffer.nbytes)]))
        return wrap(place)

    def get_tensors(self) -> dict[str, Stored]:
        return {name: self.get_tensor(name) for name in self._entries}

    def get_slice(self, name: str) -> _Slice:
        return _Slice(self.get_tensor(name))


def _check_archive(path: PathLike) -> None:
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            entries = archive.infolist()
            orders = [
                archive.read(each) for each in entries if each.filename.endswith("/byteorder")
            ]
            as_saved = all(each.compress_type == zipfile.ZIP_STORED for each in entries)
            if as_saved and orders in ([], [sys.byteorder.encode()]):
                return
    raise Unsupported(
        f"'{path}' cannot be read in place: only .bin checkpoints as PyTorch 1.6 or later writes "
        "them can; convert it to safetensors"
    )


def _attach_archive(pool: Pool, path: PathLike, load: Any, options: dict[str, Any]) -> Any:
    _check_archive(path)
    file, buffers = File(path), dict[int, Buffer]()
    loaded = load(path, **{**options, "map_location": "meta", "mmap": False})
    names = (
        {id(value): str(key) for key, value in loaded.items()} if isinstance(loaded, dict) else {}
    )

    def attached(meta: torch.Tensor) -> torch.Tensor:
        storage: Any = meta.untyped_storage()
        offset, nbytes = storage._checkpoint_offset, storage.nbytes()
        if offset not in buffers or not nbytes:
            rows = meta.shape[0] if meta.dim() and meta.nbytes == nbytes else 1
            buffer = Buffer(pool, names.get(id(meta), Path(path).name), nbytes, rows)
            buffers[offset] = buffer.attach(Extents([Extent(file, offset, nbytes)]))
        start = int(meta.storage_offset())
        place = Place(buffers[offset], meta.dtype, meta.shape, meta.stride(), start)
        if place.end > nbytes and place.numel:
            raise Error(f"'{path}' is damaged: a tensor passes the end of its storage")
        return wrap(place) if meta.dim() else place.plain().cpu()

    return tree_map_only(torch.Tensor, attached, loaded)


@contextlib.contextmanager
def in_place(pool: Pool) -> Iterator[None]:
    """Meanwhile, this thread's safe_open and torch.load give stored tensors."""

    def safe_open(filename: PathLike, *args: Any, **kwargs: Any) -> Any:
        if not is_loading():
            return plain_open(filename, *args, **kwargs)
        refuse_quantised(Path(filename).parent, {})
        return _Safetensors(pool, filename)

    def load(f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
        on_disk = isinstance(f, str | os.PathLike) and os.path.isfile(f)
        if not is_loading() or not on_disk or args or map_location == "meta":
            return plain_load(f, map_location, *args, **kwargs)
        refuse_quantised(Path(f).parent, {})
        return _attach_archive(pool, f, plain_load, kwargs)

    with _loading:
        plain_open: Any = safetensors.safe_open
        plain_load = torch.load
        with replaced({plain_open: safe_open, plain_load: load}):
            before = _is_loading.set(True)
            try:
                yield
            finally:
                _is_loading.reset(before)
