"""Flat files as read-only arrays, which all ranks of a machine share through the page cache."""

import json
import mmap
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import DTypeLike

from dinrec.inputs.samples import Array
from dinrec.inputs.storage.cache import fingerprint
from dinrec.inputs.storage.checksums import digest_of, verify_files

_RESIDENT_BYTES = 16 << 20
_WRITE_BYTES = 64 << 10

Name = tuple[str, ...]


class Mapped:
    def __init__(self, path: Path, dtype: DTypeLike) -> None:
        self.path = path
        with path.open("rb") as file:
            self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if path.stat().st_size else None
        self.array: Array = np.frombuffer(self._map or b"", dtype)

    def release(self) -> None:
        """Hand a large file's pages back to the page cache, so that reading it all doesn't grow the process."""
        if self._map and len(self._map) > _RESIDENT_BYTES:
            self._map.madvise(mmap.MADV_DONTNEED)


class Arrays(dict[Name, Array]):
    """A folder of named arrays."""

    def __init__(self, folder: Path) -> None:
        manifest = json.loads((folder / "arrays.json").read_text())
        self.digest: str = manifest["digest"]
        self._files = [Mapped(folder / array_file(i), dtype) for i, (_, dtype) in enumerate(manifest["arrays"])]
        super().__init__({tuple(name): f.array for (name, _), f in zip(manifest["arrays"], self._files, strict=True)})

    def under(self, *prefix: str) -> dict[str, Array]:
        return under(self, *prefix)

    def release(self) -> None:
        for file in self._files:
            file.release()


class ArraysWriter:
    """Builds `Arrays` piece by piece. The result, its digest included, doesn't depend on the pieces' sizes."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True)
        self.folder = folder
        self._arrays: dict[Name, tuple[int, str, xxhash.xxh3_64]] = {}
        self._ends: dict[Name, int] = {}

    def append(self, name: Name, piece: Array) -> None:
        number, _, digest = self._arrays.setdefault(name, (len(self._arrays), piece.dtype.str, xxhash.xxh3_64()))
        piece = np.ascontiguousarray(piece)
        digest.update(piece.data)
        with (self.folder / array_file(number)).open("ab") as file:
            write_at(file.fileno(), file.tell(), piece)

    def append_offsets(self, name: Name, offsets: Array) -> None:
        """Offsets that start at 0, shifted to go on from the earlier pieces."""
        self.append(name, offsets[1:] + self._ends[name] if name in self._ends else offsets)
        self._ends[name] = self._ends.get(name, 0) + int(offsets[-1])

    def finish(self) -> Arrays:
        types = [(name, dtype) for name, (_, dtype, _) in self._arrays.items()]
        write_manifest(self.folder, types, {name: digest.hexdigest() for name, (_, _, digest) in self._arrays.items()})
        return Arrays(self.folder)


def under(arrays: Mapping[Name, Array], *prefix: str) -> dict[str, Array]:
    return {name[-1]: array for name, array in arrays.items() if name[:-1] == prefix}


def array_file(number: int) -> str:
    return f"{number}.bin"


def write_manifest(folder: Path, types: Sequence[tuple[Name, str]], digests: Mapping[Name, str]) -> None:
    (folder / "arrays.json").write_text(json.dumps({"digest": _digest(digests.items()), "arrays": types}))


def write_at(descriptor: int, position: int, array: Array) -> None:
    """In small writes. The page cache keeps a write in one piece, and reading any byte of it then maps all of it."""
    data, done = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data, 0
    while done < len(data):
        done += os.pwrite(descriptor, data[done : done + _WRITE_BYTES], position + done)


def verify_arrays(folder: Path) -> None:
    """Check `Arrays` against their own digest."""
    manifest = json.loads((folder / "arrays.json").read_text())
    names = [name for name, _ in manifest["arrays"]]

    def digest(paths: Sequence[Path]) -> str:
        return _digest((name, digest_of([path])) for name, path in zip(names, paths, strict=True))

    verify_files(folder, [folder / array_file(i) for i in range(len(names))], manifest["digest"], digest)


def _digest(arrays: Iterable[tuple[Name, str]]) -> str:
    return fingerprint([(name, int(digest, 16)) for name, digest in arrays])
