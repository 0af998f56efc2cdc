"""Training batches. Global batch m depends on the data, the seed and m, never on the number of ranks."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from dinrec.inputs.keys import scramble
from dinrec.inputs.prepare import Prepared
from dinrec.inputs.samples import Array, Lists, Samples
from dinrec.inputs.split import Split

_RUNS_PER_BATCH = 64
_ORDER, _HIDING, _WINDOWS, _NEGATIVES, _HELD_OUT = range(5)


class Share(NamedTuple):
    """One rank's part of every global batch."""

    rank: int = 0
    ranks: int = 1

    def most(self, rows: int) -> int:
        """The largest part that any rank gets."""
        return -(-rows // self.ranks)

    def of(self, rows: int) -> slice:
        return slice(self.rank * self.most(rows), (self.rank + 1) * self.most(rows))


class Batch(NamedTuple):
    samples: Samples
    """This rank's, with weights that sum to 1 over all ranks."""
    total: int
    """The number of samples on all ranks."""
    most_events: list[int]
    """For each history, the most events that any rank has."""


class Windows(NamedTuple):
    """A batch for pre-training DPN's refinement network."""

    events: Lists
    """W lists of equal length l."""
    wanted: Array
    """[W, l] true for the pattern's events, false for the noise."""
    total: int
    """The number of windows on all ranks."""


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
        size, unit = len(self.data.splits["train"]), self.data.splits["train"].unit
        epoch, start = divmod(step, self.steps_per_epoch)
        length = unit * max(1, self.batch_size // (unit * _RUNS_PER_BATCH))
        order, turn = _epoch_order(size // length, self.seed, epoch)
        run, within = np.divmod(np.arange(start * self.batch_size, min((start + 1) * self.batch_size, size)), length)
        return (order[run] * length + within + turn * unit) % size

    def batch(self, step: int) -> Batch:
        split, rows = self.data.splits["train"], self.rows(step)
        mine = rows[self.share.of(len(rows))]
        samples = split.take(mine, _salt(self.seed, _NEGATIVES, step // self.steps_per_epoch))
        samples.weight[:] = samples.weight / max(split.weights(rows).sum(dtype=np.float64), np.finfo(float).tiny)
        self.data.encoding.hide(samples, scramble(mine + _salt(self.seed, _HIDING, step)))
        firsts = np.arange(0, len(rows), self.share.most(len(rows)))
        most = [int(np.add.reduceat(split.spans(name, rows)[1], firsts).max()) for name in samples.histories]
        return Batch(samples, len(rows), most)

    def windows(self, step: int, history: str, length: int, keep: int) -> Windows:
        """From each long enough history of a batch: `keep` consecutive events, with random ones mixed in.

        The last event stays last. The noise comes from the batch's histories too, so that it is as
        popular as the pattern is.
        """
        split = self.data.splits["train"]
        starts, lengths = split.spans(history, self.rows(step))
        starts, lengths = starts[lengths >= keep], lengths[lengths >= keep]
        random = np.random.default_rng([self.seed, _WINDOWS, step])
        wanted = np.tile(np.arange(length) >= length - keep, (len(starts), 1))
        wanted[:, :-1] = random.permuted(wanted[:, :-1], axis=1)
        pattern = (starts + random.integers(lengths - keep + 1))[:, None] + wanted.cumsum(1) - 1
        donors = random.integers(max(1, len(starts)), size=wanted.shape)
        mine = self.share.of(len(starts))
        positions = np.where(wanted, pattern, starts[donors] + random.integers(lengths[donors]))[mine].ravel()
        values = {name: ids[positions] for name, ids in split.events(history).items()}
        return Windows(Lists(np.arange(0, len(positions) + 1, length), values), wanted[mine], len(starts))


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
