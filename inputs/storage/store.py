"""Samples on disk: one flat file per array, read by row number."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from dinrec.inputs.samples import Array, Samples, ranges
from dinrec.inputs.storage.arrays import Arrays, ArraysWriter
from dinrec.inputs.storage.flat import flatten, is_offsets, unflatten
from dinrec.inputs.storage.shuffle import Blocks
from dinrec.inputs.storage.split import CHUNK_ROWS, Split


class Store(Split):
    def __init__(self, folder: Path) -> None:
        self._arrays = Arrays(folder)
        self.samples, self.digest = unflatten(self._arrays), self._arrays.digest
        self.shares_histories = self.samples.shares_histories
        if self.shares_histories:
            self.rows_per_request = round(len(self) / (int(self.samples.owner[-1]) + 1))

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
        """Every sample once, in blocks."""
        blocks = Blocks(len(self), sum(array.nbytes for array in self._arrays.values()))
        for block in range(blocks.count):
            starts, ends = blocks.slices(block)
            yield self.take(blocks.random.permutation(ranges(starts, ends - starts)))


class StoreWriter:
    """For one process, and samples without histories, such as an event log's targets."""

    def __init__(self, folder: Path) -> None:
        self._writer = ArraysWriter(folder)

    def append(self, samples: Samples) -> None:
        assert not samples.histories
        for name, array in flatten(samples).items():
            if is_offsets(name):
                self._writer.append_offsets(name, array)
            else:
                self._writer.append(name, array)

    def finish(self) -> Store:
        """After at least one `append`."""
        self._writer.finish()
        return Store(self._writer.folder)


def write_store(chunks: Iterable[Samples], folder: Path) -> Store:
    writer = StoreWriter(folder)
    for samples in chunks:
        writer.append(samples)
    return writer.finish()
