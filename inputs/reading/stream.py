"""Streaming columns out of files of any format."""

import logging
import lzma
import re
import time
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from difflib import get_close_matches

import pyarrow as pa

from dinrec.inputs.config import Source
from dinrec.inputs.errors import UserError
from dinrec.inputs.reading.chunk import MAX_ROW_BYTES, Chunk, Reader, simplified
from dinrec.inputs.reading.delimited import DelimitedReader
from dinrec.inputs.reading.files import File, InMemory
from dinrec.inputs.reading.jsonl import JsonLinesReader
from dinrec.inputs.reading.parquet import ParquetReader, TableReader

log = logging.getLogger("dinrec")

_SECONDS_BETWEEN_LINES = 10
_ABOVE_JSON = re.compile(rb"(?:\xef\xbb\xbf)?(?:\s|(?:#|//|```).*\n)*+(?=\{|\[[{\r\n])")
"""A byte order mark, blank lines and comments."""
_DAMAGE = (pa.ArrowException, OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)


def read(
    files: Sequence[File | InMemory], columns: Sequence[str], options: Source, optional: Sequence[str] = ()
) -> Iterator[Chunk]:
    """`columns` under the names asked for, and those of `optional` that a file has, a few megabytes at a time."""
    total, last_line = 0, time.monotonic()
    for file in files:
        with opened(file, columns, options) as reader:
            partitions, first_row = getattr(file, "partitions", {}), 0
            names = [*reader.names, *(name for name in partitions if name not in reader.names)]
            found = {name: match for name in (*columns, *optional) if (match := _match(name, names, file.path))}
            if missing := [name for name in columns if name not in found]:
                raise _missing(missing[0], names, file.path)
            stored = [name for name in dict.fromkeys(found.values()) if name in reader.names]
            for rows, lines in reader.batches(stored):
                arrays = {
                    name: rows[match] if match in stored else pa.repeat(pa.scalar(partitions[match], "str"), len(rows))
                    for name, match in found.items()
                }
                yield Chunk(pa.record_batch(arrays), file.path, options, first_row, lines)
                first_row, total = first_row + len(rows), total + len(rows)
                if time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
                    log.info("%s rows read, now in %s", f"{total:,}", file.path)
                    last_line = time.monotonic()


def has_columns(file: File, columns: Sequence[str], options: Source) -> list[str]:
    """Those of `columns` that the file has."""
    with opened(file, columns, options) as reader:
        return [name for name in columns if _match(name, list({*reader.names, *file.partitions}), file.path)]


@contextmanager
def opened(file: File | InMemory, wanted: Sequence[str], options: Source) -> Iterator[Reader]:
    """The format shows in the file's first bytes."""
    if isinstance(file, InMemory):
        yield TableReader(file.table)
        return
    try:
        with file.open() as stream:
            head = stream.read(4)
            parquet = head == b"PAR1" or file.path.endswith(".parquet")
            head += b"" if parquet else stream.read(MAX_ROW_BYTES)
        with file.open() as stream:
            if parquet:
                yield ParquetReader(stream)
            elif above := _ABOVE_JSON.match(head):
                yield JsonLinesReader(stream, file.path, wanted, 1 + stream.read(above.end()).count(b"\n"))
            else:
                yield DelimitedReader(stream, head, file.path, wanted, options)
    except _DAMAGE as error:
        raise UserError(f"{file.path}: can't be read; is it truncated or damaged? {error}") from error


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
