"""A stray quote makes one cell of all that stands before the next quote, and so swallows rows without a sound."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_NUMBER = re.compile(rb"\s*[-+]?[\d.]+\s*")
_MOST_COUNTED = 1000
"""The largest repeat count of Arrow's regular expressions."""


def swallowing_cell(cells: pa.RecordBatch, delimiter: str) -> tuple[int, int] | None:
    """The column and row of a cell whose lines are rows of the table, and not a text of several lines."""
    mark = rf"\x{{{ord(delimiter):x}}}"
    cell, last = rf"[^\r\n{mark}]*", cells.num_columns - 1
    whole_row = rf"[\r\n]({cell}{mark}){{{min(last, 100)}}}{cell}[\r\n]"
    for index, column in enumerate(cells.columns):
        data = np.frombuffer(column.buffers()[2] or b"", np.uint8)
        if not (data <= ord("\r")).any():
            continue
        if (row := pc.index(pc.match_substring_regex(column, whole_row), True).as_py()) >= 0:
            return index, row
        after, before = min(last - index, _MOST_COUNTED), min(index, _MOST_COUNTED)
        two_rows = rf"^({cell}{mark}){{{after},}}{cell}[\r\n]+({cell}{mark}){{{before},}}{cell}$"
        for row in pc.indices_nonzero(pc.match_substring_regex(column, two_rows)).to_pylist():
            if _is_two_rows([values[row].as_py() or b"" for values in cells.columns], index, delimiter.encode()):
                return index, row
    return None


def _is_two_rows(row: list[bytes], index: int, delimiter: bytes) -> bool:
    """Whether the cell holds the end of one row and the start of the next, with values that fit their columns."""
    lines = re.split(rb"[\r\n]+", row[index])
    swallowed = lines[-1].split(delimiter)[:-1] + lines[0].split(delimiter)[1:]
    others = row[:index] + row[index + 1 :]
    return len(swallowed) == len(others) and all(map(_fits, swallowed, others))


def _fits(piece: bytes, neighbour: bytes) -> bool:
    """Prose has a space after each comma, and has words where the table has numbers."""
    if _NUMBER.fullmatch(neighbour):
        return not piece.startswith(b" ") or bool(_NUMBER.fullmatch(piece))
    return neighbour.startswith(b" ") or not piece.startswith(b" ")
