"""CSV and its relatives. Every cell is read as text, since guessing types would turn "001" into 1."""

import io
from collections.abc import Iterator, Sequence
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from dinrec.inputs.config import SourceConfig
from dinrec.inputs.errors import UserError
from dinrec.inputs.reading.chunk import MAX_COLUMNS, MAX_ROW_BYTES
from dinrec.inputs.reading.layout import find_layout
from dinrec.inputs.reading.loans import copying, loans
from dinrec.inputs.reading.quotes import swallowing_cell
from dinrec.inputs.reading.separators import Swapped, delimiter_for
from dinrec.inputs.samples import Array

_NO_QUOTING = "Set `quoting = false` if quotes are ordinary characters here"


class DelimitedReader:
    def __init__(self, stream: IO[bytes], head: bytes, path: str, wanted: Sequence[str], options: SourceConfig) -> None:
        self._stream, self._path, self._encoding = stream, path, options.encoding
        text = head.decode(options.encoding, errors="replace").removeprefix("\ufeff")
        if "\0" in text and "\0" not in (options.separator or ""):
            raise UserError(f"{path}: is neither Parquet nor {options.encoding} text; if it is text, set `encoding`")
        self.layout = find_layout(text, wanted, options)
        self.names, self._quoting = self.layout.names, options.quoting
        separator = self.layout.separator
        self._delimiter = delimiter_for(separator)
        if options.separator and separator not in text and text.strip() and len(wanted) > 1:
            raise UserError(f"{path}: has only one column, since the `separator` {separator!r} is nowhere in it")
        if self._delimiter != separator:
            self._stream = io.BufferedReader(Swapped(stream, path, separator, options.encoding))
            self._encoding = "utf-8"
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
        reading = pyarrow.csv.ReadOptions(
            use_threads=False,
            block_size=MAX_ROW_BYTES,
            skip_rows=self.layout.skip,
            column_names=names,
            encoding=self._encoding,
        )
        converting = pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(names, pa.binary()), null_values=[""], strings_can_be_null=True
        )
        try:
            with loans() as lend:
                yield from pyarrow.csv.open_csv(
                    copying(lend(io.BufferedReader(self._stream))),
                    reading,
                    pyarrow.csv.ParseOptions(
                        delimiter=self._delimiter,
                        quote_char=self._quoting is not False and '"',
                        newlines_in_values=True,
                        ignore_empty_lines=False,
                        invalid_row_handler=lend(self._on_uneven_row),
                    ),
                    converting,
                )
        except pa.ArrowInvalid as error:
            if row := self._uneven:
                problem = f"line {row.number} has {row.actual_columns} columns instead of {row.expected_columns}"
                text = row.text.replace(self._delimiter, self.layout.separator)
                raise UserError(f"{self._path}: {problem}: {text[:100]!r}{_advice(row)}") from error
            raise UserError(
                f"{self._path}: a quote is not closed, or a row is over the limit of {MAX_ROW_BYTES >> 20} MiB"
            ) from error

    def _on_uneven_row(self, row: Any) -> str:
        if not row.text.strip(f" \t{self._delimiter}"):
            return "skip"
        self._uneven = row
        return "error"

    def _check_quotes(self, cells: pa.RecordBatch, lines: Array) -> None:
        if self._quoting is None and (found := swallowing_cell(cells, self._delimiter)):
            column, row = found
            raise UserError(
                f"{self._path}: column {self.names[column]!r}, line {lines[row]}: a quote is not closed on its line, "
                f"and takes in the next row. {_NO_QUOTING}, or `quoting = true` if the cell really has these lines"
            )

    def _text(self, cells: pa.Array, name: str) -> pa.Array:
        if self._delimiter != self.layout.separator:  # a separator within quotes belongs to the cell
            cells = pc.replace_substring(cells, self._delimiter, self.layout.separator)
        try:
            return cells.cast(pa.string())
        except pa.ArrowInvalid as error:
            raise UserError(f"{self._path}: column {name!r} is not UTF-8; set `encoding`, such as cp1252") from error


def _advice(row: Any) -> str:
    """The likely cause of a row with too many or too few columns."""
    if '"' in row.text and "\n" in row.text:
        return f". A quote is not closed on its line. {_NO_QUOTING}"
    if "[" in row.text and '"[' not in row.text:
        return ". A list that holds the separator must be in quotes"
    if row.actual_columns > row.expected_columns:
        return ". A list or a text that holds the separator must be in quotes"
    return ""
