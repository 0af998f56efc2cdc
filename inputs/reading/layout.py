"""Where a delimited file's table begins, what separates its columns, and what they are called."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from dinrec.inputs.config import SourceConfig
from dinrec.inputs.reading.chunk import MAX_ROW_BYTES, simplified
from dinrec.inputs.reading.separators import delimiter_for
from dinrec.inputs.reading.spelling import MISSING

_SEPARATORS = (",", "\t", ";", "|", "\x01", "::")
_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n|$)")
_ROWS = 200
_NO_VALUE = frozenset(MISSING.to_pylist())


class Layout(NamedTuple):
    separator: str
    names: list[str]
    skip: int
    """The lines above the first row of data."""
    named: bool
    """False if the names are made up, as column_1, column_2 and so on."""


class _Row(NamedTuple):
    cells: list[str]
    first_line: int
    end_line: int


def find_layout(head: str, wanted: Sequence[str], options: SourceConfig) -> Layout:
    """The row that names most of the `wanted` columns is the header. Failing that, the rows' shape decides."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
    lines = [line[0] for line in islice(_LINE.finditer(head), 10 * _ROWS)]
    separators = [options.separator] if options.separator else _SEPARATORS
    tables = {sep: list(islice(_rows(lines, sep, options.quoting), _ROWS)) for sep in separators}
    sought = set(map(simplified, wanted))

    def matches(row: _Row) -> int:
        return len(sought.intersection(map(simplified, row.cells)))

    headers = [(matches(row), sep, row) for sep, rows in tables.items() for row in rows[:50]]
    found, separator, header = max(headers, key=lambda candidate: candidate[0], default=(0, ",", None))
    if header and found >= max(1, min(2, len(sought))):
        return Layout(separator, header.cells, header.end_line, named=True)
    separator = max(tables, key=lambda sep: _regularity(tables[sep]))
    # A title has text in one cell at most, also where a spreadsheet pads it with separators.
    body = [row for row in tables[separator] if sum(map(bool, row.cells)) > 1] or tables[separator]
    if not body:
        return Layout(separator, list(options.columns or wanted), len(lines), named=True)
    if options.columns:
        names, label = options.columns, getattr(options, "label", None)
        if len(body[0].cells) < len(names) and label not in wanted:
            names = [name for name in names if name != label]  # rows to score
        return Layout(separator, names, body[0].first_line, named=True)
    width = _usual_width(body)
    if header := _header(body, width):
        return Layout(separator, header.cells, header.end_line, named=True)
    return Layout(separator, [f"column_{i + 1}" for i in range(width)], body[0].first_line, named=False)


def _rows(lines: list[str], separator: str, quoting: bool | None) -> Iterator[_Row]:
    delimiter, first = delimiter_for(separator), 0
    swapped = (line.replace(separator, delimiter) for line in lines)
    reader = csv.reader(swapped, delimiter=delimiter, quoting=csv.QUOTE_NONE if quoting is False else csv.QUOTE_MINIMAL)
    with suppress(csv.Error):
        for cells in reader:
            if any(cells := [cell.strip() for cell in cells]):
                yield _Row(cells, first, reader.line_num)
            first = reader.line_num


def _usual_width(rows: list[_Row]) -> int:
    return Counter(len(row.cells) for row in reversed(rows)).most_common(1)[0][0] if rows else 1


def _regularity(rows: list[_Row]) -> tuple[int, int]:
    width = _usual_width(rows)
    return (sum(len(row.cells) == width for row in rows) if width > 1 else 0), width


def _header(body: list[_Row], width: int) -> _Row | None:
    narrow = None
    for at, row in enumerate(body[:10]):
        if len(row.cells) == width and _is_header(row, body[at + 1 :]):
            return row
        if len(row.cells) == width and all(row.cells):
            break
        if len(row.cells) < width and _is_header(row, []):
            narrow = row
    # Cells with unquoted separators make the rows wider than their header. The first such row is then at fault.
    return narrow


def _is_header(row: _Row, below: list[_Row]) -> bool:
    """Names differ. Only a DataFrame's index, and padding at the end, have none."""
    names = list(filter(None, row.cells))
    if not len(set(names)) == len(names) > len(row.cells) / 2:
        return False
    others = [other.cells for other in below if len(other.cells) == len(row.cells) and other.cells != row.cells]
    columns = list(zip(row.cells, zip(*others, strict=True), strict=False))
    if any(_is_word(name) and _are_numbers(cells) for name, cells in columns):
        return True
    if any(name and cells.count(name) > 1 for name, cells in columns):
        return False
    stems = {re.sub(r"\d+$", "", name) for name in names}
    return all(re.match(r"[^\W\d]|#", name) for name in names) and any(name in stems for name in names)


def _is_word(cell: str) -> bool:
    """Such as y or 7d_views, but neither a code such as B00X4 nor a missing number."""
    return bool(re.search(r"^[^\W\d]+$|[a-z]{3}", cell)) and cell.lower() not in _NO_VALUE


def _are_numbers(cells: Sequence[str]) -> bool:
    """Or dates in digits."""
    present = [cell for cell in cells if cell.lower() not in _NO_VALUE]
    return bool(present) and all(re.fullmatch(r"[-+]?\d[-+\d.,:/ TZe]*", cell) for cell in present)
