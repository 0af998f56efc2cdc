"""Numbering keys as they come, and counting the samples that contain each, so that files are read only once.

These codes are provisional. Table rows are known only when all workers' counts have been added up.
"""

from collections.abc import Sequence

import numpy as np

from dinrec.inputs.fields.keys import are_plain_integers, mix
from dinrec.inputs.fields.parsing import Numbered
from dinrec.inputs.reading.ids import CodedIds, Ids
from dinrec.inputs.samples import Array, Samples
from dinrec.inputs.system.compiled import LOOK_AHEAD, compiled, prefetch, read_only, take

_SLOT = np.dtype([("key", "<u8"), ("code", "<i4")])
"""Its code is 0 while it is empty, and else one more than the key's."""
_FIRST_CAPACITY = 1 << 10
_SPREAD = np.uint64(0x9E3779B97F4A7C15)


class KeyTable:
    """An open-addressed table from keys to 0, 1, 2 and so on, in the order of their first appearance."""

    def __init__(self) -> None:
        self._size = 0
        self._keys = np.empty(0, np.uint64)
        self._grow(_FIRST_CAPACITY)

    @property
    def keys(self) -> Array:
        """By code."""
        return self._keys[: self._size]

    def codes(self, keys: Array) -> Array:
        codes, done = np.empty(len(keys), np.int32), 0
        while True:
            more, self._size = _number(read_only(keys[done:]), codes[done:], self._slots, self._keys, self._size)
            done += more
            if done == len(keys):
                return codes
            self._grow(2 * len(self._keys))

    def _grow(self, capacity: int) -> None:
        known = self.keys
        self._slots, self._keys, self._size = np.zeros(2 * capacity, _SLOT), np.empty(capacity, np.uint64), 0
        self.codes(known)


class Dictionary:
    """One feature's keys, or for a hashed feature its buckets, with their counts."""

    def __init__(self, buckets: int | None) -> None:
        self._buckets = buckets
        self._keys, self._bucket_keys = KeyTable(), KeyTable()
        self._bucket_of = np.empty(0, np.int32)
        """For each key's code, its bucket's."""
        self._tallies = np.empty((0, 2), np.int32)
        """For each code, the number of samples that contain it, and the last of them, counted from 1."""
        self.samples = 0

    def __len__(self) -> int:
        return len(self._keys.keys)

    @property
    def keys(self) -> Array:
        """By code."""
        return (self._bucket_keys if self._buckets else self._keys).keys

    @property
    def unhashed(self) -> Array | None:
        return self._keys.keys if self._buckets else None

    @property
    def counts(self) -> Array:
        return _with_room(self._tallies, len(self.keys))[: len(self.keys), 0]

    def number(self, columns: Sequence[Ids]) -> Numbered:
        return Numbered(list(map(self._codes_of, columns)), self.keys, self.unhashed)

    def count(self, samples: Samples, feature: str) -> None:
        """Add unshared samples, whose ids are codes."""
        arrays, all_offsets, start = [], [], 0
        for codes, lists in samples.lookups(feature):
            arrays.append(codes)
            all_offsets.append(start + (np.arange(len(codes) + 1) if lists is None else lists.offsets))
            start += len(codes)
        self._tallies = _with_room(self._tallies, len(self.keys))
        _count(np.concatenate(arrays), np.stack(all_offsets), self._tallies, self.samples)
        self.samples += len(samples)

    def _codes_of(self, ids: Ids) -> Array:
        if isinstance(ids, CodedIds):
            return take(self._codes(ids.keys), ids.codes)
        if are_plain_integers(ids.values):
            return self._codes(_mixed(read_only(ids.values.to_numpy().astype(np.int64, copy=False))))
        return self._codes(ids.each())

    def _codes(self, keys: Array) -> Array:
        known = len(self)
        codes = self._keys.codes(keys)
        if not self._buckets:
            return codes
        self._bucket_of = _with_room(self._bucket_of, len(self))
        new_buckets = self._keys.keys[known:] % np.uint64(self._buckets)
        self._bucket_of[known : len(self)] = self._bucket_keys.codes(new_buckets)
        return take(self._bucket_of, codes)


def _with_room(array: Array, rows: int) -> Array:
    """At least so many rows, the new ones zero. It grows by doubling."""
    if len(array) >= rows:
        return array
    larger = np.zeros((2 * rows, *array.shape[1:]), array.dtype)
    larger[: len(array)] = array
    return larger


_mix = compiled(mix)


@compiled
def _mixed(numbers: Array) -> Array:
    keys = np.empty(len(numbers), np.uint64)
    for i in range(len(numbers)):
        keys[i] = _mix(np.uint64(numbers[i]))
    return keys


@compiled
def _number(keys: Array, codes: Array, slots: Array, known: Array, size: int) -> tuple[int, int]:
    """Returns how many keys it has numbered before `known` was full, and the new size."""
    mask, shift = np.uint64(len(slots) - 1), np.uint64(32)
    for i in range(len(keys)):
        if i + LOOK_AHEAD < len(keys):
            prefetch(slots, (keys[i + LOOK_AHEAD] * _SPREAD >> shift) & mask)
        key = keys[i]
        at = (key * _SPREAD >> shift) & mask
        while slots[at].code and slots[at].key != key:
            at = (at + np.uint64(1)) & mask
        if not slots[at].code:
            if size == len(known):
                return i, size
            known[size] = key
            size += 1
            slots[at].key, slots[at].code = key, size
        codes[i] = slots[at].code - 1
    return len(keys), size


@compiled
def _count(codes: Array, offsets: Array, tallies: Array, samples_before: int) -> None:
    """`offsets` has a row for each column of the feature. A sample counts once, in however many of them an id is."""
    for sample in range(offsets.shape[1] - 1):
        number = samples_before + sample + 1
        for column in range(len(offsets)):
            for i in range(offsets[column, sample], offsets[column, sample + 1]):
                if i + LOOK_AHEAD < len(codes):
                    prefetch(tallies, 2 * codes[i + LOOK_AHEAD])
                code = np.uint32(codes[i])
                tallies[code, 0] += tallies[code, 1] != number
                tallies[code, 1] = number
