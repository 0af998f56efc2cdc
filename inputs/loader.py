"""Training batches. Global batch m depends on the data, the seed and m, never on the number of ranks."""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from dinrec.inputs.keys import scramble
from dinrec.inputs.prepare import Prepared
from dinrec.inputs.samples import Array, Lists, Samples

_RUNS_PER_BATCH = 64
_ORDER, _HIDING, _WINDOWS = range(3)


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
        size = len(self.data.splits["train"])
        epoch, start = divmod(step, self.steps_per_epoch)
        length = max(1, self.batch_size // _RUNS_PER_BATCH)
        order, turn = _epoch_order(size // length, self.seed, epoch)
        run, within = np.divmod(np.arange(start * self.batch_size, min((start + 1) * self.batch_size, size)), length)
        return (order[run] * length + within + turn) % size

    def batch(self, step: int) -> Batch:
        store, rows = self.data.splits["train"], self.rows(step)
        total = store.samples.weight[rows].sum(dtype=np.float64)
        firsts = np.arange(0, len(rows), self.share.most(len(rows)))
        lengths = [history.offsets[rows + 1] - history.offsets[rows] for history in store.samples.histories.values()]
        mine = rows[self.share.of(len(rows))]
        samples = store.take(mine)
        np.divide(samples.weight, total, out=samples.weight, casting="same_kind")
        salt = np.random.default_rng([self.seed, _HIDING, step]).integers(1 << 62)
        self.data.encoding.hide(samples, scramble(mine + salt))
        return Batch(samples, len(rows), [int(np.add.reduceat(n, firsts).max()) for n in lengths])

    def windows(self, step: int, history: str, length: int, keep: int) -> Windows:
        """From each long enough history of a batch: `keep` consecutive events, with random ones mixed in.

        The last event stays last. The noise comes from all histories' events, so that it is as
        popular as the pattern is.
        """
        store, rows = self.data.splits["train"], self.rows(step)
        events = store.samples.histories[history]
        rows = rows[events.offsets[rows + 1] - events.offsets[rows] >= keep]
        random = np.random.default_rng([self.seed, _WINDOWS, step])
        starts = random.integers(events.offsets[rows], events.offsets[rows + 1] - keep + 1)
        wanted = np.tile(np.arange(length) >= length - keep, (len(rows), 1))
        wanted[:, :-1] = random.permuted(wanted[:, :-1], axis=1)
        noise = random.integers(max(1, events.offsets[-1]), size=wanted.shape)
        mine = self.share.of(len(rows))
        positions = np.where(wanted, starts[:, None] + wanted.cumsum(1) - 1, noise)[mine].ravel()
        values = {name: ids[positions] for name, ids in events.values.items()}
        store.release()
        return Windows(Lists(np.arange(0, len(positions) + 1, length), values), wanted[mine], len(rows))


@lru_cache(maxsize=2)
def _epoch_order(runs: int, seed: int, epoch: int) -> tuple[Array, int]:
    """The order of an epoch's runs, with the short one last, and the row that the first run starts at."""
    random = np.random.default_rng([seed, _ORDER, epoch])
    return np.append(random.permutation(runs), runs), int(random.integers(1 << 40))
