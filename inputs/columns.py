"""One column of a chunk, checked. Every complaint names the file, the column and the row."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dinrec.inputs.files import Chunk
from dinrec.inputs.samples import Array, offsets_of, ranges

_FLOAT32_MAX = float(np.finfo(np.float32).max)


def labels(chunk: Chunk, column: str) -> Array:
    values = _floats(chunk, column)
    _require(chunk, column, (values == 0) | (values == 1), "a label must be 0 or 1")
    return values.astype(np.float32)


def weights(chunk: Chunk, column: str) -> Array:
    values = _floats(chunk, column)
    _require(chunk, column, (values >= 0) & (values <= _FLOAT32_MAX), "a weight must be finite and at least 0")
    return values.astype(np.float32)


def numbers(chunk: Chunk, column: str) -> Array:
    """Float64 values, NaN where one is missing."""
    values = _floats(chunk, column)
    _require(chunk, column, ~np.isinf(values), "a number must be finite or missing")
    return values


def ids(chunk: Chunk, column: str) -> pa.Array:
    """One integer, text or null per row."""
    return _as_ids(chunk, column, chunk.rows[column], None)


def id_lists(chunk: Chunk, column: str, keep: int | None = None) -> tuple[pa.Array, Array]:
    """The last `keep` ids of each row's list, joined, and each list's whole length. A null list is empty."""
    lists = chunk.rows[column]
    if pa.types.is_null(lists.type):
        lists = lists.cast(pa.list_(pa.int64()))
    if not isinstance(lists, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
        raise chunk.error(column, f"expected a list of ids in each row, found {lists.type}")
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy().astype(np.int64)
    values, kept = lists.flatten(), lengths
    if keep is not None and lengths.max(initial=0) > keep:
        kept = np.minimum(lengths, keep)
        values = values.take(ranges(offsets_of(lengths)[1:] - kept, kept))
    return _as_ids(chunk, column, values, kept), lengths


def _as_ids(chunk: Chunk, column: str, values: pa.Array, lengths: Array | None) -> pa.Array:
    if pa.types.is_dictionary(values.type):
        values = values.dictionary_decode()
    if isinstance(values, pa.ExtensionArray):
        values = values.storage
    kind = values.type
    if pa.types.is_nested(kind):
        raise chunk.error(column, f'expected single ids, found {kind}; a list is a history or kind = "bag"')
    if pa.types.is_integer(kind):
        return values
    if pa.types.is_floating(kind):
        # DataFrames turn integer columns with gaps into floats, which are exact only up to a point.
        floats = values.to_numpy(zero_copy_only=False)
        exact = 2.0 ** (np.finfo(floats.dtype).nmant + 1)
        missing = np.isnan(floats)
        good = missing | ((floats == np.floor(floats)) & (np.abs(floats) <= exact))
        if not good.all():
            at = int(np.argmin(good))
            row = at if lengths is None else int(np.searchsorted(np.cumsum(lengths), at, side="right"))
            raise chunk.error(
                column,
                f"an id stored as {kind} must be a whole number up to {exact:.0f}, found {floats[at]}; "
                "store ids as integers or text",
                row,
            )
        return pa.array(np.nan_to_num(floats).astype(np.int64), mask=missing)
    if not (pa.types.is_binary(kind) or pa.types.is_large_binary(kind) or pa.types.is_fixed_size_binary(kind)):
        values = values.cast(pa.large_string())
    return values.cast(pa.large_binary())


def _floats(chunk: Chunk, column: str) -> Array:
    values = chunk.rows[column]
    try:
        floats: Array = values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    except pa.ArrowNotImplementedError as error:
        raise chunk.error(column, f"expected numbers, found {values.type}") from error
    except pa.ArrowInvalid as error:
        numeric = pc.match_substring_regex(values.cast(pa.string()), r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$")
        row = pc.index(numeric, False).as_py()
        raise chunk.error(column, f"expected a number, found {values[row].as_py()!r}", row) from error
    return floats


def _require(chunk: Chunk, column: str, good: Array, rule: str) -> None:
    if not good.all():
        row = int(np.argmin(good))
        found = chunk.rows[column][row].as_py()
        raise chunk.error(column, f"{rule}, found {'null' if found is None else repr(found)}", row)
