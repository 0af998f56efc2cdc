"""Finding a job's files and streaming them as Arrow chunks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import PurePosixPath

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq

from dinrec.inputs.errors import UserError

CHUNK_VALUES = 1 << 20


@dataclass(frozen=True)
class File:
    system: fsspec.AbstractFileSystem
    path: str

    def stamp(self) -> str:
        """A value that changes whenever the file does."""
        return str(self.system.ukey(self.path))


@dataclass(frozen=True)
class Chunk:
    """Consecutive rows of one file."""

    rows: pa.RecordBatch
    path: str
    first_row: int

    def error(self, column: str, problem: str, row: int | None = None) -> UserError:
        at = "" if row is None else f", row {self.first_row + row + 1}"
        return UserError(f"{self.path}: column {column!r}{at}: {problem}")


def find(patterns: Sequence[str]) -> list[File]:
    """The files that paths, folders, globs and URLs stand for, each pattern's in name order."""
    files = []
    for pattern in patterns:
        try:
            system, path = fsspec.url_to_fs(pattern)
            matches = [path] if system.exists(path) else sorted(system.glob(path))
            found = [name for match in matches for name in _below(system, match)]
        except (ImportError, OSError, ValueError) as error:
            raise UserError(f"{pattern}: {error}") from error
        if not found:
            raise UserError(f"{pattern}: no such file, and no data file matches")
        files += [File(system, name) for name in found]
    return files


def _below(system: fsspec.AbstractFileSystem, path: str) -> list[str]:
    if not system.isdir(path):
        return [path]
    # Spark and Hive leave markers and checksums such as _SUCCESS and .part-0.crc beside the data.
    return [
        name
        for name in sorted(system.find(path))
        if not any(part.startswith(("_", ".")) for part in PurePosixPath(name).relative_to(path).parts)
    ]


def read(files: Sequence[File], columns: Sequence[str]) -> Iterator[Chunk]:
    """Stream `columns` of the files, about a million values at a time."""
    for file in files:
        try:
            with file.system.open(file.path, "rb") as stream:
                yield from _parquet(pq.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False), file, columns)
        except (pa.ArrowException, OSError) as error:
            raise UserError(f"{file.path}: can't be read as Parquet; is it truncated? {error}") from error


def _parquet(parquet: pq.ParquetFile, file: File, columns: Sequence[str]) -> Iterator[Chunk]:
    names, meta = parquet.schema_arrow.names, parquet.metadata
    for column in columns:
        if names.count(column) > 1:
            raise UserError(f"{file.path}: column {column!r} is there {names.count(column)} times")
        if column not in names:
            near = get_close_matches(column, names, n=1)
            hint = f"did you mean {near[0]!r}?" if near else f"it has {', '.join(names)}"
            raise UserError(f"{file.path}: column {column!r} is missing; {hint}")
    widest = 1.0
    for group in map(meta.row_group, range(meta.num_row_groups)):
        values = sum(group.column(i).num_values for i in range(group.num_columns))
        widest = max(widest, values / max(group.num_rows, 1))
    first_row = 0
    for rows in parquet.iter_batches(max(1, int(CHUNK_VALUES / widest)), columns=columns, use_threads=False):
        yield Chunk(rows, file.path, first_row)
        first_row += len(rows)
