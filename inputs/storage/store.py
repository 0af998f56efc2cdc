"""Samples on disk: one flat file per array, read by row number."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from dinrec.inputs.samples import Array, Lists, Samples, ranges, run_starts
from dinrec.inputs.storage.arrays import Arrays, ArraysWriter
from dinrec.inputs.storage.sharing import RequestFinder, histories_at
from dinrec.inputs.storage.split import CHUNK_ROWS, Split

_PER_SAMPLE = ("numbers", "label", "weight", "group")
_OWNERS = "owners"
"""A folder of its own. So rows that share nothing have the digest that older runs know them by."""
_SHUFFLE_BYTES = 16 << 20


class Store(Split):
    def __init__(self, folder: Path) -> None:
        self._arrays = arrays = Arrays(folder)
        histories = _lists(arrays, "histories")
        self._owners = Arrays(folder / _OWNERS) if histories else None
        count = len(arrays["label",])
        self.samples = Samples(
            ids=arrays.under("ids"),
            bags=_lists(arrays, "bags"),
            numbers=arrays["numbers",].reshape(count, len(arrays["numbers",]) // max(count, 1)),
            histories=histories,
            owner=self._owners["owner",] if self._owners else np.broadcast_to(0, count),
            label=arrays["label",],
            weight=arrays["weight",],
            group=arrays["group",],
            pointers=arrays.under("pointers"),
        )
        self.digest = arrays.digest
        self.shares_histories = self.samples.shares_histories
        if self._owners and self.shares_histories:
            self.digest += self._owners.digest
            self.rows_per_request = round(count / (int(self.samples.owner[-1]) + 1))

    def __len__(self) -> int:
        return len(self.samples)

    def take(self, rows: Array, draw: int = 0) -> Samples:
        samples = self.samples.take(rows)
        self.release()
        return samples

    def read_only(self, draw: int = 0) -> Iterator[Samples]:
        for start in range(0, len(self), CHUNK_ROWS):
            yield self.samples.between(start, start + CHUNK_ROWS)
            self.release()

    def release(self) -> None:
        self._arrays.release()
        if self._owners:
            self._owners.release()

    def weights(self, rows: Array) -> Array:
        return self.samples.weight[rows]

    def labels(self, rows: Array) -> Array:
        return self.samples.label[rows]

    def requests(self, rows: Array) -> Array:
        return self.samples.owner[rows]

    def spans(self, history: str, rows: Array) -> tuple[Array, Array]:
        self.release()
        return self.samples.histories[history].spans(self.requests(rows))

    def events(self, history: str) -> dict[str, Array]:
        return self.samples.histories[history].values

    def shuffled(self) -> Iterator[Samples]:
        """Every request once, in blocks. A block takes one slice from each stretch of the store and mixes them."""
        blocks = max(1, -(-sum(array.nbytes for array in self._arrays.values()) // _SHUFFLE_BYTES))
        stretches = min(blocks, 256)
        rows_per_slice = len(self) / (blocks * stretches)
        random = np.random.default_rng(0)
        turns = random.integers(blocks, size=stretches)
        for block in range(blocks):
            slices = np.arange(stretches) * blocks + (block + turns) % blocks
            starts = self._at_request_starts((slices * rows_per_slice).round().astype(int))
            ends = self._at_request_starts(((slices + 1) * rows_per_slice).round().astype(int))
            yield self.take(self._mixed(ranges(starts, ends - starts), random))

    def _at_request_starts(self, rows: Array) -> Array:
        """For each row, the first from there on that starts a request."""
        if not self.shares_histories:
            return rows
        owner = self.samples.owner
        return np.where(rows > 0, np.searchsorted(owner, owner[rows - 1], side="right"), 0)

    def _mixed(self, rows: Array, random: np.random.Generator) -> Array:
        if not self.shares_histories:
            return random.permutation(rows)
        firsts = np.flatnonzero(run_starts(self.requests(rows)))
        sizes = np.diff(firsts, append=len(rows))
        order = random.permutation(len(firsts))
        return rows[ranges(firsts[order], sizes[order])]


class StoreWriter:
    """If told to `find_requests`, it takes unshared samples, and stores the equal histories of neighbours once."""

    def __init__(self, folder: Path, *, find_requests: bool = False) -> None:
        self._writer = ArraysWriter(folder)
        self._owners: ArraysWriter | None = None
        self._finder = RequestFinder() if find_requests else None
        self._requests = 0

    def append(self, samples: Samples) -> None:
        for field in _PER_SAMPLE:
            self._writer.append((field,), getattr(samples, field))
        for kind, arrays in (("ids", samples.ids), ("pointers", samples.pointers)):
            for name, array in arrays.items():
                self._writer.append((kind, name), array)
        self._append_lists("bags", samples.bags)
        if samples.histories:
            self._append_requests(samples)

    def finish(self) -> Store:
        """After at least one `append`."""
        self._writer.finish()
        if self._owners:
            self._owners.finish()
        return Store(self._writer.folder)

    def _append_requests(self, samples: Samples) -> None:
        if self._finder:
            starts = self._finder.starts(samples)
            self._append_lists("histories", histories_at(samples, starts))
        else:
            starts = run_starts(samples.owner)
            self._append_lists("histories", samples.histories)
        self._owners = self._owners or ArraysWriter(self._writer.folder / _OWNERS)
        self._owners.append(("owner",), self._requests - 1 + np.cumsum(starts))
        self._requests += int(starts.sum())

    def _append_lists(self, kind: str, named: dict[str, Lists]) -> None:
        for name, lists in named.items():
            self._writer.append_offsets(("offsets", kind, name), lists.offsets)
            for feature, ids in lists.values.items():
                self._writer.append((kind, name, feature), ids)


def write_store(chunks: Iterable[Samples], folder: Path, *, find_requests: bool = False) -> Store:
    writer = StoreWriter(folder, find_requests=find_requests)
    for samples in chunks:
        writer.append(samples)
    return writer.finish()


def _lists(arrays: Arrays, kind: str) -> dict[str, Lists]:
    return {name: Lists(offsets, arrays.under(kind, name)) for name, offsets in arrays.under("offsets", kind).items()}
