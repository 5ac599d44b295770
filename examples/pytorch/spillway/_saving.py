"""Writes safetensors files a tile at a time. The library's own writer wants all of their memory."""

from __future__ import annotations

import contextlib
import json
import os
import uuid
from collections.abc import Iterator
from pathlib import Path

import torch

from ._files import File, PathLike
from ._pool import Pool
from ._tensor import Stored

SAFETENSORS_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.complex64: "C64",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e4m3fnuz: "F8_E4M3FNUZ",
    torch.float8_e5m2: "F8_E5M2",
    torch.float8_e5m2fnuz: "F8_E5M2FNUZ",
    torch.float8_e8m0fnu: "F8_E8M0",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint64: "U64",
    torch.uint32: "U32",
    torch.uint16: "U16",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
_MOST_CACHED_BYTES = 64 << 20


def _header(tensors: dict[str, torch.Tensor], metadata: dict[str, str] | None) -> bytes:
    header: dict[str, object] = {"__metadata__": metadata} if metadata else {}
    if not all(isinstance(each, str) for pair in (metadata or {}).items() for each in pair):
        raise TypeError("save_file: the metadata must be strings")
    at = 0
    for name, tensor in tensors.items():
        if tensor.dtype not in SAFETENSORS_NAMES or not tensor.is_contiguous():
            raise ValueError(f"save_file: '{name}' must be contiguous, of a type of safetensors")
        header[name] = {
            "dtype": SAFETENSORS_NAMES[tensor.dtype],
            "shape": list(tensor.shape),
            "data_offsets": [at, at := at + tensor.nbytes],
        }
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % 64)  # Aligned data is used where it lands.
    return len(text).to_bytes(8, "little") + text


def _pieces(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    if isinstance(tensor, Stored):
        yield from (tile.host_bytes() for tile in tensor._place.tiles())
    else:
        yield tensor.detach().cpu().reshape(-1).view(torch.uint8)


def keep_sources_readable(path: PathLike) -> None:
    for pool in list(Pool.all):
        pool.native.keep_open(path)


def make_way(path: PathLike) -> None:
    """Before a file is written in place: stored tensors may still be read from it."""
    if any(file.is_at(path) for file in list(File.in_use)):
        keep_sources_readable(path)
        os.unlink(path)


def save_file(
    tensors: dict[str, torch.Tensor], filename: PathLike, metadata: dict[str, str] | None = None
) -> None:
    """After a failure, `filename` is as it was."""
    ordered = dict(sorted(tensors.items(), key=lambda item: (-item[1].itemsize, item[0])))
    header = _header(ordered, metadata)
    temporary = Path(filename).with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with temporary.open("xb") as file:

            def drop_from_cache() -> None:
                file.flush()
                os.fdatasync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

            cached = file.write(header)
            for tensor in ordered.values():
                for piece in _pieces(tensor):
                    cached += file.write(piece.numpy().data)
                    if cached > _MOST_CACHED_BYTES:
                        drop_from_cache()
                        cached = 0
            drop_from_cache()
        keep_sources_readable(filename)
        temporary.replace(filename)
    finally:
        with contextlib.suppress(FileNotFoundError):
            temporary.unlink()
