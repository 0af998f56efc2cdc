"""Counts by key, on disk. They are added up one range of keys at a time, so no process holds all the keys."""

from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dinrec.inputs.samples import Array, offsets_of

_RANGES = 4096
_MERGE_KEYS = 1 << 18


class Tally(NamedTuple):
    """Where in a folder some counts lie: the offsets of the ranges, then the keys by range, and then their counts."""

    file: str
    start: int
    size: int

    @property
    def end(self) -> int:
        return self._counts_start + 4 * self.size

    def keys(self, folder: Path, ranges: range = range(_RANGES)) -> Array:
        return self._read(folder, ranges, self._keys_start, np.dtype("<u8"))

    def counts(self, folder: Path, ranges: range) -> Array:
        return self._read(folder, ranges, self._counts_start, np.dtype("<f4"))

    @property
    def _keys_start(self) -> int:
        return self.start + 8 * (_RANGES + 1)

    @property
    def _counts_start(self) -> int:
        return self._keys_start + 8 * self.size

    def _read(self, folder: Path, ranges: range, array_start: int, dtype: np.dtype) -> Array:
        offsets = np.fromfile(folder / self.file, "<i8", len(ranges) + 1, offset=self.start + 8 * ranges.start)
        first, count = offsets[0], offsets[-1] - offsets[0]
        return np.fromfile(folder / self.file, dtype, count, offset=array_start + first * dtype.itemsize)


def append_tally(path: Path, keys: Array, counts: Array | None, limit: int | None) -> tuple[Tally, Array]:
    """For distinct keys that spread evenly below `limit`, or over all 64 bits. Also returns their order in the file."""
    ranges = (keys * np.uint64(_RANGES) // np.uint64(limit) if limit else keys >> np.uint64(52)).astype(np.uint16)
    order = np.argsort(ranges, kind="stable")
    with path.open("ab") as file:
        tally = Tally(path.name, file.tell(), len(keys))
        file.write(offsets_of(np.bincount(ranges, minlength=_RANGES)).data)
        file.write(keys.take(order).data)
        if counts is not None:
            file.write(counts.take(order).astype("<f4").data)
    return tally, order


def merge_ranges(tallies: Sequence[Tally], limit: int | None) -> list[range]:
    """All ranges, in groups that are small enough to add up in memory."""
    entries = max(sum(tally.size for tally in tallies), limit or 1)
    step = max(1, min(_RANGES, _RANGES * _MERGE_KEYS // entries))
    return [range(low, high) for low, high in pairwise([*range(0, _RANGES, step), _RANGES])]


def entries(folder: Path, tallies: Sequence[Tally], ranges: range) -> tuple[Array, Array]:
    """All keys in these ranges and their counts, as they lie."""
    counts = np.concatenate([np.empty(0, "<f4"), *(tally.counts(folder, ranges) for tally in tallies)])
    return keys_in(folder, tallies, ranges), counts


def keys_in(folder: Path, tallies: Sequence[Tally], ranges: range) -> Array:
    return np.concatenate([np.empty(0, "<u8"), *(tally.keys(folder, ranges) for tally in tallies)])


def keys_below(ranges: range, limit: int) -> range:
    """The keys that these ranges stand for, where keys lie below `limit`."""
    return range(-(-ranges.start * limit // _RANGES), -(-ranges.stop * limit // _RANGES))
