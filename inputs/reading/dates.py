"""Times: numbers as they are, and dates in their usual spellings as seconds since 1970 (UTC unless they say)."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache, lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dinrec.inputs.reading import columns, spelling
from dinrec.inputs.reading.chunk import Chunk
from dinrec.inputs.reading.spelling import Misspelt, first
from dinrec.inputs.samples import Array

_PARTS = (
    r"(?i)^\s*(?P<day>.+?)(?:(?:T|,?\s+)(?P<h>\d{1,2}):(?P<m>[0-5]\d)(?::(?P<s>[0-6]\d(?:[.,]\d+)?))?"
    r"\s*(?P<half>[ap]m)?\s*(?:Z|UTC|GMT)?(?:(?P<sign>[-+])(?P<zh>\d\d):?(?P<zm>\d\d)?)?)?\s*$"
)
_CLEAR = ("%Y %m %d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%d %b %y", "%Y %b %d")
_BY_ORDER: dict[bool | None, tuple[str, ...]] = {True: ("%d %m %Y", "%d %m %y"), False: ("%m %d %Y", "%m %d %y")}


class Clock:
    """Reads one column of times. Whether 01/02/2024 is in February is settled once, by `day_first` or by all rows."""

    def __init__(self, column: str, day_first: bool | None, chunks: Callable[[], Iterable[Chunk]]) -> None:
        self.column = column
        self._day_first = cache(lambda: _settled_order(chunks(), column) if day_first is None else day_first)

    def __call__(self, chunk: Chunk) -> Array:
        values = columns.plain(chunk, self.column)
        with columns.placed(chunk, self.column):
            times = parse_times(values, chunk.options.decimal, self._day_first)
        columns.require(chunk, self.column, np.isfinite(times), "every event needs a time")
        return times


def parse_times(values: pa.Array, decimal: str | None, day_first: Callable[[], bool | None]) -> Array:
    """Float64, NaN where one is missing."""
    if columns.is_text(values):
        values = pc.if_else(spelling.is_missing(values), None, values) if not _castable(values) else values
        if (
            first(pc.match_substring_regex(values.drop_null()[:100], r"^[-+]?[\d\s,']*[.,]?\d*([eE]\+?\d+)?\s*$"))
            is None
        ):
            return _from_text(values, day_first)
        values = spelling.parse_numbers(values, decimal)
    if pa.types.is_timestamp(values.type) or pa.types.is_date(values.type):
        microseconds = values.cast(pa.timestamp("us", getattr(values.type, "tz", None)), safe=False).cast(pa.int64())
        return microseconds.to_numpy(zero_copy_only=False) / 1e6
    try:
        return values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    except pa.ArrowException:
        raise Misspelt(None, f"expected numbers or dates, found {values.type}") from None


def _castable(text: pa.Array) -> bool:
    return pc.all(pc.ascii_is_decimal(text)).as_py()


def _from_text(text: pa.Array, day_first: Callable[[], bool | None]) -> Array:
    for zone in (None, "UTC"):
        with suppress(pa.ArrowInvalid):  # ISO 8601, the quick way
            return parse_times(text.cast(pa.timestamp("us", zone)), None, day_first)
    parts = pc.extract_regex(text, _PARTS)
    days = pc.dictionary_encode(pc.struct_field(parts, "day"), "encode")
    midnights = []
    for code, day in enumerate(days.dictionary.to_pylist()):
        readings: dict[bool | None, float] = _readings(day) if day else {None: np.nan}
        order = None if None in readings else day_first()
        if order is None and len(set(readings.values())) == 1:
            order = next(iter(readings))
        if order not in readings:
            problem = "could be day first or month first; set events.day_first" if len(readings) > 1 else "is no date"
            mixed = " in the order of day and month that the others have" * (len(readings) == 1)
            raise Misspelt(first(pc.equal(days.indices, code)), f"{day!r} {problem}{mixed}")
        midnights.append(readings[order])

    def number(name: str) -> Array:
        digits = pc.replace_substring(pc.struct_field(parts, name).fill_null(""), ",", ".")
        return pc.binary_join_element_wise("0", digits, "").cast(pa.float64()).to_numpy()

    def says(name: str, word: str) -> Array:
        return pc.equal(pc.ascii_lower(pc.struct_field(parts, name).fill_null("")), word).to_numpy(zero_copy_only=False)

    hours = np.where(says("half", ""), number("h"), number("h") % 12 + 12 * says("half", "pm"))
    zone = (60 * number("zh") + number("zm")) * np.where(says("sign", "-"), -1, 1)
    return np.array(midnights)[days.indices.to_numpy()] + 60 * (60 * hours + number("m") - zone) + number("s")


@lru_cache(maxsize=1 << 16)
def _readings(day: str) -> dict[bool | None, float]:
    """A day's midnight, under None if the spelling is clear, and otherwise under each `day_first` that fits."""
    words = " ".join(
        re.split(r"[-/.,\s]+", re.sub(r"(?i)^(mon|tue|wed|thu|fri|sat|sun)\w*|(?<=\d)(st|nd|rd|th)", "", day))
    )
    dotted = re.fullmatch(r"\d+\.\s?\d+\.\s?\d+", day)  # nobody writes the month first with dots
    forms = {None: (*_CLEAR, *(_BY_ORDER[True] if dotted else ())), **_BY_ORDER}
    readings: dict[bool | None, float] = {}
    for order, form in ((key, form) for key in forms for form in forms[key]):
        with suppress(ValueError):
            readings.setdefault(order, datetime.strptime(words.strip(), form).replace(tzinfo=UTC).timestamp())
    return {None: readings[None]} if None in readings else readings


def _settled_order(chunks: Iterable[Chunk], column: str) -> bool | None:
    for chunk in chunks:
        if column in chunk.rows.column_names and columns.is_text(text := columns.plain(chunk, column)):
            for day in pc.unique(pc.struct_field(pc.extract_regex(text, _PARTS), "day")).drop_null().to_pylist():
                if len(readings := _readings(day)) == 1 and None not in readings:
                    return next(iter(readings))
    return None
