"""n_j for an event log, found without writing out any sample's history."""

import numpy as np

from dinrec.inputs.samples import Array, offsets_of, ranges
from dinrec.inputs.sources.events.timeline import Timeline, age_rows
from dinrec.inputs.system.compiled import LOOK_AHEAD, compiled, prefetch

_AGES_LOOKED_AT = 1 << 20
_IN_HISTORY, _AS_CANDIDATE, _LAST_SEEN = range(3)


class FieldCounts:
    """For each code of one field of the events, over the training targets."""

    def __init__(self, codes: int) -> None:
        self.table = np.zeros((codes, 3), np.int64)
        self.events = 0
        """How many remembered events it has been through. `_LAST_SEEN` counts them from 1."""

    @property
    def in_history(self) -> Array:
        """The histories that hold it."""
        return self.table[:, _IN_HISTORY].astype(np.float64)

    @property
    def as_candidate(self) -> Array:
        """The targets that have it while their history doesn't."""
        return self.table[:, _AS_CANDIDATE].astype(np.float64)


class BlockCounter:
    """Counts over the training targets of one block."""

    def __init__(self, timeline: Timeline, max_length: int) -> None:
        self._timeline, self._max_length = timeline, max_length
        self.targets = np.flatnonzero(timeline.target & (timeline.period == 0))
        self._end, self._length = timeline.end[self.targets], timeline.length[self.targets]
        # How many histories end at or before each position.
        self._ended = offsets_of(np.bincount(self._end[self._length > 0], minlength=timeline.offsets[-1] + 1))[1:]

    def add_field(self, codes: Array, counts: FieldCounts) -> None:
        """`codes` has each event's."""
        remembered, targets = codes[self._timeline.remembered], codes[self.targets]
        histories = self._end, self._length, self._ended, self._timeline.offsets
        _count(remembered, targets, *histories, self._max_length, counts.table, counts.events)
        counts.events += len(remembered)

    def add_ages(self, time: Array, in_history: Array) -> None:
        """An age belongs to a pair of target and event, so a large block is estimated from a share of its targets."""
        step = 1 + int(self._length.sum()) // _AGES_LOOKED_AT
        targets, end, length = self.targets[::step], self._end[::step], self._length[::step]
        gaps = np.repeat(time[targets], length) - time[self._timeline.remembered][ranges(end - length, length)]
        rows = age_rows(gaps)
        new = np.diff(rows + len(in_history) * np.repeat(np.arange(len(targets)), length), prepend=-1) != 0
        in_history += step * np.bincount(rows[new], minlength=len(in_history))
        in_history[0] += len(self.targets)


@compiled
def _count(
    events: Array, targets: Array, ends: Array, lengths: Array, ended: Array, offsets: Array, max_length: int,
    table: Array, events_before: int,
) -> None:  # fmt: skip
    """An event is in the histories that end after it, until it drops out or its user's events end.

    It counts for those of them that the previous event with its code is not in.
    """
    target, user = 0, 0
    for position in range(len(events) + 1):
        while target < len(targets) and ends[target] == position:
            last_seen = table[targets[target], _LAST_SEEN] - 1 - events_before
            table[targets[target], _AS_CANDIDATE] += last_seen < position - lengths[target]
            target += 1
        if position == len(events):
            break
        if position + LOOK_AHEAD < len(events):
            prefetch(table, 3 * np.int64(events[position + LOOK_AHEAD]))
        while offsets[user + 1] <= position:
            user += 1
        row = table[events[position]]
        previous = row[_LAST_SEEN] - 1 - events_before
        last_end = min(position + max_length, offsets[user + 1])
        covered = min(max(position, previous + max_length), last_end) if previous >= offsets[user] else position
        row[_IN_HISTORY] += ended[last_end] - ended[covered]
        row[_LAST_SEEN] = events_before + position + 1
