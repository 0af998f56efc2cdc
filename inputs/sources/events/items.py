"""Numbering a log's items as it is read, and noting each one's first event."""

import numpy as np

from dinrec.inputs.fields.dictionary import KeyTable
from dinrec.inputs.samples import Array
from dinrec.inputs.system.compiled import LOOK_AHEAD, compiled, prefetch, read_only


class LoggedItems:
    def __init__(self) -> None:
        self._table = KeyTable()
        self._earliest = np.empty(0)

    @property
    def keys(self) -> Array:
        """By code."""
        return self._table.keys

    def add(self, keys: Array, times: Array) -> tuple[Array, Array]:
        """The next events' codes, and which of those events are earlier than all others so far of their item."""
        codes = self._table.codes(keys)
        if len(self._earliest) < len(self.keys):
            self._earliest = np.append(self._earliest, np.full(len(self.keys), np.inf))
        return codes, _earliest_so_far(codes, read_only(times), self._earliest)

    def finish(self) -> Array:
        """The keys by code. This frees the rest."""
        keys = self.keys
        self._table, self._earliest = KeyTable(), np.empty(0)
        return keys


@compiled
def _earliest_so_far(codes: Array, times: Array, earliest: Array) -> Array:
    is_earliest = np.zeros(len(codes), np.bool_)
    for i in range(len(codes)):
        if i + LOOK_AHEAD < len(codes):
            prefetch(earliest, codes[i + LOOK_AHEAD])
        if times[i] < earliest[codes[i]]:
            earliest[codes[i]], is_earliest[i] = times[i], True
    return is_earliest
