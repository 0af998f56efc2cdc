"""Finding the requests in rows that each bring a copy of their histories."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from dinrec.inputs.samples import Array, Lists, Samples, ranges

MAX_CANDIDATES = 16
"""Of a stored request. The shuffle keeps a request together, so a larger one would let few users fill a batch."""


def repeats_previous(histories: Mapping[str, Lists]) -> Array:
    """[N] whether a row has events, and in every history the same as the row before it."""
    lengths = np.array([history.lengths for history in histories.values()])
    repeats: Array = lengths.sum(0) > 0
    repeats[:1] = False
    repeats[1:] &= (lengths[:, 1:] == lengths[:, :-1]).all(0)
    for compared in (1, None):  # The first event alone rules out most rows, and cheaply.
        for history in histories.values():
            rows = np.flatnonzero(repeats)
            starts, own_lengths = history.spans(rows)
            counts = own_lengths.clip(max=compared) if compared else own_lengths
            positions = ranges(starts, counts)
            in_previous_row = positions - np.repeat(own_lengths, counts)
            for ids in history.values.values():
                repeats[np.repeat(rows, counts)[ids[positions] != ids[in_previous_row]]] = False
    return repeats


def sharing_histories(samples: Samples) -> Samples:
    """Unshared samples, with one copy of the histories for each run of neighbours that have the same."""
    starts = ~repeats_previous(samples.histories)
    return replace(samples, histories=histories_at(samples, starts), owner=np.cumsum(starts) - 1)


def histories_at(samples: Samples, starts: Array) -> dict[str, Lists]:
    """Of the unshared samples that start a request."""
    if starts.all():
        return samples.histories
    return {name: history.take(np.flatnonzero(starts)) for name, history in samples.histories.items()}


class RequestFinder:
    """Cuts a stream of unshared samples into requests, in the same places however it comes in chunks."""

    def __init__(self) -> None:
        self._last_histories: dict[str, Lists] = {}
        self._last_run = 0
        """How many rows in a row have had `_last_histories`."""

    def starts(self, samples: Samples) -> Array:
        """[N] whether each of the next samples starts a request."""
        repeats = repeats_previous(samples.histories)
        if not len(samples):
            return repeats
        if self._last_histories:
            seam = {
                name: last.followed_by(samples.histories[name].between(0, 1))
                for name, last in self._last_histories.items()
            }
            repeats[0] = repeats_previous(seam)[1]
        row = np.arange(len(samples))
        run_start = np.maximum.accumulate(np.where(repeats, -self._last_run, row))
        place_in_run = row - run_start
        self._last_histories = {name: history.take(row[-1:]) for name, history in samples.histories.items()}
        self._last_run = int(place_in_run[-1]) + 1
        return place_in_run % MAX_CANDIDATES == 0
