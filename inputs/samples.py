"""Encoded samples as flat arrays. A chunk of a file, a whole split, a batch and a request are all `Samples`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

_IDS_WORTH_A_SLICE = 256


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


def run_starts(values: Array) -> Array:
    """[N] true for the first value, and for each that differs from the one before."""
    starts = np.ones(len(values), bool)
    starts[1:] = values[1:] != values[:-1]
    return starts


def _concatenate(parts: Sequence[Mapping[str, Array]]) -> dict[str, Array]:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


@dataclass(frozen=True)
class Lists:
    """Jagged ids: list i of a feature is `values[feature][offsets[i]:offsets[i + 1]]`."""

    offsets: Array
    values: dict[str, Array]

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def lengths(self) -> Array:
        return np.diff(self.offsets)

    def spans(self, index: Array) -> tuple[Array, Array]:
        """Where each of these lists starts, and its length."""
        starts = self.offsets[index]
        return starts, self.offsets[index + 1] - starts

    def take(self, index: Array) -> "Lists":
        starts, lengths = self.spans(index)
        offsets = offsets_of(lengths)
        runs = np.flatnonzero(run_starts(starts - offsets[:-1]))
        if 0 < _IDS_WORTH_A_SLICE * len(runs) <= offsets[-1]:  # as in a batch, which is made of runs of rows
            ends = starts[runs] + np.diff(offsets[runs], append=offsets[-1])
            slices = list(map(slice, starts[runs].tolist(), ends.tolist()))
            return Lists(offsets, {name: np.concatenate([ids[s] for s in slices]) for name, ids in self.values.items()})
        positions = ranges(starts, lengths)
        return Lists(offsets, {name: ids.take(positions) for name, ids in self.values.items()})

    def between(self, start: int, stop: int) -> "Lists":
        """Lists `start` to `stop`, with views of their ids."""
        offsets = self.offsets[min(start, len(self)) : stop + 1]
        return Lists(offsets - offsets[0], {name: ids[offsets[0] : offsets[-1]] for name, ids in self.values.items()})

    @staticmethod
    def concatenate(parts: Sequence["Lists"]) -> "Lists":
        offsets = offsets_of(np.concatenate([part.lengths for part in parts]))
        return Lists(offsets, _concatenate([part.values for part in parts]))


@dataclass(frozen=True)
class Samples:
    """B candidates with their features, and the histories of the R requests that they belong to."""

    ids: dict[str, Array]
    bags: dict[str, Lists]
    numbers: Array
    """[B, width]"""
    histories: dict[str, Lists]
    """R lists each."""
    owner: Array
    """[B] each candidate's request. It counts up from 0, so a request's candidates follow one another."""
    label: Array
    weight: Array
    group: Array
    pointers: dict[str, Array] = field(default_factory=dict)
    """[B] each, for targets whose item and history lie in an event log."""

    @staticmethod
    def unlabelled(ids: dict[str, Array], bags: dict[str, Lists], numbers: Array) -> "Samples":
        """With these features, no history, and a request for each candidate."""
        count = len(numbers)
        label, weight, group = np.zeros(count, np.float32), np.ones(count, np.float32), np.zeros(count, np.uint64)
        return Samples(ids, bags, numbers, {}, np.arange(count), label, weight, group)

    @staticmethod
    def concatenate(parts: Sequence["Samples"]) -> "Samples":
        """Of at least one part. No request spans two of them."""
        if len(parts) == 1:
            return parts[0]
        first = parts[0]
        return Samples(
            ids=_concatenate([part.ids for part in parts]),
            bags={name: Lists.concatenate([part.bags[name] for part in parts]) for name in first.bags},
            numbers=np.concatenate([part.numbers for part in parts]),
            histories={name: Lists.concatenate([part.histories[name] for part in parts]) for name in first.histories},
            owner=np.cumsum(np.concatenate([run_starts(part.owner) for part in parts])) - 1,
            label=np.concatenate([part.label for part in parts]),
            weight=np.concatenate([part.weight for part in parts]),
            group=np.concatenate([part.group for part in parts]),
            pointers=_concatenate([part.pointers for part in parts]),
        )

    def __len__(self) -> int:
        return len(self.label)

    @property
    def shares_histories(self) -> bool:
        """Whether some request has several candidates."""
        return any(len(history) < len(self) for history in self.histories.values())

    def take(self, index: Array) -> "Samples":
        """Copies of these samples. Neighbours in `index` that shared their histories still do."""
        requests = self.owner[index]
        starts = run_starts(requests)
        return Samples(
            ids={name: ids[index] for name, ids in self.ids.items()},
            bags={name: bag.take(index) for name, bag in self.bags.items()},
            numbers=self.numbers[index],
            histories={name: history.take(requests[starts]) for name, history in self.histories.items()},
            owner=np.cumsum(starts) - 1,
            label=self.label[index],
            weight=self.weight[index],
            group=self.group[index],
            pointers={name: values[index] for name, values in self.pointers.items()},
        )

    def between(self, start: int, stop: int) -> "Samples":
        """Samples `start` to `stop`, as views."""
        requests = self.owner[start:stop]
        first, end = (requests[0], requests[-1] + 1) if len(requests) else (0, 0)
        return Samples(
            ids={name: ids[start:stop] for name, ids in self.ids.items()},
            bags={name: bag.between(start, stop) for name, bag in self.bags.items()},
            numbers=self.numbers[start:stop],
            histories={name: history.between(first, end) for name, history in self.histories.items()},
            owner=requests - first,
            label=self.label[start:stop],
            weight=self.weight[start:stop],
            group=self.group[start:stop],
            pointers={name: values[start:stop] for name, values in self.pointers.items()},
        )

    def unshared(self) -> "Samples":
        """With a copy of its histories for each candidate."""
        if not self.shares_histories:
            return self
        copies = {name: history.take(self.owner) for name, history in self.histories.items()}
        return replace(self, histories=copies, owner=np.arange(len(self)))

    def history_lengths(self, history: str) -> Array:
        """[B] the number of events that each candidate sees."""
        return self.histories[history].lengths[self.owner]

    def with_ids(self, change: Callable[[str, Array], Array]) -> "Samples":
        """With each array of ids replaced by what `change` makes of its feature and it."""

        def changed(lists: Lists) -> Lists:
            return Lists(lists.offsets, {feature: change(feature, ids) for feature, ids in lists.values.items()})

        return replace(
            self,
            ids={name: change(name, ids) for name, ids in self.ids.items()},
            bags={name: changed(bag) for name, bag in self.bags.items()},
            histories={name: changed(history) for name, history in self.histories.items()},
        )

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
                for ids, lists in self.unshared().lookups(feature)
            ]
        )
        pairs.sort()
        return np.bincount(pairs[run_starts(pairs)] & 0xFFFFFFFF, minlength=size)

    def occurrences(self, feature: str, row: int) -> Array:
        """[B] how often each sample has this row of `feature`: as its own id, in a bag or in its histories."""

        def in_each(lists: Lists) -> Array:
            positions = np.flatnonzero(lists.values[feature] == row)
            return np.diff(np.searchsorted(positions, lists.offsets))

        counts = np.zeros(len(self), np.int64)
        if feature in self.ids:
            counts += self.ids[feature] == row
        if feature in self.bags:
            counts += in_each(self.bags[feature])
        for history in self.histories.values():
            if feature in history.values:
                counts += in_each(history)[self.owner]
        return counts
