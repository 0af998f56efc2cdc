"""What a warm start keeps of the earlier run's log: its items, and each user's newest events."""

from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from dinrec.inputs.fields.encoding import Encoding
from dinrec.inputs.fields.keys import locate
from dinrec.inputs.samples import Array, Lists, Samples, offsets_of, ranges
from dinrec.inputs.sources.events.histories import Histories, HistoriesWriter
from dinrec.inputs.sources.events.times import Times

_EVENTS_PER_BLOCK = 1 << 19


class Moved(NamedTuple):
    """For each user of the new log."""

    by: Array
    """How far their events moved, from the new log to the joined one."""
    carried: Array
    """How many earlier events now come before them."""

    def repoint(self, targets: Samples, max_length: int) -> Samples:
        user, pointers = targets.group, targets.pointers
        end = pointers["end"] + self.by[user]
        length = np.minimum(pointers["length"] + self.carried[user], max_length).astype(np.int32)
        return replace(targets, pointers=pointers | {"end": end, "length": length})


class Carrier:
    """Takes ids from the table rows of the `old` encoding to those of the `new`."""

    def __init__(self, old: Encoding, new: Encoding) -> None:
        self._old, self._new = old.vocabularies, new.vocabularies

    def catalogue(self, old: Samples, new: Samples, undescribed: Array) -> Samples:
        """`new`, in which the `undescribed` items are as `old` has them. Both have items' keys as their groups."""
        index, known = locate(old.group, new.group)
        use_old, old = undescribed & known, old.take(index)
        ids = {name: np.where(use_old, self._rows(name, old.ids[name]), rows) for name, rows in new.ids.items()}
        choice = np.arange(len(new)) + len(new) * use_old
        bags = {}
        for name, bag in new.bags.items():
            theirs = replace(old.bags[name], values={name: self._rows(name, old.bags[name].values[name])})
            bags[name] = Lists.concatenate([bag, theirs]).take(choice)
        return replace(new, ids=ids, bags=bags, numbers=np.where(use_old[:, None], old.numbers, new.numbers))

    def histories(self, old: Histories, new: Histories, began: Times, limit: int, writer: HistoriesWriter) -> Moved:
        """Write `new`, with up to `limit` of each user's `old` events in front.

        Only events from before a user `began` in the new log are kept, so a log that repeats earlier days
        repeats no event.
        """
        users = np.union1d(old.users, new.users)
        of_old, of_new = np.searchsorted(users, old.users), np.searchsorted(users, new.users)
        index, returning = locate(new.users, old.users)
        first, last = old.offsets[:-1], old.offsets[1:]
        last = np.where(returning, old.before(first, last, Times(began.value[index], began.rest[index])), last)
        old_start, carried, new_start, added = np.zeros((4, len(users)), np.int64)
        carried[of_old] = np.minimum(last - first, limit)
        old_start[of_old] = last - carried[of_old]
        new_start[of_new], added[of_new] = new.offsets[:-1], np.diff(new.offsets)
        offsets = offsets_of(carried + added)

        cuts = np.unique(np.searchsorted(offsets[:-1], np.arange(_EVENTS_PER_BLOCK, offsets[-1], _EVENTS_PER_BLOCK)))
        for start, stop in pairwise([0, *cuts.tolist(), len(users)]):
            block = slice(start, stop)
            from_old, from_new = ranges(old_start[block], carried[block]), ranges(new_start[block], added[block])
            is_old = np.zeros(len(from_old) + len(from_new), bool)
            is_old[ranges(offsets[block] - offsets[start], carried[block])] = True
            old_rest, new_rest = (
                np.zeros(len(at), np.int16) if log.rest is None else log.rest[at]
                for log, at in ((old, from_old), (new, from_new))
            )
            piece = {
                "users": users[block],
                "offsets": offsets[start + (start > 0) : stop + 1],
                "time": _woven(is_old, old.time[from_old], new.time[from_new]),
                "rest": _woven(is_old, old_rest, new_rest),
            }
            fields = {
                name: _woven(is_old, self._rows(name, old.fields[name][from_old]), rows[from_new])
                for name, rows in new.fields.items()
            }
            writer.append(piece, fields)
            old.release()
            new.release()
        return Moved((offsets[:-1] + carried - new_start)[of_new], carried[of_new])

    def _rows(self, feature: str, rows: Array) -> Array:
        known, theirs = self._old[feature].rows_in(self._new[feature], rows)
        moved = np.zeros(len(rows), np.int32)
        moved[known] = theirs
        return moved


def _woven(is_old: Array, old: Array, new: Array) -> Array:
    values = np.empty(len(is_old), new.dtype)
    values[is_old], values[~is_old] = old, new
    return values
