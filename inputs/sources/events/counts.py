"""n_j for an event log, found without writing out any sample's history."""

import numpy as np

from dinrec.inputs.samples import Array, offsets_of, ranges
from dinrec.inputs.sources.events.timeline import Timeline, age_rows

_AGES_LOOKED_AT = 1 << 20


class Counter:
    """Counts over the training targets of one block."""

    def __init__(self, timeline: Timeline, max_length: int) -> None:
        self._timeline, self._max_length = timeline, max_length
        self.targets = np.flatnonzero(timeline.target & (timeline.period == 0))
        self._end, self._length = timeline.end[self.targets], timeline.length[self.targets]
        # How many histories end at or before each position.
        self._ended = offsets_of(np.bincount(self._end[self._length > 0], minlength=timeline.offsets[-1] + 1))[1:]

    def add_field(self, codes: Array, in_history: Array, as_candidate: Array | None) -> None:
        """Given each event's code, add to each code's count of the histories that hold it, and of the targets
        that have it while their history doesn't.

        Within a history the last event with a code stands for it. An event is that for the histories which end
        after it, but not after its code's next event, nor so late that it has dropped out.
        """
        timeline = self._timeline
        pairs = (codes[timeline.remembered].astype(np.int64) << 32) | np.arange(timeline.offsets[-1])
        pairs = np.append(np.sort(pairs), np.iinfo(np.int64).max)
        code, position = pairs >> 32, pairs & 0xFFFFFFFF
        user_end = np.repeat(timeline.offsets[1:], np.diff(timeline.offsets))[position[:-1]]
        last_end = np.minimum(user_end, position[:-1] + self._max_length)
        last_end = np.where(code[1:] == code[:-1], np.minimum(last_end, position[1:]), last_end)
        np.add.at(in_history, code[:-1], (self._ended[last_end] - self._ended[position[:-1]]).astype(in_history.dtype))
        if as_candidate is not None:
            order = np.argsort(mine := (codes[self.targets].astype(np.int64) << 32) | self._end)
            mine, first = mine[order], (mine - self._length)[order]
            absent = pairs[np.searchsorted(pairs, first)] >= mine
            np.add.at(as_candidate, mine[absent] >> 32, 1.0)

    def add_ages(self, time: Array, in_history: Array) -> None:
        """An age belongs to a pair of target and event, so a large block is estimated from a share of its targets."""
        step = 1 + int(self._length.sum()) // _AGES_LOOKED_AT
        targets, end, length = self.targets[::step], self._end[::step], self._length[::step]
        rows = age_rows(
            np.repeat(time[targets], length) - time[self._timeline.remembered][ranges(end - length, length)]
        )
        new = np.diff(rows + len(in_history) * np.repeat(np.arange(len(targets)), length), prepend=-1) != 0
        in_history += step * np.bincount(rows[new], minlength=len(in_history))
        in_history[0] += len(self.targets)
