"""Shuffling more rows than memory holds, in blocks that follow from the rows' number and size alone."""

import numpy as np

from dinrec.inputs.samples import Array

_BLOCK_BYTES = 16 << 20
_MOST_STRETCHES = 256


class Blocks:
    """The rows are cut into stretches, and each of those into a slice for every block.

    A block takes one slice from each stretch, and its user mixes them with `random`, block after block.
    Without `shuffled` there is one stretch, so the blocks keep the rows' order.
    """

    def __init__(self, rows: int, nbytes: int, *, shuffled: bool = True) -> None:
        self.count = max(1, -(-nbytes // _BLOCK_BYTES))
        self._stretches = min(self.count, _MOST_STRETCHES) if shuffled else 1
        self._rows_per_slice = rows / (self.count * self._stretches)
        self.random = np.random.default_rng(0)
        self._turns = self.random.integers(self.count, size=self._stretches) * shuffled

    def slices(self, block: int) -> tuple[Array, Array]:
        """Their first rows, and their ends."""
        numbers = np.arange(self._stretches) * self.count + (block + self._turns) % self.count
        return self._first_rows(numbers), self._first_rows(numbers + 1)

    def last_to_read(self, start: int, stop: int) -> int:
        """No later block has any of these rows."""
        first = max(0, int((start - 1) / self._rows_per_slice))
        end = min(int((stop + 1) / self._rows_per_slice) + 1, self.count * self._stretches)
        stretch, place = np.divmod(np.arange(first, end), self.count)
        return int(((place - self._turns[stretch]) % self.count).max())

    def _first_rows(self, slices: Array) -> Array:
        return (slices * self._rows_per_slice).round().astype(int)
