"""Host memory that kernels may touch."""

import ctypes
import threading

import numpy as np

_ALIGNMENT = 256  # as cudaMalloc gives
_GAP = 4096  # on each side, so that an overrun does not land in another array
_MAX_REGIONS = 1 << 20
_MOST_FILLED = 1 << 28  # bytes. Pages that nothing touches cost nothing.


class Allocation:
    def __init__(self, size: int) -> None:
        try:
            self._bytes = np.zeros(size + 2 * _GAP + _ALIGNMENT, np.uint8)
        except (MemoryError, ValueError):
            raise MemoryError(f"the CPU device cannot allocate {size:,} bytes") from None
        self.size = size
        self.pointer = -(-(self._bytes.ctypes.data + _GAP) // _ALIGNMENT) * _ALIGNMENT

    def fill(self, word: int) -> None:
        start = self.pointer - self._bytes.ctypes.data
        self._bytes[start : start + min(self.size, _MOST_FILLED) // 4 * 4].view(np.uint32)[:] = word

    def grown(self, size: int) -> "Allocation":
        larger = Allocation(size)
        ctypes.memmove(larger.pointer, self.pointer, self.size)
        return larger


class _Table:
    """Every live array, for pointers that a kernel finds in memory or is given as integers."""

    def __init__(self) -> None:
        # It never moves, since kernels read it while other threads allocate. Unused pages are free.
        self.rows = np.zeros((_MAX_REGIONS, 3), np.uint64)
        self.pointer, self.count = self.rows.ctypes.data, 0
        self.free: list[int] = []
        self._lock = threading.Lock()

    def claim(self) -> int:
        with self._lock:
            if self.free:
                return self.free.pop()
            if self.count == _MAX_REGIONS:
                raise MemoryError(f"the CPU device holds at most {_MAX_REGIONS:,} arrays")
            self.count += 1
            return self.count - 1


TABLE = _Table()


class Registration:
    """Lets kernels use a range of addresses for as long as this object lives."""

    _row: int | None = None

    def __init__(self, start: int, length: int, writable: bool) -> None:
        self._table, self._row = TABLE, TABLE.claim()
        TABLE.rows[self._row] = start, length, writable

    def __del__(self) -> None:
        if self._row is not None:
            self._table.rows[self._row, 1] = 0
            self._table.free.append(self._row)
