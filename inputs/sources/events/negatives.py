"""Drawing negatives from the items that a user never touched, exactly and without retries.

Items lie end to end on a line, each as long as its weight. A draw is a point on what remains of the line
without the user's items, and a search among those items finds how far to shift it.
"""

from pathlib import Path

import numpy as np

from dinrec.inputs.config import EventsConfig
from dinrec.inputs.samples import Array, Lists, offsets_of, run_starts
from dinrec.inputs.sources.events.timeline import Timeline
from dinrec.inputs.storage.arrays import Arrays, ArraysWriter

_USERS_PER_BLOCK = 1 << 15


class Negatives:
    def __init__(self, folder: Path) -> None:
        files = Arrays(folder)
        arrays, self.release = files.under(), files.release
        self._edges, self._offsets, self.free = arrays["edges"], arrays["offsets"], arrays["free"]
        self._free_before, self._skipped = arrays["free_before"], arrays["skipped"]
        self._evenly = self._edges[-1] == len(self._edges) - 1 and arrays["even"][0]

    def draw(self, users: Array, dice: Array) -> Array:
        """An item for each user, who must have some `free` weight. `dice` are random 64-bit integers."""
        point = (dice % self.free[users].astype(np.uint64)).astype(self._edges.dtype)
        first = self._offsets[users]
        passed = search_within(self._free_before, first, self._offsets[users + 1], point, inclusive=True)
        point += np.where(passed > first, self._skipped.take(passed - 1, mode="clip"), 0).astype(point.dtype)
        return point if self._evenly else np.searchsorted(self._edges, point, side="right") - 1


def search_within(values: Array, low: Array, high: Array, sought: Array, *, inclusive: bool) -> Array:
    """In each sorted slice `low:high`, the end of the values below `sought`, or if `inclusive` up to it."""
    for bit in reversed(range(int((high - low).max(initial=0)).bit_length())):
        further = np.minimum(low + (1 << bit), high)
        found = values.take(further - 1, mode="clip")
        low = np.where(found <= sought if inclusive else found < sought, further, low)
    return low


def negatives_folder(split: str, config: EventsConfig) -> str:
    """Unless the split is by time, valid and test avoid the same items."""
    return "valid-negatives" if split == "test" and not config.splits_by_time else f"{split}-negatives"


def touched_items(timeline: Timeline, item: Array, by_period: bool) -> Lists:
    """Each user's distinct items, with the first period that must avoid them."""
    triples = np.sort((timeline.user << 33) | (item.astype(np.int64) << 2) | (timeline.period if by_period else 0))
    triples = triples[run_starts(triples >> 2)]
    values: dict[str, Array] = {
        "item": (triples >> 2 & 0x7FFFFFFF).astype(np.int32),
        "period": (triples & 3).astype(np.uint8),
    }
    return Lists(offsets_of(np.bincount(triples >> 33)), values)


def write_negatives(touched: Arrays, period: int, weights: Array, draws: Array | None, folder: Path) -> Array:
    """Prepare for drawing by these item `weights`, avoiding what each user had touched by the end of `period`.

    Returns how often each item is expected, if each user has that many `draws`.
    """
    writer, edges = ArraysWriter(folder), offsets_of(weights)
    narrow = np.int32 if edges[-1] < 2**31 else np.int64
    writer.append(("edges",), edges.astype(narrow))
    writer.append(("even",), np.array([(weights == 1).all()]))
    everyone, not_them = 0.0, np.zeros(len(weights))
    for first in range(0, len(touched["offsets",]) - 1, _USERS_PER_BLOCK):
        bounds = touched["offsets",][first : first + _USERS_PER_BLOCK + 1]
        kept = touched["period",][bounds[0] : bounds[-1]] <= period
        items, offsets = touched["item",][bounds[0] : bounds[-1]][kept], offsets_of(kept)[bounds - bounds[0]]
        mass, lengths = offsets_of(own := weights.take(items)), np.diff(offsets)
        skipped = mass[1:] - np.repeat(mass[offsets[:-1]], lengths)
        free = edges[-1] - np.diff(mass[offsets])
        writer.append_offsets(("offsets",), offsets)
        for name, array in {"free": free, "skipped": skipped, "free_before": edges.take(items) - skipped + own}.items():
            writer.append((name,), array.astype(narrow))
        if draws is not None:
            rate = draws[first : first + _USERS_PER_BLOCK] * (free > 0) / np.maximum(free, 1)
            everyone += rate.sum()
            np.add.at(not_them, items, np.repeat(rate, lengths))
        touched.release()
    writer.append(("skipped",), np.zeros(1, narrow))  # never empty, so that a clipped `take` has something to read
    writer.finish()
    return weights * (everyone - not_them).clip(0)
