"""Which table row an id has, and how many training samples contain it."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from dinrec.inputs.config import MAX_TABLE_ROWS, Feature
from dinrec.inputs.errors import UserError
from dinrec.inputs.fields.keys import locate
from dinrec.inputs.fields.tally import Tally
from dinrec.inputs.samples import Array
from dinrec.inputs.storage.arrays import Mapped
from dinrec.inputs.storage.checksums import Damaged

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


def write_vocabulary(tally: Tally, stem: Path, name: str, feature: Feature) -> int:
    """Returns the number of distinct keys, including those under `min_count`."""
    distinct = 0
    with stem.with_suffix(".keys").open("wb") as known, stem.with_suffix(".counts").open("wb") as n:
        if not feature.hash:
            n.write(np.zeros(1, "<f4").tobytes())
        for keys, counts, span in tally.totals():
            distinct += len(keys)
            if feature.hash:
                counts = np.bincount(keys.astype(np.int64) - span.start, counts, len(span))
            else:
                frequent = np.ceil(counts) >= feature.min_count  # an expected count may be a fraction
                known.write(keys[frequent].tobytes())
                counts = counts[frequent]
            n.write(counts.astype("<f4").tobytes())
        if n.tell() // 4 > MAX_TABLE_ROWS:
            raise UserError(f"features.{name}: over {MAX_TABLE_ROWS:,} ids; set min_count or hash")
    return distinct
