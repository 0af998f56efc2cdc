"""Samples on disk: one flat file per array, read by row number."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from dinrec.inputs.mapped import Arrays, ArraysWriter
from dinrec.inputs.samples import Array, Lists, Samples, ranges
from dinrec.inputs.split import CHUNK_ROWS, Split

_PER_SAMPLE = ("numbers", "label", "weight", "group")
_SHUFFLE_BYTES = 16 << 20


class Store(Split):
    def __init__(self, folder: Path) -> None:
        self._arrays = arrays = Arrays(folder)
        self.digest = arrays.digest
        bags, histories = (
            {name: Lists(offsets, arrays.under(kind, name)) for name, offsets in arrays.under("offsets", kind).items()}
            for kind in ("bags", "histories")
        )
        numbers, label, weight, group = (arrays[field,] for field in _PER_SAMPLE)
        numbers = numbers.reshape(len(label), len(numbers) // max(len(label), 1))
        self.samples = Samples(
            arrays.under("ids"), bags, histories, numbers, label, weight, group, pointers=arrays.under("pointers")
        )

    def __len__(self) -> int:
        return len(self.samples)

    def take(self, rows: Array, draw: int = 0) -> Samples:
        samples = self.samples.take(rows)
        self._arrays.release()
        return samples

    def read_only(self, draw: int = 0) -> Iterator[Samples]:
        for start in range(0, len(self), CHUNK_ROWS):
            yield self.samples.between(start, start + CHUNK_ROWS)
            self._arrays.release()

    def weights(self, rows: Array) -> Array:
        return self.samples.weight[rows]

    def labels(self, rows: Array) -> Array:
        return self.samples.label[rows]

    def spans(self, history: str, rows: Array) -> tuple[Array, Array]:
        self._arrays.release()
        offsets = self.samples.histories[history].offsets
        return (starts := offsets[rows]), offsets[rows + 1] - starts

    def events(self, history: str) -> dict[str, Array]:
        return self.samples.histories[history].values

    def shuffled(self) -> Iterator[Samples]:
        """Every sample once, in blocks. A block takes one slice from each stretch of the store and mixes them."""
        blocks = max(1, -(-sum(array.nbytes for array in self._arrays.values()) // _SHUFFLE_BYTES))
        stretches = min(blocks, 256)
        random = np.random.default_rng(0)
        turns = random.integers(blocks, size=stretches)
        for block in range(blocks):
            slices = np.arange(stretches) * blocks + (block + turns) % blocks
            starts, ends = ((edge * (len(self) / (blocks * stretches))).round() for edge in (slices, slices + 1))
            yield self.take(random.permutation(ranges(starts.astype(int), (ends - starts).astype(int))))


class StoreWriter:
    def __init__(self, folder: Path) -> None:
        self._writer = ArraysWriter(folder)

    def append(self, samples: Samples) -> None:
        for field in _PER_SAMPLE:
            self._writer.append((field,), getattr(samples, field))
        for kind, arrays in (("ids", samples.ids), ("pointers", samples.pointers)):
            for name, array in arrays.items():
                self._writer.append((kind, name), array)
        for kind, group in (("bags", samples.bags), ("histories", samples.histories)):
            for name, lists in group.items():
                self._writer.append_offsets(("offsets", kind, name), lists.offsets)
                for feature, ids in lists.values.items():
                    self._writer.append((kind, name, feature), ids)

    def finish(self) -> Store:
        """After at least one `append`."""
        self._writer.finish()
        return Store(self._writer.folder)


def write_store(chunks: Iterable[Samples], folder: Path) -> Store:
    writer = StoreWriter(folder)
    for samples in chunks:
        writer.append(samples)
    return writer.finish()
