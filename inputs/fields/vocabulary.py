"""Which table row an id has, and how many training samples contain it."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from dinrec.inputs.config import MAX_TABLE_ROWS, Feature
from dinrec.inputs.errors import UserError
from dinrec.inputs.fields.keys import locate
from dinrec.inputs.fields.tally import Tally, entries, keys_below, merge_ranges
from dinrec.inputs.samples import Array
from dinrec.inputs.storage.arrays import Mapped
from dinrec.inputs.storage.checksums import Damaged
from dinrec.inputs.storage.shared import SharedWriter
from dinrec.inputs.system.workers import Workers

UNSEEN = 0
"""The row of every id that is not in the vocabulary."""


class Vocabulary:
    """`STEM.keys` holds the sorted keys of rows 1, 2, ...; `STEM.counts` holds n_j for every row.

    A hashed feature has counts alone: its keys already are rows.
    """

    def __init__(self, stem: Path, feature: Feature) -> None:
        self.buckets, self.hashed = feature.hash, feature.hash is not None
        self._keys = Mapped(stem.with_suffix(".keys"), "<u8")
        self._counts = Mapped(stem.with_suffix(".counts"), "<f4")
        self.counts = self._counts.array
        if len(self.counts) != (feature.hash or len(self._keys.array) + 1):
            raise Damaged.at(stem.parent)

    def __len__(self) -> int:
        return len(self.counts)

    def rows(self, keys: Array) -> Array:
        if self.hashed:
            return keys.astype(np.int32)
        index, known = locate(self._keys.array, keys)
        return np.where(known, index + 1, UNSEEN).astype(np.int32)

    def release(self) -> None:
        self._keys.release()
        self._counts.release()

    def key_of(self, row: int) -> np.uint64:
        return self._keys.array[row - 1]

    def entries(self, size: int = 1 << 20) -> Iterator[tuple[Array, Array]]:
        """Sorted keys with their counts, a block at a time."""
        for start in range(not self.hashed, len(self), size):
            counts = self.counts[start : start + size]
            yield (
                np.arange(start, start + len(counts), dtype=np.uint64)
                if self.hashed
                else self._keys.array[start - 1 :][:size],
                counts,
            )

    def rows_in(self, other: "Vocabulary", rows: Array) -> tuple[Array, Array]:
        """Which of these rows stand for an id that `other` has too, and its rows for them."""
        if self.hashed or not len(self._keys.array):
            return np.ones(len(rows), bool), rows
        theirs = np.where(rows == UNSEEN, UNSEEN, other.rows(self._keys.array[rows - 1]))
        known = (theirs != UNSEEN) | (rows == UNSEEN)
        return known, theirs[known].astype(np.int64)

    def record_unseen(self, samples: float) -> None:
        """Set the unseen row's count, which is known only once the training rows are encoded."""
        with self._counts.path.open("r+b") as file:
            file.write(np.array(samples, "<f4").tobytes())


def write_vocabulary(
    scratch: Path, tallies: Sequence[Tally], stem: Path, name: str, feature: Feature, workers: Workers
) -> int:
    """Each worker adds up one group of key ranges at a time. Returns the distinct keys, also under `min_count`."""
    keys_file, counts_file = f"{stem.name}.keys", f"{stem.name}.counts"
    writer, groups, distinct = SharedWriter(stem.parent, workers), merge_ranges(tallies, feature.hash), 0
    unseen_row = np.zeros(0 if feature.hash else 1, "<f4")
    writer.append({keys_file: np.empty(0, "<u8"), counts_file: unseen_row} if workers.leads else {})
    for mine in range(workers.rank, len(groups) + -len(groups) % workers.size, workers.size):
        if mine >= len(groups):
            writer.append({})
            continue
        keys, counts = entries(scratch, tallies, groups[mine])
        if feature.hash:
            buckets = keys_below(groups[mine], feature.hash)
            counts = np.bincount(keys.astype(np.int64) - buckets.start, counts, len(buckets))
            writer.append({counts_file: counts.astype("<f4")})
        else:
            keys, index = np.unique(keys, return_inverse=True)
            counts = np.bincount(index, counts, len(keys))
            frequent = np.ceil(counts) >= feature.min_count  # an expected count may be a fraction
            writer.append({keys_file: keys[frequent], counts_file: counts[frequent].astype("<f4")})
        distinct += int(np.count_nonzero(counts))
    if writer.written.sizes[counts_file] // 4 > MAX_TABLE_ROWS:
        raise UserError(f"features.{name}: over {MAX_TABLE_ROWS:,} ids; set min_count or hash")
    return sum(workers.from_all(distinct))
