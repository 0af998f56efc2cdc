"""Flat files as read-only arrays, which all ranks of a machine share through the page cache."""

import mmap
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from dinrec.inputs.samples import Array

RESIDENT_BYTES = 16 << 20


class Mapped:
    def __init__(self, path: Path, dtype: DTypeLike) -> None:
        self.path = path
        with path.open("rb") as file:
            self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if path.stat().st_size else None
        self.array: Array = np.frombuffer(self._map or b"", dtype)

    def release(self) -> None:
        """Hand a large file's pages back to the page cache, so that reading it all doesn't grow the process."""
        if self._map and len(self._map) > RESIDENT_BYTES:
            self._map.madvise(mmap.MADV_DONTNEED)
