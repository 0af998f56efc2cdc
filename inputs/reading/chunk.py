"""What every format's reader gives, and the limits that they share."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import pyarrow as pa

from dinrec.inputs.config import SourceConfig
from dinrec.inputs.errors import UserError
from dinrec.inputs.samples import Array

MAX_ROW_BYTES = 4 << 20
MAX_COLUMNS = 10_000
CHUNK_VALUES = 1 << 20


class Reader(Protocol):
    names: list[str]

    def batches(self, columns: Sequence[str]) -> Iterator[tuple[pa.RecordBatch, Array | None]]:
        """These columns, and for a text file each row's line number."""


@dataclass(frozen=True)
class Chunk:
    """Consecutive rows of one file."""

    rows: pa.RecordBatch
    path: str
    options: SourceConfig
    first_row: int = 0
    lines: Array | None = None
    """For a text file, each row's line."""
    decimal_mark: Callable[[str, pa.Array], str | None] | None = None
    """For a column's text, the decimal mark that rows outside this chunk show, where it needs one."""
    file_number: int = 0
    """Among the files that were asked for."""
    quick_lists: Callable[[pa.Array, str | None], pa.Array | None] | None = None
    """A quicker way from text and its separator to lists, which gives None for what it can't read."""

    def piece(self, start: int, length: int) -> "Chunk":
        lines = None if self.lines is None else self.lines[start:]
        return replace(self, rows=self.rows.slice(start, length), first_row=self.first_row + start, lines=lines)

    def error(self, column: str, problem: str, row: int | None = None) -> UserError:
        at = "" if row is None else f", row {self.first_row + row + 1}"
        if row is not None and self.lines is not None:
            at += f" (line {self.lines[row]})"
        return UserError(f"{self.path}: column {column!r}{at}: {problem}")


def simplified(name: str) -> str:
    """Headers that differ only in letter case, spaces or underscores name the same column."""
    return re.sub(r"[\s_]", "", name).casefold()
