"""Which table row an id has, and how many training samples contain it."""

from itertools import pairwise
from pathlib import Path

import numpy as np

from dinrec.inputs.config import MAX_TABLE_ROWS, Feature
from dinrec.inputs.errors import UserError
from dinrec.inputs.mapped import Mapped
from dinrec.inputs.samples import Array

UNSEEN = 0
"""The row of every id that is not in the vocabulary."""

_TALLY = np.dtype([("key", "<u8"), ("count", "<u4")])
_PARTS = 256
_MERGE_KEYS = 1 << 20


class Vocabulary:
    """`STEM.keys` holds the sorted keys of rows 1, 2, ...; `STEM.counts` holds n_j for every row.

    A hashed feature has counts alone: its keys already are rows.
    """

    def __init__(self, stem: Path, feature: Feature) -> None:
        self.hashed = feature.hash is not None
        self._keys = Mapped(stem.with_suffix(".keys"), "<u8")
        self._counts = Mapped(stem.with_suffix(".counts"), "<f4")
        self.counts = self._counts.array

    def __len__(self) -> int:
        return len(self.counts)

    def rows(self, keys: Array) -> Array:
        known = self._keys.array
        if self.hashed:
            return keys.astype(np.int32)
        if not len(known):
            return np.full(len(keys), UNSEEN, np.int32)
        at = np.searchsorted(known, keys)
        return np.where(known.take(at, mode="clip") == keys, at + 1, UNSEEN).astype(np.int32)

    def record_unseen(self, samples: int) -> None:
        """Set the unseen row's count, which is known only once the training rows are encoded."""
        with self._counts.path.open("r+b") as file:
            file.write(np.array(samples, "<f4").tobytes())


class Tally:
    """Adds up counts by key on disk, so that memory doesn't grow with the number of distinct ids."""

    def __init__(self, stem: Path, name: str, feature: Feature) -> None:
        self._stem, self._name, self._feature = stem, name, feature
        self._spill = stem.with_suffix(".tally")
        self._edges = np.array([(feature.hash or 2**64) * i // _PARTS for i in range(_PARTS)], np.uint64)
        self._cuts: list[Array] = []
        self._size = 0

    def add(self, keys: Array, counts: Array) -> None:
        """Add one chunk's sorted keys."""
        entries = np.empty(len(keys), _TALLY)
        entries["key"], entries["count"] = keys, counts
        with self._spill.open("ab") as file:
            file.write(entries.tobytes())
        self._cuts.append(np.append(np.searchsorted(keys, self._edges), len(keys)) + self._size)
        self._size += len(keys)

    def finish(self) -> None:
        """Write the vocabulary's files, one range of keys at a time."""
        buckets = self._feature.hash
        step = max(1, min(_PARTS, _PARTS * _MERGE_KEYS // max(self._size, buckets or 1)))
        edges = [*self._edges.tolist(), buckets or 0]
        with (
            self._stem.with_suffix(".keys").open("wb") as known,
            self._stem.with_suffix(".counts").open("wb") as n,
        ):
            if not buckets:
                n.write(np.zeros(1, "<f4").tobytes())
            for low, high in pairwise([*range(0, _PARTS, step), _PARTS]):
                keys, counts = self._merge(low, high)
                if buckets:
                    counts = np.bincount(keys.astype(np.int64) - edges[low], counts, edges[high] - edges[low])
                else:
                    frequent = counts >= self._feature.min_count
                    known.write(keys[frequent].tobytes())
                    counts = counts[frequent]
                n.write(counts.astype("<f4").tobytes())
            if n.tell() // 4 > MAX_TABLE_ROWS:
                raise UserError(f"features.{self._name}: over {MAX_TABLE_ROWS:,} ids; set min_count or hash")
        self._spill.unlink()

    def _merge(self, low: int, high: int) -> tuple[Array, Array]:
        with self._spill.open("rb") as file:
            pieces = []
            for cuts in self._cuts:
                file.seek(cuts[low] * _TALLY.itemsize)
                pieces.append(file.read((cuts[high] - cuts[low]) * _TALLY.itemsize))
        entries = np.frombuffer(b"".join(pieces), _TALLY)
        keys, index = np.unique(entries["key"], return_inverse=True)
        return keys, np.bincount(index, entries["count"], len(keys))
