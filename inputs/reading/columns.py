"""One column of a chunk, checked. Every complaint names the file, the column and the row."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dinrec.inputs.config import MAX_LIST_LENGTH
from dinrec.inputs.fields.keys import keys_of
from dinrec.inputs.reading import format1, lists, spelling, tables
from dinrec.inputs.reading.chunk import Chunk
from dinrec.inputs.reading.compound import compound_value
from dinrec.inputs.reading.ids import CodedIds, Ids, IntegerIds
from dinrec.inputs.reading.spelling import Misspelt
from dinrec.inputs.samples import Array, offsets_of, ranges

_FLOAT32_MAX = float(np.finfo(np.float32).max)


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
        return _factorize(chunk, column, plain(chunk, column))


def id_lists(chunk: Chunk, column: str, keep: int | None = None, feature: str | None = None) -> tuple[Ids, Array]:
    """The last `keep` ids of each row's list, joined, and each list's whole length. A null list is empty.

    A history names the `feature` whose ids it holds.
    """
    cells, bare = split(chunk, column, feature)
    if bare and feature and is_text(candidates := plain(chunk, feature)):
        # Genres such as Action|Comedy are commonly one id, and then are one in the history too.
        bare = not spelling.contains(candidates, "|")
    lengths = pc.list_value_length(cells).fill_null(0).to_numpy().astype(np.int64)
    values, kept = cells.flatten(), np.minimum(lengths, keep or MAX_LIST_LENGTH)
    if (cut := kept < lengths).any():
        if keep is None:
            raise chunk.error(column, f"a bag holds at most {MAX_LIST_LENGTH:,} ids", int(cut.argmax()))
        values = values.take(ranges(offsets_of(lengths)[1:] - kept, kept))
    with placed(chunk, column, kept):
        return _factorize(chunk, column, values, listed=True, bare=bare), lengths


def split(chunk: Chunk, column: str, feature: str | None = None) -> tuple[pa.Array, bool]:
    """The column as Arrow lists, and whether they were text with no brackets."""
    cells, separator = plain(chunk, column), chunk.options.list_separator
    if is_text(cells):
        with placed(chunk, column):
            if chunk.options.reading_format == 1:
                return format1.split_lists(cells, separator), False
            if chunk.quick_lists and (found := chunk.quick_lists(cells, separator)) is not None:
                return found, False
            return lists.split_lists(cells, separator, plain(chunk, feature) if feature else None)
    if not pa.types.is_nested(cells.type) and pc.all(cells.is_null(nan_is_null=True), min_count=0).as_py():
        return pa.nulls(len(cells), pa.list_(pa.int64())), False
    if not tables.is_list(cells):
        raise chunk.error(column, f"expected a list of ids in each row, found {cells.type}")
    if pa.types.is_nested(cells.type.value_type):
        raise chunk.error(column, f"each item of a list must be one id, found {cells.type.value_type}")
    return cells, False


def floats(chunk: Chunk, column: str) -> Array:
    values = plain(chunk, column)
    if is_text(values):
        with placed(chunk, column):
            mark = chunk.decimal_mark(column, values) if chunk.decimal_mark else chunk.options.decimal
            values = spelling.parse_numbers(values, mark)
    try:
        return values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    except (pa.ArrowNotImplementedError, pa.ArrowInvalid) as error:
        raise chunk.error(column, f"expected numbers, found {values.type}") from error


def plain(chunk: Chunk, column: str) -> pa.Array:
    """The column, without the layouts that only store it differently."""
    return tables.plain(chunk.rows[column])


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


def _factorize(chunk: Chunk, column: str, values: pa.Array, *, listed: bool = False, bare: bool = False) -> Ids:
    """Only the distinct values are looked at closely. They are the column's cells, or the items of its lists."""
    if pa.types.is_integer(values.type):
        return IntegerIds(values)
    if is_text(values) and (numbers := spelling.as_plain_integers(values)) is not None:
        return IntegerIds(numbers)
    distinct, codes = _distinct(values)
    try:
        if pa.types.is_floating(distinct.type):
            distinct = _whole(distinct)
        elif chunk.options.reading_format == 1:
            written = chunk.lines is not None or (listed and is_text(plain(chunk, column)))
            distinct = format1.clean_ids(distinct) if written and is_text(distinct) else distinct
        elif is_text(distinct):
            distinct = spelling.clean_ids(distinct)
            if column not in chunk.options.plain_ids and (found := compound_value(distinct, listed=listed, bare=bare)):
                at, problem = found
                remedy = "If these are real ids, name the column in `plain_ids`"
                raise Misspelt(at, f"{distinct[at].as_py()!r:.100} {problem}. {remedy}")
        else:
            distinct = _as_written(distinct, values.type)
    except Misspelt as error:
        raise Misspelt(int(np.argmax(codes == error.args[0])), error.args[1]) from None
    return CodedIds(keys_of(distinct), codes)


def _distinct(values: pa.Array) -> tuple[pa.Array, Array]:
    """The distinct values, null among them, and each value's index into those."""
    if pa.types.is_dictionary(values.type):
        used, codes = _distinct(values.indices)
        return values.dictionary.take(used), codes
    if isinstance(values, pa.ExtensionArray):
        values = values.storage
    if pa.types.is_nested(values.type):
        remedy = 'a list is a history or kind = "bag", and a slate needs a row for each shown item'
        raise Misspelt(None, f"expected single ids, found {values.type}; {remedy}")
    encoded = pc.dictionary_encode(values.cast(pa.int64()) if pa.types.is_null(values.type) else values, "encode")
    return encoded.dictionary, encoded.indices.to_numpy()


def _as_written(ids: pa.Array, kind: pa.DataType) -> pa.Array:
    """Decimals, times and UUIDs as a text file has them, whatever their scale or unit."""
    if kind == pa.uuid():
        digits = pa.array([value and value.hex() for value in ids.to_pylist()], pa.string())
        return pc.replace_substring_regex(digits, "^(.{8})(.{4})(.{4})(.{4})", r"\1-\2-\3-\4-")
    if pa.types.is_decimal(ids.type) or pa.types.is_timestamp(ids.type):
        text = pc.replace_substring_regex(ids.cast(pa.string()), r"^0E[-+]\d+$", "0")
        return pc.replace_substring_regex(text, r"\.0*$|(\.\d*[1-9])0+$", r"\1")
    return ids


def _whole(values: pa.Array) -> pa.Array:
    """DataFrames turn integer columns with gaps into floats, which are exact only up to a point."""
    numbers = values.to_numpy(zero_copy_only=False)
    exact, missing = 2.0 ** (np.finfo(numbers.dtype).nmant + 1), np.isnan(numbers)
    good = missing | ((numbers == np.floor(numbers)) & (np.abs(numbers) <= exact))
    if not good.all():
        at = int(np.argmin(good))
        rule = f"an id stored as {values.type} must be a whole number up to {exact:.0f}"
        remedy = "store ids as integers or text, and a vector as columns of numbers"
        raise Misspelt(at, f"{rule}, found {numbers[at]}; {remedy}")
    return pa.array(np.nan_to_num(numbers).astype(np.int64), mask=missing)
