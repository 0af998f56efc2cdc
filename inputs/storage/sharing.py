"""Finding the requests in rows that each bring a copy of their histories."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from dinrec.inputs.samples import Array, Lists, Samples, ranges, run_starts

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
    if starts.all():
        return samples
    histories = {name: history.take(np.flatnonzero(starts)) for name, history in samples.histories.items()}
    return replace(samples, histories=histories, owner=np.cumsum(starts) - 1)


def request_starts(runs: Array, carried: int) -> Array:
    """[N] whether each row starts a stored request, from the number of its run of equal histories.

    The first run, number 0, began `carried` rows before these.
    """
    row = np.arange(len(runs))
    run_start = np.maximum.accumulate(np.where(run_starts(runs) & (runs > 0), row, -carried))
    return (row - run_start) % MAX_CANDIDATES == 0
