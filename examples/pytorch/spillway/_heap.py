"""Gives back what glibc's heap keeps of tensors that have moved to the store.

Before glibc 2.39, PyTorch's aligned blocks leave holes there that the next block of the same size
cannot use.
"""

import ctypes
import mmap

_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)


def _resident_bytes() -> int:
    try:
        with open("/proc/self/statm", "rb", buffering=0) as file:
            return int(file.read(128).split()[1]) * mmap.PAGESIZE
    except OSError:
        return 0


class Heap:
    """Trimmed pages cost a fault when they are used again, so it lets the process grow a little."""

    def __init__(self, slack_bytes: int) -> None:
        self._slack_bytes = slack_bytes
        self._unchecked_bytes = 0
        self._floor_bytes = _resident_bytes()

    def note_temporary(self, nbytes: int) -> None:
        self._unchecked_bytes += nbytes
        if _trim is None or self._unchecked_bytes < self._slack_bytes // 4:
            return
        self._unchecked_bytes = 0
        resident = _resident_bytes()
        self._floor_bytes = min(self._floor_bytes, resident)
        if resident > self._floor_bytes + self._slack_bytes:
            _trim(0)
            self._floor_bytes = _resident_bytes()
