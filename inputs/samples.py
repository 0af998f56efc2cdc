"""Encoded samples as flat arrays. A chunk of a file, a whole split and a batch are all `Samples`."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def offsets_of(lengths: Array) -> Array:
    """[N] lengths -> [N + 1] offsets."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def ranges(starts: Array, lengths: Array) -> Array:
    """Every `arange(start, start + length)`, joined."""
    offsets = offsets_of(lengths)
    positions = np.repeat(starts - offsets[:-1], lengths)
    positions += np.arange(len(positions))
    return positions


@dataclass(frozen=True)
class Lists:
    """Jagged ids: list i of a feature is `values[feature][offsets[i]:offsets[i + 1]]`."""

    offsets: Array
    values: dict[str, Array]

    @property
    def lengths(self) -> Array:
        return np.diff(self.offsets)

    def take(self, index: Array) -> "Lists":
        starts = self.offsets[index]
        lengths = self.offsets[index + 1] - starts
        positions = ranges(starts, lengths)
        return Lists(offsets_of(lengths), {name: ids.take(positions) for name, ids in self.values.items()})

    def between(self, start: int, stop: int) -> "Lists":
        """Lists `start` to `stop`, with views of their ids."""
        offsets = self.offsets[min(start, len(self.offsets) - 1) : stop + 1]
        return Lists(offsets - offsets[0], {name: ids[offsets[0] : offsets[-1]] for name, ids in self.values.items()})


@dataclass(frozen=True)
class Samples:
    """N candidates with their features, and the histories that they point at."""

    ids: dict[str, Array]
    bags: dict[str, Lists]
    histories: dict[str, Lists]
    numbers: Array
    """[N, width]"""
    label: Array
    weight: Array
    group: Array
    owner: Array | None = None
    """[N] the list that each candidate has in every history; None if candidate i has list i."""
    pointers: dict[str, Array] = field(default_factory=dict)
    """[N] each, for targets whose item and history lie in an event log."""

    def __len__(self) -> int:
        return len(self.label)

    def take(self, index: Array) -> "Samples":
        lists = index if self.owner is None else self.owner[index]
        return Samples(
            {name: ids[index] for name, ids in self.ids.items()},
            {name: bag.take(index) for name, bag in self.bags.items()},
            {name: history.take(lists) for name, history in self.histories.items()},
            self.numbers[index],
            self.label[index],
            self.weight[index],
            self.group[index],
            pointers={name: values[index] for name, values in self.pointers.items()},
        )

    def between(self, start: int, stop: int) -> "Samples":
        """Samples `start` to `stop`, as views. Each must have histories of its own."""
        assert self.owner is None
        return Samples(
            {name: ids[start:stop] for name, ids in self.ids.items()},
            {name: bag.between(start, stop) for name, bag in self.bags.items()},
            {name: history.between(start, stop) for name, history in self.histories.items()},
            self.numbers[start:stop],
            self.label[start:stop],
            self.weight[start:stop],
            self.group[start:stop],
            pointers={name: values[start:stop] for name, values in self.pointers.items()},
        )

    def unshared(self) -> "Samples":
        """With a copy of its histories for each candidate."""
        return self if self.owner is None else self.take(np.arange(len(self)))

    def lookups(self, feature: str) -> Iterator[tuple[Array, Lists | None]]:
        """Each array that holds ids of `feature`, with the lists that it belongs to, if any."""
        if feature in self.ids:
            yield self.ids[feature], None
        for lists in (*self.bags.values(), *self.histories.values()):
            if feature in lists.values:
                yield lists.values[feature], lists

    def containing(self, feature: str, size: int) -> Array:
        """[size] how many samples contain each id of `feature`, once however often it occurs there."""
        sample = np.arange(len(self), dtype=np.int64) << 32
        pairs = np.concatenate(
            [
                (sample if lists is None else np.repeat(sample, lists.lengths)) | ids
                for ids, lists in self.lookups(feature)
            ]
        )
        pairs.sort()
        return np.bincount(pairs[np.diff(pairs, prepend=-1) != 0] & 0xFFFFFFFF, minlength=size)

    def sharing_histories(self) -> Self:
        """The same samples, with one copy of the histories for each run of neighbours that have the same."""
        new = np.arange(len(self)) == 0
        for history in self.histories.values():
            new[1:] |= np.diff(history.lengths) != 0
        for history in self.histories.values():
            alike = np.flatnonzero(~new)
            lengths = history.lengths[alike]
            positions = ranges(history.offsets[alike], lengths)
            before = positions - np.repeat(lengths, lengths)
            for ids in history.values.values():
                new[np.repeat(alike, lengths)[ids[positions] != ids[before]]] = True
        if new.all():
            return self
        kept = {name: history.take(np.flatnonzero(new)) for name, history in self.histories.items()}
        return replace(self, histories=kept, owner=np.cumsum(new) - 1)
