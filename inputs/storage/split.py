"""What the loader and evaluation need of a split, whether it holds impression rows or an event log's targets."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

import numpy as np

from dinrec.inputs.samples import Array, Samples

CHUNK_ROWS = 65_536


class Split(ABC):
    digest: str
    """A hash of the content."""
    unit = 1
    """Rows come in requests of exactly this size: an event and its sampled negatives. Batches try not to cut them."""
    rows_per_request = 1
    """The mean size of stored requests, which may begin at any row."""
    shares_histories: bool
    """Whether some request has several rows."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def take(self, rows: Array, draw: int = 0) -> Samples:
        """The samples, in arrays of their own. `draw` seeds whatever is sampled."""

    @abstractmethod
    def weights(self, rows: Array) -> Array: ...

    @abstractmethod
    def labels(self, rows: Array) -> Array: ...

    @abstractmethod
    def requests(self, rows: Array) -> Array:
        """A number for each row, which rows of one request have in common."""

    @abstractmethod
    def spans(self, history: str, rows: Array) -> tuple[Array, Array]:
        """Where in `events` each row's history starts, and its length."""

    @abstractmethod
    def events(self, history: str) -> dict[str, Array]:
        """The fields that an event has whatever the candidate."""

    def in_order(self, draw: int = 0, rows: int = CHUNK_ROWS) -> Iterator[Samples]:
        for start in range(0, len(self), rows):
            yield self.take(np.arange(start, min(start + rows, len(self))), draw)

    def read_only(self, draw: int = 0) -> Iterator[Samples]:
        """Like `in_order`, for a caller that changes nothing, and so can be given views of the files."""
        return self.in_order(draw)

    @abstractmethod
    def release(self) -> None:
        """Let go of the mapped pages that `take` keeps."""

    def sampled(self, count: int) -> Iterator[Samples]:
        """The `spread` rows, `unshared`, in pieces and in little memory."""
        rows = self.spread(count)
        for piece in np.array_split(rows, 1 + len(rows) // 2048):
            yield self.take(piece).unshared()
            self.release()

    def mean_length(self, history: str) -> float:
        return float(self.spans(history, self.spread(20_000))[1].mean())

    def log_odds(self) -> float:
        """Of a positive, estimated, and smoothed so that it is finite."""
        rows = self.spread(200_000)
        rate = (len(rows) * np.average(self.labels(rows), weights=self.weights(rows)) + 1) / (len(rows) + 2)
        return float(np.log(rate / (1 - rate)))

    def spread(self, count: int) -> Array:
        """All rows, or about `count` of them in runs from all over the split."""
        run = 32 * self.unit
        starts = np.arange(0, len(self), run * max(1, len(self) // count))
        rows = (starts[:, None] + np.arange(run)).ravel()
        return rows[rows < len(self)]
