"""What the tower and its encoders take, for B candidates and the E events of their requests."""

from typing import NamedTuple

from torch import Tensor

from dinrec.models.ops.grid import Padded
from dinrec.models.ops.pairs import Pairs
from dinrec.models.ops.segments import Packed


class History(NamedTuple):
    """What an encoder takes."""

    events: Tensor
    """[E, D] each request's events once, oldest first. Only `pairs` knows which rows are whose."""
    candidate: Tensor
    """[B, D] in the same fields as an event."""
    real: Tensor
    """[B] false for filler, which must enter no statistic."""
    pairs: Pairs
    own_events: Tensor | None = None
    """[E, R] the same events, from the encoder's own tables."""


class HistoryInputs(NamedTuple):
    """One history as nothing but tensors, which can be copied into buffers or be a graph's inputs."""

    events: Tensor
    candidate: Tensor
    layout: Packed | Padded
    own_events: Tensor | None = None


class Inputs(NamedTuple):
    """What the tower takes."""

    features: Tensor
    """[B, F] the profile, the context and the candidate."""
    histories: list[HistoryInputs]
    real: Tensor
