"""One column of a chunk, checked. Every complaint names the file, the column and the row."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dinrec.inputs.config import MAX_LIST_LENGTH
from dinrec.inputs.keys import keys_of
from dinrec.inputs.reading import spelling
from dinrec.inputs.reading.chunk import Chunk
from dinrec.inputs.reading.spelling import Misspelt
from dinrec.inputs.samples import Array, offsets_of, ranges

_FLOAT32_MAX = float(np.finfo(np.float32).max)


class Ids(NamedTuple):
    """Id i has the key `keys[codes[i]]`."""

    keys: Array
    codes: Array

    def each(self) -> Array:
        return self.keys.take(self.codes)


def labels(chunk: Chunk, column: str) -> Array:
    values = floats(chunk, column)
    require(chunk, column, (values == 0) | (values == 1), "a label must be 0 or 1")
    return values.astype(np.float32)


def weights(chunk: Chunk, column: str) -> Array:
    values = floats(chunk, column)
    require(chunk, column, (values >= 0) & (values <= _FLOAT32_MAX), "a weight must be finite and at least 0")
    return values.astype(np.float32)


def numbers(chunk: Chunk, column: str) -> Array:
    """Float64 values, NaN where one is missing."""
    values = floats(chunk, column)
    require(chunk, column, ~np.isinf(values), "a number must be finite or missing")
    return values


def ids(chunk: Chunk, column: str) -> Ids:
    """One id, which may be null, per row."""
    with placed(chunk, column):
        return _factorize(plain(chunk, column), chunk.lines is not None)


def id_lists(chunk: Chunk, column: str, keep: int | None = None) -> tuple[Ids, Array]:
    """The last `keep` ids of each row's list, joined, and each list's whole length. A null list is empty."""
    lists, written = plain(chunk, column), chunk.lines is not None
    if is_text(lists):
        with placed(chunk, column):
            lists, written = spelling.split_lists(lists, chunk.options.list_separator), True
    if pa.types.is_null(lists.type):
        lists = lists.cast(pa.list_(pa.int64()))
    if not isinstance(lists, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
        raise chunk.error(column, f"expected a list of ids in each row, found {lists.type}")
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy().astype(np.int64)
    values, kept = lists.flatten(), np.minimum(lengths, keep or MAX_LIST_LENGTH)
    if (cut := kept < lengths).any():
        if keep is None:
            raise chunk.error(column, f"a bag holds at most {MAX_LIST_LENGTH:,} ids", int(cut.argmax()))
        values = values.take(ranges(offsets_of(lengths)[1:] - kept, kept))
    with placed(chunk, column, kept):
        return _factorize(values, written), lengths


def floats(chunk: Chunk, column: str) -> Array:
    values = plain(chunk, column)
    if is_text(values):
        with placed(chunk, column):
            values = spelling.parse_numbers(values, chunk.options.decimal)
    try:
        return values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    except (pa.ArrowNotImplementedError, pa.ArrowInvalid) as error:
        raise chunk.error(column, f"expected numbers, found {values.type}") from error


def plain(chunk: Chunk, column: str) -> pa.Array:
    """The column, without the layouts that only store it differently."""
    values = chunk.rows[column]
    values = values.dictionary_decode() if pa.types.is_dictionary(values.type) else values
    return values.cast(pa.string()) if pa.types.is_string_view(values.type) else values


def is_text(values: pa.Array) -> bool:
    return pa.types.is_string(values.type) or pa.types.is_large_string(values.type)


def require(chunk: Chunk, column: str, good: Array, rule: str) -> None:
    if not good.all():
        row = int(np.argmin(good))
        found = chunk.rows[column][row].as_py()
        raise chunk.error(column, f"{rule}, found {'null' if found is None else repr(found)}", row)


@contextmanager
def placed(chunk: Chunk, column: str, lengths: Array | None = None) -> Iterator[None]:
    """Give a misspelt value its place. With `lengths`, values are the items of each row's list."""
    try:
        yield
    except Misspelt as error:
        at, problem = error.args
        row = at if at is None or lengths is None else int(np.searchsorted(np.cumsum(lengths), at, side="right"))
        raise chunk.error(column, problem, row) from None


def _factorize(values: pa.Array, written: bool) -> Ids:
    """Only the distinct values are looked at closely. `written` ids come from text that has no types."""
    if pa.types.is_dictionary(values.type):
        values = values.dictionary_decode()
    if isinstance(values, pa.ExtensionArray):
        values = values.storage
    if pa.types.is_nested(values.type):
        raise Misspelt(None, f'expected single ids, found {values.type}; a list is a history or kind = "bag"')
    encoded = pc.dictionary_encode(values.cast(pa.int64()) if pa.types.is_null(values.type) else values, "encode")
    distinct, codes = encoded.dictionary, encoded.indices.to_numpy().copy()
    try:
        if pa.types.is_floating(distinct.type):
            distinct = _whole(distinct)
        elif written and is_text(distinct):
            distinct = spelling.clean_ids(distinct)
    except Misspelt as error:
        raise Misspelt(int(np.argmax(codes == error.args[0])), error.args[1]) from None
    return Ids(keys_of(distinct), codes)


def _whole(values: pa.Array) -> pa.Array:
    """DataFrames turn integer columns with gaps into floats, which are exact only up to a point."""
    numbers = values.to_numpy(zero_copy_only=False)
    exact, missing = 2.0 ** (np.finfo(numbers.dtype).nmant + 1), np.isnan(numbers)
    good = missing | ((numbers == np.floor(numbers)) & (np.abs(numbers) <= exact))
    if not good.all():
        at = int(np.argmin(good))
        rule = f"an id stored as {values.type} must be a whole number up to {exact:.0f}"
        raise Misspelt(at, f"{rule}, found {numbers[at]}; store ids as integers or text")
    return pa.array(np.nan_to_num(numbers).astype(np.int64), mask=missing)
