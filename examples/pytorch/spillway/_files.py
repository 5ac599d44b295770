"""Where in checkpoints the bytes of an unchanged tensor lie."""

from __future__ import annotations

import bisect
import itertools
import os
import weakref
from collections.abc import Iterable, Iterator
from typing import NamedTuple

PathLike = str | os.PathLike[str]


def _version(path: PathLike) -> tuple[int, ...] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


class File:
    """One version of a checkpoint."""

    in_use: weakref.WeakSet[File] = weakref.WeakSet()

    def __init__(self, path: PathLike) -> None:
        self.path = os.path.abspath(path)
        self.version = _version(path)
        File.in_use.add(self)

    def is_at(self, path: PathLike) -> bool:
        return self.version == _version(path)


class Extent(NamedTuple):
    file: File
    offset: int
    nbytes: int


class Extents:
    """Pieces of files, end to end."""

    def __init__(self, pieces: Iterable[Extent]) -> None:
        self.pieces = list(pieces)
        self._starts = [0, *itertools.accumulate(piece.nbytes for piece in self.pieces)]

    def between(self, begin: int, end: int) -> Iterator[Extent]:
        index = bisect.bisect_right(self._starts, begin) - 1
        while begin < end:
            skip = begin - self._starts[index]
            file, offset, nbytes = self.pieces[index]
            taken = min(nbytes - skip, end - begin)
            yield Extent(file, offset + skip, taken)
            begin += taken
            index += 1

    def are_current(self) -> bool:
        return all(file.is_at(file.path) for file in {piece.file for piece in self.pieces})
