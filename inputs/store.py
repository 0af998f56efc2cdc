"""A split's samples on disk: one flat file per array, read by row number."""

import io
import json
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import xxhash

from dinrec.inputs.mapped import Mapped
from dinrec.inputs.samples import Array, Lists, Samples, ranges

_PER_SAMPLE = ("numbers", "label", "weight", "group")
_SHUFFLE_BYTES = 16 << 20
_WRITE_BYTES = 64 << 10

Name = tuple[str, ...]


class Store:
    def __init__(self, folder: Path) -> None:
        manifest = json.loads((folder / "store.json").read_text())
        self.digest: str = manifest["digest"]
        """A hash of the samples, in their order."""
        self._files = {
            tuple(name): Mapped(folder / f"{i}.bin", dtype) for i, (name, dtype) in enumerate(manifest["arrays"])
        }
        self._rows: int = manifest["rows"]
        self.samples = _assemble({name: file.array for name, file in self._files.items()}, self._rows)

    def __len__(self) -> int:
        return self._rows

    def take(self, rows: Array) -> Samples:
        samples = self.samples.take(rows)
        self.release()
        return samples

    def release(self) -> None:
        """Let go of the pages read so far."""
        for file in self._files.values():
            file.release()

    def shuffled(self) -> Iterator[Samples]:
        """Every sample once, in blocks. A block takes one slice from each stretch of the store and mixes them."""
        size = sum(file.array.nbytes for file in self._files.values())
        blocks = max(1, -(-size // _SHUFFLE_BYTES))
        stretches = min(blocks, 256)
        random = np.random.default_rng(0)
        turns = random.integers(blocks, size=stretches)
        for block in range(blocks):
            slices = np.arange(stretches) * blocks + (block + turns) % blocks
            starts, ends = ((edge * (len(self) / (blocks * stretches))).round() for edge in (slices, slices + 1))
            yield self.take(random.permutation(ranges(starts.astype(int), (ends - starts).astype(int))))

    def in_order(self, rows: int) -> Iterator[Samples]:
        for start in range(0, len(self), rows):
            yield self.take(np.arange(start, min(start + rows, len(self))))


def write_store(chunks: Iterable[Samples], folder: Path) -> Store:
    """Write at least one chunk. The result doesn't depend on where the chunks were cut."""
    folder.mkdir()
    dtypes: dict[Name, str] = {}
    hashes: dict[Name, xxhash.xxh3_64] = {}
    ends: dict[Name, int] = {}
    rows = 0
    for samples in chunks:
        rows += len(samples)
        for i, (name, array) in enumerate(_flatten(samples)):
            if name[0] == "offsets":
                array = array[1:] + ends[name] if name in ends else array
                ends[name] = array[-1] if len(array) else ends[name]
            array = np.ascontiguousarray(array).ravel()
            dtypes[name] = array.dtype.str
            hashes.setdefault(name, xxhash.xxh3_64()).update(array.data)
            with (folder / f"{i}.bin").open("ab") as file:
                # The page cache keeps a write in one piece, and reading any byte of it then maps all of it.
                shutil.copyfileobj(io.BytesIO(array.data), file, _WRITE_BYTES)
    digest = xxhash.xxh3_64_hexdigest(repr([(name, h.intdigest()) for name, h in hashes.items()]).encode())
    (folder / "store.json").write_text(json.dumps({"rows": rows, "digest": digest, "arrays": [*dtypes.items()]}))
    return Store(folder)


def _flatten(samples: Samples) -> Iterator[tuple[Name, Array]]:
    for field in _PER_SAMPLE:
        yield (field,), getattr(samples, field)
    for feature, ids in samples.ids.items():
        yield ("ids", feature), ids
    for kind, group in (("bags", samples.bags), ("histories", samples.histories)):
        for name, lists in group.items():
            yield ("offsets", kind, name), lists.offsets
            for feature, ids in lists.values.items():
                yield ("values", kind, name, feature), ids


def _assemble(arrays: dict[Name, Array], rows: int) -> Samples:
    def under(*prefix: str) -> dict[str, Array]:
        return {name[-1]: array for name, array in arrays.items() if name[:-1] == prefix}

    def lists(kind: str) -> dict[str, Lists]:
        return {name: Lists(offsets, under("values", kind, name)) for name, offsets in under("offsets", kind).items()}

    numbers, label, weight, group = (arrays[field,] for field in _PER_SAMPLE)
    numbers = numbers.reshape(rows, len(numbers) // max(rows, 1))
    return Samples(under("ids"), lists("bags"), lists("histories"), numbers, label, weight, group)
