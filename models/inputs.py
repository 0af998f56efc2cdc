"""What a tower takes, for B samples."""

from typing import NamedTuple

from torch import Tensor

from dinrec.models.ops.grid import Grid
from dinrec.models.ops.jagged import Segments


class History(NamedTuple):
    events: Tensor
    """[P, D] the samples' events end to end, oldest first. Rows past the last offset are filler."""
    offsets: Tensor | Grid
    """[B + 1]; or for export, the grid that the events lie on."""
    candidate: Tensor
    """[B, D] the candidate, in the same fields as an event."""
    refiner_events: Tensor | None = None
    """[P, R] the same events from the refinement network's tables, for the history that DPN refines."""

    def layout(self, real: Tensor) -> Segments | Grid:
        """Which events belong to which sample. Both kinds have `sum`, `dot`, `softmax` and `distance`."""
        if isinstance(self.offsets, Grid):
            return self.offsets
        segments = Segments.of(self.offsets, self.events.shape[0])
        return segments.only(segments.spread(real))


class Inputs(NamedTuple):
    features: Tensor
    """[B, F] the profile, the context and the candidate."""
    histories: dict[str, History]
    real: Tensor
    """[B] false for filler samples, which enter no statistic."""


class Widths(NamedTuple):
    """F, each history's D, and R."""

    features: int
    histories: dict[str, int]
    refiner: int = 0
