"""Within a block of whole users: which events are targets, in which split, and with which history."""

from datetime import UTC, date, datetime
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from dinrec.inputs.config import AGE_ROWS, EventsConfig
from dinrec.inputs.errors import UserError
from dinrec.inputs.reading.dates import parse_times
from dinrec.inputs.reading.spelling import Misspelt
from dinrec.inputs.samples import Array, offsets_of

SPLITS = ("train", "valid", "test")
_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.1, 1_000_000


class Timeline(NamedTuple):
    """All but `firsts` and `offsets` have a value per event."""

    firsts: Array
    """Each user's first event."""
    user: Array
    """Counted from 0 in this block."""
    remembered: Array
    """Whether it enters histories."""
    offsets: Array
    """Where each user's remembered events begin, among those of the block."""
    end: Array
    """Where its history ends, among the remembered events."""
    length: Array
    target: Array
    period: Array
    """The index in `SPLITS` of the part of its user's time that it falls in."""


def lay_out(
    user: Array, time: Array, rest: Array | None, wanted: Array, label: Array | None, cuts: Array, config: EventsConfig
) -> Timeline:
    """For events sorted by user and time, of which `wanted` have a behaviour that is to be predicted.

    `rest` is as in `Times`, or None if all are zero.
    """
    new_user = np.append(True, user[1:] != user[:-1])
    firsts, user = np.flatnonzero(new_user), np.cumsum(new_user) - 1
    remembered = np.ones(len(user), bool) if label is None else (label == 1) | ~wanted
    before = offsets_of(remembered)
    # Events at the target's own time, such as the rest of its basket, stay out of its history.
    new_moment = new_user | np.append(True, time[1:] != time[:-1])
    if rest is not None:
        new_moment[1:] |= rest[1:] != rest[:-1]
    end = np.maximum.accumulate(np.where(new_moment, before[:-1], 0))
    offsets = np.append(before[firsts], before[-1])
    length = np.minimum(end - offsets[user], config.max_length)
    # Against sampled negatives, a user's first event has nothing to be predicted from.
    target = wanted if label is not None else wanted & (length > 0)
    if config.split == "last":
        slates = offsets_of(_first_of_moment(target, new_moment) if config.whole_slates else target)
        later = slates[np.append(firsts[1:], len(user))][user] - slates[1:]
        begun = slates[1:] > slates[firsts][user]
        period = np.where(begun, (2 - later).clip(0), 0)
    else:
        period = np.searchsorted(cuts, time, side="right")
    return Timeline(firsts, user, remembered, offsets, end, length, target, period)


def _first_of_moment(target: Array, new_moment: Array) -> Array:
    """Marks where each slate begins: the first event of every moment that has a target."""
    starts = np.flatnonzero(new_moment)
    marks = np.zeros(len(target), bool)
    marks[starts] = np.logical_or.reduceat(target, starts)
    return marks


def cuts_by_share(times: Array, rows: int, config: EventsConfig) -> Array:
    """The times at which valid and test begin, from a sample of the times of a log with so many rows.

    Each gets as near to its share as it can while the rows of one time stay together.
    """
    moments, counts = np.unique(times, return_counts=True)
    if len(moments) < len(SPLITS):
        raise UserError(
            f'events.split: "time" needs three different times, and the column {config.time!r} has {len(moments)}. '
            'Give the time at which test begins, or "none".'
        )
    size, before = len(times) * min(_HELD_OUT_SHARE, _MOST_HELD_OUT / rows), offsets_of(counts)
    test = 2 + np.abs(len(times) - before[2:-1] - size).argmin()
    valid = 1 + np.abs(before[test] - before[1:test] - size).argmin()
    return moments[[valid, test]]


def cut_times(config: EventsConfig, earliest: float, latest: float) -> Array:
    """The times at which valid and test begin, in the log's own unit."""
    # A log's numbers may count milliseconds, microseconds or nanoseconds since 1970.
    unit = next((10.0**power for power in (9, 6, 3) if latest >= 1e8 * 10.0**power), 1.0)
    cuts = [cut if isinstance(cut, int | float) else _seconds(cut, config) * unit for cut in config.cuts]
    if cuts != sorted(cuts) or not all(earliest < cut <= latest for cut in cuts):
        span = f"{earliest:.15g} to {latest:.15g}"
        if 1e8 < latest / unit < 1e10 and earliest > 0:
            span += ", or {:%F %T} to {:%F %T}".format(
                *(datetime.fromtimestamp(t / unit, UTC) for t in (earliest, latest))
            )
        raise UserError(f"events.split: the cuts must be in order and within the log's times, which run from {span}")
    return np.array(cuts * 2 if len(cuts) == 1 else cuts, float)


def age_rows(gaps: Array) -> Array:
    """Two rows for each doubling of the gap, in any unit of time. Row 0 is the candidate's."""
    return np.minimum(1 + 2 * np.log2(1 + gaps, dtype=np.float32), AGE_ROWS - 1).astype(np.int32)


def _seconds(cut: Any, config: EventsConfig) -> float:
    try:
        text = cut.isoformat() if isinstance(cut, date) else cut
        return float(parse_times(pa.array([text]), config.decimal, lambda: config.day_first)[0])
    except Misspelt as error:
        raise UserError(f'events.split: expected "last", "time", "none" or dates, but {error.args[1]}') from None
