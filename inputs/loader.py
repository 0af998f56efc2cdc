"""Training batches. Global batch m depends on the data, the seed and m, never on the number of ranks."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from dinrec.inputs.fields.keys import scramble
from dinrec.inputs.prepare import Prepared
from dinrec.inputs.samples import Array, Samples, run_starts
from dinrec.inputs.storage.split import Split

_RUNS_PER_BATCH = 64
_ORDER, _HIDING, _PRETRAINING, _NEGATIVES, _HELD_OUT = range(5)


class Share(NamedTuple):
    """One rank's part of every global batch."""

    rank: int = 0
    ranks: int = 1

    def largest(self, rows: int) -> int:
        """The largest part that any rank gets."""
        return -(-rows // self.ranks)

    def of(self, rows: int) -> slice:
        return slice(self.rank * self.largest(rows), (self.rank + 1) * self.largest(rows))


class HistorySize(NamedTuple):
    events: int
    pairs: int
    """Of a candidate and an event that it sees."""


class LocalBatch(NamedTuple):
    samples: Samples
    """This rank's, with weights that sum to 1 over all ranks."""
    largest: dict[str, HistorySize]
    """For each history, the most that any rank has."""


@dataclass(frozen=True)
class Loader:
    data: Prepared
    batch_size: int
    seed: int
    share: Share

    @property
    def steps_per_epoch(self) -> int:
        return -(-len(self.data.splits["train"]) // self.batch_size)

    def samples_before(self, step: int) -> int:
        epochs, steps = divmod(step, self.steps_per_epoch)
        return epochs * len(self.data.splits["train"]) + steps * self.batch_size

    def rows(self, step: int) -> Array:
        """The store's rows that make up global batch `step`.

        The store is shuffled already, so an epoch shuffles short runs of it, which are cheap to read
        from a disk. The runs start elsewhere in each epoch.
        """
        split = self.data.splits["train"]
        epoch, batch = divmod(step, self.steps_per_epoch)
        # Both ends of a run may cut a request, so runs grow with the requests.
        length = split.rows_per_request * split.unit * max(1, self.batch_size // (split.unit * _RUNS_PER_BATCH))
        order, turn = _epoch_order(len(split) // length, self.seed, epoch)
        first = batch * self.batch_size
        run, within = np.divmod(np.arange(first, min(first + self.batch_size, len(split))), length)
        return (order[run] * length + within + turn * split.unit) % len(split)

    def batch(self, step: int) -> LocalBatch:
        split, rows = self.data.splits["train"], self.rows(step)
        mine = rows[self.share.of(len(rows))]
        samples = split.take(mine, _salt(self.seed, _NEGATIVES, step // self.steps_per_epoch))
        samples.weight[:] = samples.weight / max(split.weights(rows).sum(dtype=np.float64), np.finfo(float).tiny)
        self.data.encoding.hide(samples, scramble(mine + _salt(self.seed, _HIDING, step)))
        return LocalBatch(samples, {name: self._largest(name, rows) for name in samples.histories})

    def pretraining_random(self, step: int) -> np.random.Generator:
        """The same on every rank."""
        return np.random.default_rng([self.seed, _PRETRAINING, step])

    def _largest(self, history: str, rows: Array) -> HistorySize:
        split = self.data.splits["train"]
        firsts = np.arange(0, len(rows), self.share.largest(len(rows)))
        starts_request = run_starts(split.requests(rows))
        starts_request[firsts] = True
        _, lengths = split.spans(history, rows)
        events = np.add.reduceat(lengths * starts_request, firsts)
        pairs = np.add.reduceat(lengths, firsts)
        return HistorySize(int(events.max()), int(pairs.max()))


def held_out(split: Split, seed: int) -> Iterator[Samples]:
    """The rows of valid or test, with negatives that the seed fixes."""
    for samples in split.read_only(_salt(seed, _HELD_OUT, 0)):
        # Negatives that couldn't be drawn are filler, not rows.
        yield samples if split.unit == 1 else samples.take(np.flatnonzero(samples.weight))


def _salt(seed: int, purpose: int, number: int) -> int:
    return int(np.random.SeedSequence([seed, purpose, number]).generate_state(1, np.uint64)[0]) >> 2


@lru_cache(maxsize=2)
def _epoch_order(runs: int, seed: int, epoch: int) -> tuple[Array, int]:
    """The order of an epoch's runs, with the short one last, and the row that the first run starts at."""
    random = np.random.default_rng([seed, _ORDER, epoch])
    return np.append(random.permutation(runs), runs), int(random.integers(1 << 40))
