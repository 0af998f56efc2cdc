"""Streaming columns out of files of any format."""

import bz2
import gzip
import lzma
import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from difflib import get_close_matches
from functools import partial
from typing import IO, TypeVar

import pyarrow as pa

from dinrec.inputs.config import SourceConfig
from dinrec.inputs.errors import UserError
from dinrec.inputs.reading.chunk import MAX_ROW_BYTES, Chunk, Reader, simplified
from dinrec.inputs.reading.decimals import DecimalMarks
from dinrec.inputs.reading.delimited import DelimitedReader
from dinrec.inputs.reading.files import PARQUET_MAGIC, File, InMemory
from dinrec.inputs.reading.jsonl import JsonLinesReader
from dinrec.inputs.reading.parquet import ParquetReader, TableReader
from dinrec.inputs.system.progress import ProgressLog

AnyFile = TypeVar("AnyFile", bound=File | InMemory)

_ABOVE_JSON = re.compile(rb"(?:\xef\xbb\xbf)?(?:\s|(?:#|//|```).*\n)*+(?=\{|\[\s*[{\r\n])")
"""A byte order mark, blank lines and comments."""
_UNPACKING = (gzip.GzipFile, bz2.BZ2File, lzma.LZMAFile, zipfile.ZipExtFile)
_DAMAGE = (pa.ArrowException, OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)


def read(
    files: Sequence[File | InMemory],
    columns: Sequence[str],
    options: SourceConfig,
    optional: Sequence[str] = (),
    progress: ProgressLog | None = None,
) -> Iterator[Chunk]:
    """`columns` under the names asked for, and those of `optional` that a file has, a few megabytes at a time."""
    marks = DecimalMarks(
        files, options, lambda file, column: read([replace(file, part=None)], columns, options, [column])
    )
    progress = progress or ProgressLog("Reading")
    bytes_before, all_bytes = 0, sum(file.size for file in files)
    for number, file in enumerate(in_reading_order(files, options)):
        position = _Position(file)
        with opened(file, columns, options, position.watch) as reader:
            partitions, first_row = getattr(file, "partitions", {}), file.part.first_row if file.part else 0
            names = [*reader.names, *(name for name in partitions if name not in reader.names)]
            found = {name: match for name in (*columns, *optional) if (match := _match(name, names, file.name))}
            if missing := [name for name in columns if name not in found]:
                raise _missing(missing[0], names, file.name)
            stored = [name for name in dict.fromkeys(found.values()) if name in reader.names]
            semicolons = isinstance(reader, DelimitedReader) and reader.layout.separator == ";"
            settled = options.decimal or options.reading_format == 1
            decimal_mark = None if settled else partial(marks.settle, file, semicolons)
            for rows, lines in reader.batches(stored):
                arrays = {
                    name: rows[match] if match in stored else pa.repeat(pa.scalar(partitions[match], "str"), len(rows))
                    for name, match in found.items()
                }
                yield Chunk(pa.record_batch(arrays), file.name, options, first_row, lines, decimal_mark, number)
                first_row += len(rows)
                progress.advance(len(rows), (bytes_before + position.after(len(rows), reader)) / all_bytes)
        bytes_before += file.size


def in_reading_order(files: Sequence[AnyFile], options: SourceConfig) -> Sequence[AnyFile]:
    return sorted(files, key=lambda file: getattr(file, "listed", 0)) if options.reading_format == 1 else files


class _Position:
    """About how many of a file's stored bytes have been read."""

    def __init__(self, file: File | InMemory) -> None:
        self._size, self._rows = file.size, 0
        self._stored: IO[bytes] | None = None

    def watch(self, stored: IO[bytes]) -> None:
        self._stored = stored

    def after(self, rows: int, reader: Reader) -> float:
        """Once so many more rows are through. Parquet is read out of order, so there the rows tell."""
        self._rows += rows
        if isinstance(reader, ParquetReader):
            return self._size * self._rows / reader.rows
        return min(self._stored.tell(), self._size) if self._stored and not self._stored.closed else 0


def has_columns(file: File, columns: Sequence[str], options: SourceConfig) -> list[str]:
    """Those of `columns` that the file has."""
    with opened(file, columns, options) as reader:
        return [name for name in columns if _match(name, list({*reader.names, *file.partitions}), file.name)]


@contextmanager
def opened(
    file: File | InMemory,
    wanted: Sequence[str],
    options: SourceConfig,
    watch: Callable[[IO[bytes]], None] | None = None,
) -> Iterator[Reader]:
    """The format shows in the file's first bytes."""
    if isinstance(file, InMemory):
        yield TableReader(file.table)
        return
    try:
        parquet, head = file.path.endswith(".parquet"), b""
        if not parquet:
            with file.open() as stream:
                head = stream.read(4)
                parquet = head == PARQUET_MAGIC
                head += b"" if parquet else stream.read(MAX_ROW_BYTES)
        with file.open(watch) as stream:
            if parquet:
                with _seekable(stream) as whole:
                    yield ParquetReader(whole, file.part)
            elif above := _ABOVE_JSON.match(head):
                if head[above.end() :].startswith(b"["):
                    remedy = "write JSON Lines, an object on each line, as `jq -c '.[]'` does"
                    raise UserError(f"{file.name}: is one JSON array; {remedy}")
                yield JsonLinesReader(stream, file.name, wanted, 1 + stream.read(above.end()).count(b"\n"))
            else:
                yield DelimitedReader(stream, head, file.name, wanted, options)
    except _DAMAGE as error:
        raise UserError(f"{file.name}: can't be read; is it truncated or damaged? {error}") from error


@contextmanager
def _seekable(stream: IO[bytes]) -> Iterator[IO[bytes]]:
    """Parquet is read from its end and out of order, so a compressed one is first unpacked to a temporary file."""
    if not isinstance(stream, _UNPACKING) and stream.seekable():
        yield stream
        return
    with tempfile.TemporaryFile() as copy:
        shutil.copyfileobj(stream, copy)
        yield copy


def _match(column: str, names: Sequence[str], path: str) -> str | None:
    matches = [name for name in names if name == column] or [n for n in names if simplified(n) == simplified(column)]
    if len(matches) > 1:
        raise UserError(f"{path}: column {column!r} could be any of {matches}")
    return matches[0] if matches else None


def _missing(column: str, names: Sequence[str], path: str) -> UserError:
    if names[:1] == ["column_1"]:
        hint = "the file seems to have no header, so name its columns with `columns = [...]`"
    elif near := get_close_matches(column, names, n=1):
        hint = f"did you mean {near[0]!r}?"
    else:
        hint = f"it has {', '.join(names)[:500]}"
    return UserError(f"{path}: column {column!r} is missing; {hint}")
