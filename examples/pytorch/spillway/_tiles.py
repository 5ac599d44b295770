"""Cutting a tensor into tiles so that an elementwise op keeps its bits.

A CPU kernel gives each thread a chunk, and runs vector code on all but the chunk's last few
elements. Its scalar code may round otherwise, so a tile may have such a tail only where the whole
tensor would have had one.
"""

from collections.abc import Iterator

import torch

_GRAIN = 32768  # at::internal::GRAIN_SIZE: the least that a thread is given.
_VECTORS = 128  # A multiple of every kernel's stride.


def _cut_chunk(begin: int, end: int, tile: int, threads: int) -> Iterator[tuple[int, int]]:
    while begin < end:
        size = min(tile, end - begin)
        if threads > 1 and size > _GRAIN:
            size -= size % (_GRAIN * threads if size >= _GRAIN * threads else _GRAIN)
        yield begin, begin + size
        begin += size


def cuts(elements: int, tile: int, chunked: bool = False) -> Iterator[tuple[int, int]]:
    """Ranges of at most `tile` elements. `chunked` is for kernels that split at any element."""
    threads = torch.get_num_threads()
    chunk = -(-elements // max(1, min(threads, -(-elements // _GRAIN))))
    if not chunked or chunk % _VECTORS == 0:
        chunk = elements
    for begin in range(0, elements, max(chunk, 1)):
        yield from _cut_chunk(begin, min(begin + chunk, elements), tile, threads)
