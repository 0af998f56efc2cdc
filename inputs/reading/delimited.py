"""CSV and its relatives. Every cell is read as text, since guessing types would turn "001" into 1."""

from collections.abc import Iterator, Sequence
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from dinrec.inputs.config import Source
from dinrec.inputs.errors import UserError
from dinrec.inputs.reading.chunk import MAX_COLUMNS, MAX_ROW_BYTES
from dinrec.inputs.reading.layout import find_layout
from dinrec.inputs.samples import Array


class DelimitedReader:
    def __init__(self, stream: IO[bytes], head: bytes, path: str, wanted: Sequence[str], options: Source) -> None:
        self._stream, self._path, self._encoding = stream, path, options.encoding
        text = head.decode(options.encoding, errors="replace").removeprefix("\ufeff")
        if "\0" in text:
            raise UserError(f"{path}: is neither Parquet nor {options.encoding} text; if it is text, set `encoding`")
        self.layout = find_layout(text, wanted, options)
        self.names = self.layout.names
        self._empty = len(head) < MAX_ROW_BYTES and len(text.rstrip().splitlines()) <= self.layout.skip
        self._uneven: Any = None
        if len(self.names) > MAX_COLUMNS:
            raise UserError(f"{path}: has {len(self.names):,} columns, and the limit is {MAX_COLUMNS:,}")

    def batches(self, columns: Sequence[str]) -> Iterator[tuple[pa.RecordBatch, Array]]:
        line = self.layout.skip + 1
        for cells in self._cells():
            lines, line = np.arange(line, line + len(cells)), line + len(cells)
            self._check_quotes(cells, lines)
            filled = np.zeros(len(cells), bool)
            for column in cells.columns:
                if not filled.all():
                    filled |= pc.match_substring_regex(column, r"\S").fill_null(False).to_numpy(zero_copy_only=False)
            rows = pa.record_batch({name: self._text(cells[self.names.index(name)], name) for name in columns})
            yield (rows, lines) if filled.all() else (rows.filter(filled), lines[filled])

    def _cells(self) -> Iterator[pa.RecordBatch]:
        if self._empty:
            return
        names = [str(i) for i in range(len(self.names))]
        try:
            yield from pyarrow.csv.open_csv(
                self._stream,
                pyarrow.csv.ReadOptions(
                    use_threads=False,
                    block_size=MAX_ROW_BYTES,
                    skip_rows=self.layout.skip,
                    column_names=names,
                    encoding=self._encoding,
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=self.layout.separator,
                    newlines_in_values=True,
                    ignore_empty_lines=False,
                    invalid_row_handler=self._on_uneven_row,
                ),
                pyarrow.csv.ConvertOptions(
                    column_types=dict.fromkeys(names, pa.binary()), null_values=[""], strings_can_be_null=True
                ),
            )
        except pa.ArrowInvalid as error:
            if row := self._uneven:
                problem = f"line {row.number} has {row.actual_columns} columns instead of {row.expected_columns}"
                raise UserError(f"{self._path}: {problem}: {row.text[:100]!r}") from error
            raise UserError(
                f"{self._path}: a quote is not closed, or a row is over the limit of {MAX_ROW_BYTES >> 20} MiB"
            ) from error

    def _on_uneven_row(self, row: Any) -> str:
        if not row.text.strip(f" \t{self.layout.separator}"):
            return "skip"
        self._uneven = row
        return "error"

    def _check_quotes(self, cells: pa.RecordBatch, lines: Array) -> None:
        """A quote that is never closed would swallow the rows after it without a sound."""
        separator = rf"\x{{{ord(self.layout.separator):x}}}"
        whole_row = rf"\n([^\n{separator}]*{separator}){{{min(len(self.names) - 1, 100)}}}[^\n{separator}]*\n"
        for name, column in zip(self.names, cells.columns, strict=True):
            if (data := column.buffers()[2]) and (np.frombuffer(data, np.uint8) == ord("\n")).any():
                at = pc.index(pc.match_substring_regex(column, whole_row), True).as_py()
                if at >= 0:
                    raise UserError(f"{self._path}: column {name!r}, line {lines[at]}: a quote is not closed")

    def _text(self, cells: pa.Array, name: str) -> pa.Array:
        try:
            return cells.cast(pa.string())
        except pa.ArrowInvalid as error:
            raise UserError(f"{self._path}: column {name!r} is not UTF-8; set `encoding`, such as cp1252") from error
