"""A log's times: read to the nanosecond, and later asked for in any unit."""

from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dinrec.inputs.reading import columns
from dinrec.inputs.reading.chunk import Chunk
from dinrec.inputs.reading.dates import Clock
from dinrec.inputs.samples import Array

UNITS = {1: "seconds", 10**3: "milliseconds", 10**6: "microseconds", 10**9: "nanoseconds"}
_FIRST_SECOND, _LAST_SECOND = 1e8, 9e9
"""From 1973 to 2255. Within these years, a time's size tells its unit."""
_SHORTEST_WITH_NANOSECONDS = len("2024-01-01T00:00:00.1234567")


class Times(NamedTuple):
    """Ordered by `value`, and then by `rest`."""

    value: Array
    """Float64: the file's numbers, or its dates as seconds since 1970."""
    rest: Array
    """Int16: the nanoseconds that `value` is too coarse for."""

    @staticmethod
    def coarse(value: Array) -> "Times":
        return Times(value, np.zeros(len(value), np.int16))


def read_times(chunk: Chunk, clock: Clock, exact: bool) -> Times:
    value, given = clock(chunk), columns.plain(chunk, clock.column)
    if not (exact and len(value)):
        return Times.coarse(value)
    if 2**53 < value.max() < 2**63 and not pa.types.is_floating(given.type):
        with suppress(pa.ArrowException):
            return _of_integers(given.cast(pa.int64()).to_numpy())
    if columns.is_text(given) and pc.max(pc.binary_length(given)).as_py() >= _SHORTEST_WITH_NANOSECONDS:
        given = _as_timestamps(given)
    if pa.types.is_timestamp(given.type) and given.type.unit == "ns":
        return _in_unit(given.cast(pa.int64()).to_numpy(), 1)
    return Times.coarse(value)


def units_of(values: Array) -> Array:
    """How many make a second, for each value that can be a time since 1970, and otherwise 0."""
    fits = [(values >= _FIRST_SECOND * unit) & (values < _LAST_SECOND * unit) for unit in UNITS]
    return np.select(fits, list(UNITS))


@dataclass(frozen=True)
class TimeScale:
    """What a model knows of its log's times."""

    per_second: int
    """One of `UNITS`, or 0 if the times are numbers of the log's own, such as days since its start."""
    earliest: float
    latest: float

    @staticmethod
    def of(times: Array) -> "TimeScale":
        """From a sample. Its median decides the unit, so that a stray time can't."""
        sample = np.sort(times[:: 1 + len(times) // 4096]) if len(times) else np.zeros(1)
        return TimeScale(int(units_of(sample)[len(sample) // 2]), float(sample[0]), float(sample[-1]))

    def including(self, earliest: float, latest: float) -> "TimeScale":
        return replace(self, earliest=min(self.earliest, earliest), latest=max(self.latest, latest))

    @property
    def unit(self) -> str:
        return f"{UNITS[self.per_second]} since 1970" if self.per_second else "plain numbers"

    def __str__(self) -> str:
        text = f"{self.unit}, from {self.earliest:.19g} to {self.latest:.19g}"
        if self.per_second and (units_of(np.array([self.earliest, self.latest])) == self.per_second).all():
            first, last = (datetime.fromtimestamp(t / self.per_second, UTC) for t in (self.earliest, self.latest))
            text += f" ({first:%F} to {last:%F})"
        return text

    def convert(self, times: Times) -> tuple[Times, Array]:
        """The same moments in the log's unit, and which of them can be times of this log at all."""
        units, span = units_of(times.value), self.latest - self.earliest
        distance = np.maximum(self.earliest - times.value, times.value - self.latest)
        if not self.per_second:
            return times, (units == 0) | (distance <= 100 * span)
        value, rest = times.value.copy(), times.rest.copy()
        for unit in set(np.unique(units).tolist()) - {0, self.per_second}:
            rows = units == unit
            value[rows], rest[rows] = _in_unit(_nanoseconds(Times(value[rows], rest[rows]), unit), self.per_second)
        return Times(value, rest), (units > 0) | (distance <= span)


def _nanoseconds(times: Times, per_second: int) -> Array:
    """Through whole numbers: a time that is off by a rounding would let an event into its own history."""
    if per_second == 10**9:
        return times.value.astype(np.int64) + times.rest
    return np.rint(times.value * (10**6 // per_second)).astype(np.int64) * 1000 + times.rest


def _in_unit(nanoseconds: Array, per_second: int) -> Times:
    if per_second == 10**9:
        return _of_integers(nanoseconds)
    microseconds, rest = np.divmod(nanoseconds, 1000)
    return Times(microseconds / (10**6 // per_second), rest.astype(np.int16))


def _of_integers(numbers: Array) -> Times:
    value = numbers.astype(np.float64)
    return Times(value, (numbers - value.astype(np.int64)).astype(np.int16))


def _as_timestamps(text: pa.Array) -> pa.Array:
    """ISO 8601 text. Any other stays as it is."""
    for zone in (None, "UTC"):
        with suppress(pa.ArrowInvalid):
            text[:1].cast(pa.timestamp("ns", zone))  # failing on a whole column is slow
            return text.cast(pa.timestamp("ns", zone))
    return text
