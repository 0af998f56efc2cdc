"""Adding up counts by key on disk, so that memory doesn't grow with the number of distinct keys."""

import os
import tempfile
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import numpy as np

from dinrec.inputs.samples import Array

_ENTRY = np.dtype([("key", "<u8"), ("count", "<f4")])
_PARTS = 256
_MERGE_KEYS = 1 << 20


class Tally:
    """For keys that spread evenly below `limit`, or over all 64 bits."""

    def __init__(self, folder: Path, limit: int | None = None) -> None:
        self._spill = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._edges = [(limit or 2**64) * i // _PARTS for i in range(_PARTS + 1)]
        self._limit, self._size = limit, 0
        self._cuts: list[Array] = []

    def add(self, keys: Array, counts: Array) -> None:
        """Add one chunk's sorted keys."""
        entries = np.empty(len(keys), _ENTRY)
        entries["key"], entries["count"] = keys, counts
        entries = entries[counts > 0]
        self._spill.write(entries.tobytes())
        cuts = np.searchsorted(entries["key"], np.array(self._edges[:-1], np.uint64))
        self._cuts.append(np.append(cuts, len(entries)) + self._size)
        self._size += len(entries)

    def totals(self) -> Iterator[tuple[Array, Array, range]]:
        """Sorted keys with their totals, one range of keys after another. This ends the tally."""
        step = max(1, min(_PARTS, _PARTS * _MERGE_KEYS // max(self._size, self._limit or 1)))
        with self._spill as spill:
            spill.flush()
            for low, high in pairwise([*range(0, _PARTS, step), _PARTS]):
                spans = ((cuts[high] - cuts[low], cuts[low]) for cuts in self._cuts)
                pieces = (os.pread(spill.fileno(), n * _ENTRY.itemsize, at * _ENTRY.itemsize) for n, at in spans)
                entries = np.frombuffer(b"".join(pieces), _ENTRY)
                keys, index = np.unique(entries["key"], return_inverse=True)
                yield keys, np.bincount(index, entries["count"], len(keys)), range(self._edges[low], self._edges[high])
