"""Frames, Python values and Arrow's many layouts, as the few Arrow types that the rest reads."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dinrec.inputs.errors import UserError
from dinrec.inputs.samples import offsets_of

_EXACT_FLOATS = 2**53
_LISTS = (list, tuple, set, frozenset, np.ndarray)
_UNCONVERTIBLE = (pa.ArrowException, OverflowError, TypeError, ValueError)


def is_table(data: Any) -> bool:
    return hasattr(data, "__arrow_c_stream__")


def as_table(data: Any) -> pa.Table:
    """An Arrow table or a frame, a mapping of columns, or a list of rows that are mappings."""
    if isinstance(data, Sequence):
        names = dict.fromkeys(name for row in data for name in row)
        data = {name: [row.get(name) for row in data] for name in names}
    try:
        if isinstance(data, Mapping):
            table = pa.table({str(name): as_array(as_list(values, str(name))) for name, values in data.items()})
        else:
            table = _from_pandas(data) if hasattr(data, "select_dtypes") else pa.table(data)
        columns = [_without_views(column) for column in table.columns]
    except _UNCONVERTIBLE as error:
        raise UserError(f"the table can't be converted to Arrow: {error}") from error
    return pa.table(columns, table.column_names)


def as_list(values: Any, place: str) -> list[Any]:
    """A list, an array or a series. Text is refused, since Python would take it for a list of its characters."""
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values.to_pylist()
    if isinstance(values, str | bytes | Mapping) or not hasattr(values, "__iter__"):
        raise UserError(f"{place}: expected a list, found {values!r:.100}")
    return list(values)


def as_array(values: Sequence[Any]) -> pa.Array:
    """Values of one type keep it. An id is its text, so those of mixed types or of any size go as text."""
    values = [None if is_null(value) else value for value in values]
    types = set(map(type, values)) - {type(None)}
    if types and all(issubclass(kind, _LISTS) for kind in types):
        lengths = np.array([0 if value is None else len(value) for value in values])
        items = as_array([item for value in values if value is not None for item in value])
        return pa.LargeListArray.from_arrays(offsets_of(lengths), items, mask=pa.array([v is None for v in values]))
    try:
        if len(types) <= 1:
            return pa.array(values)
    except _UNCONVERTIBLE:
        pass
    return pa.array(list(map(_text, values)), pa.string())


def is_null(value: Any) -> bool:
    """None, NaN, or pandas' NA or NaT."""
    if isinstance(value, float | np.floating):
        return bool(value != value)
    return value is None or type(value).__name__ in ("NAType", "NaTType")


def plain(values: pa.Array) -> pa.Array:
    """The values, without the layouts that only store them differently."""
    kind = values.type
    if pa.types.is_dictionary(kind):
        return plain(values.dictionary).take(values.indices)
    if pa.types.is_string_view(kind):
        return values.cast(pa.large_string())
    if pa.types.is_binary_view(kind):
        return values.cast(pa.large_binary())
    if is_list(values) and "_view" in str(kind):
        offsets = offsets_of(pc.list_value_length(values).fill_null(0).to_numpy())
        return pa.LargeListArray.from_arrays(offsets, plain(values.flatten()), mask=values.is_null())
    return values


def is_list(values: pa.Array) -> bool:
    layouts = pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray | pa.ListViewArray | pa.LargeListViewArray
    return isinstance(values, layouts) and not isinstance(values, pa.MapArray)


def _without_views(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Polars hands over its text as views, which few of Arrow's functions take."""
    if "_view" not in str(column.type):
        return column
    return pa.chunked_array([plain(chunk) for chunk in column.chunks or [pa.nulls(0, column.type)]])


def _from_pandas(frame: Any) -> pa.Table:
    """A column of Python objects may mix types. It must not stop a job, which may not even use it."""
    frame = frame.copy(deep=False)
    mixed = {}
    for position, (_, column) in enumerate(frame.items()):
        if column.dtype.kind in "Oc":
            try:
                converted = pa.array(column, from_pandas=True)
                # Among floats, Arrow takes True for 1.
                doubtful = column.dtype == object and pa.types.is_floating(converted.type)
            except _UNCONVERTIBLE:
                doubtful = True
            mixed[position] = as_array(column.tolist()) if doubtful else converted
            frame.isetitem(position, np.zeros(len(frame), bool))
    table = pa.Table.from_pandas(frame)
    for position, values in mixed.items():
        table = table.set_column(position, table.column_names[position], values)
    return table


def _text(value: Any) -> str | None:
    """A value as a text file would have it."""
    if is_null(value):
        return None
    if isinstance(value, _LISTS):
        return json.dumps(list(map(_text, value)))
    if isinstance(value, bool | np.bool_):
        return str(value).lower()
    if isinstance(value, float | np.floating) and float(value).is_integer() and abs(float(value)) <= _EXACT_FLOATS:
        return str(int(value))
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)
