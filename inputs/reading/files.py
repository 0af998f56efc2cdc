"""Finding the files that a job names."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from os import PathLike, fspath
from pathlib import Path, PurePosixPath
from typing import IO, Any
from urllib.parse import unquote

import fsspec
import pyarrow as pa

from dinrec.inputs.errors import UserError

Data = Any
"""A path, folder, glob or URL, a list of them, an Arrow table or a DataFrame."""


@dataclass(frozen=True)
class File:
    system: fsspec.AbstractFileSystem
    path: str
    partitions: dict[str, str | None] = field(default_factory=dict)
    """The columns that Hive keeps in folder names, such as day=2024-01-31."""

    def stamp(self) -> str:
        """A value that changes whenever the file does."""
        return f"{self.path} {self.system.ukey(self.path)}"

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """Decompressed, if the name ends in .gz, .bz2, .xz, .zst or .zip."""
        with self.system.open(self.path, "rb") as raw:
            compression = fsspec.utils.infer_compression(self.path)
            yield fsspec.compression.compr[compression](raw, mode="rb")


@dataclass(frozen=True)
class InMemory:
    table: pa.Table
    path: str = "the table"


def is_table(data: Data) -> bool:
    return hasattr(data, "__arrow_c_stream__")


def as_table(data: Data) -> pa.Table:
    try:
        return pa.table(data)
    except pa.ArrowException as error:
        raise UserError(f"the table can't be converted to Arrow: {error}") from error


def is_url(name: str) -> bool:
    return bool(re.match(r"\w+(://|::)", name))


def full_name(pattern: str, folder: Path = Path()) -> str:
    """A URL as it is, and a path as an absolute one."""
    if is_url(pattern := pattern.removeprefix("file://")):
        return pattern
    path = Path(pattern).expanduser()
    path = path if path.is_absolute() else folder / path
    return str(path.parent.resolve() / path.name)  # a link keeps its name, which may tell its compression


def sources(data: Data) -> Sequence[File | InMemory]:
    if is_table(data):
        return [InMemory(as_table(data))]
    return find([fspath(data)] if isinstance(data, str | PathLike) else [fspath(path) for path in data])


def find(patterns: Sequence[str]) -> list[File]:
    """The files that paths, folders, globs and URLs stand for, each pattern's in name order."""
    files = []
    for pattern in patterns:
        try:
            system, path = fsspec.url_to_fs(pattern, use_listings_cache=False)
            matches = [path] if system.exists(path) else sorted(system.glob(path))
            found = [name for match in matches for name in _below(system, match, named=match == path)]
        except (ImportError, OSError, ValueError) as error:
            raise UserError(f"{pattern}: {error}") from error
        if not found:
            raise UserError(f"{pattern}: no such file, and no data file matches")
        files += [File(system, name, _partitions(name)) for name in found]
    return files


def _below(system: fsspec.AbstractFileSystem, path: str, named: bool) -> list[str]:
    """Spark and Hive leave markers and checksums such as _SUCCESS and .part-0.crc beside the data."""
    top = PurePosixPath(path) if named else PurePosixPath(path).parent
    return [
        name
        for name in (sorted(system.find(path)) if system.isdir(path) else [path])
        if not any(part.startswith(("_", ".")) for part in PurePosixPath(name).relative_to(top).parts)
    ]


def _partitions(path: str) -> dict[str, str | None]:
    pairs = (folder.split("=", 1) for folder in PurePosixPath(path).parent.parts if "=" in folder)
    return {unquote(key): None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value) for key, value in pairs}
