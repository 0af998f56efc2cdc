"""What the two ways to a table's rows have in common: TorchRec's exchange, and direct access on one GPU."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from dinrec.inputs.samples import Array, Lists

Fields = dict[str, Array]
"""Equally many ids of several features, whose vectors are wanted side by side."""

Packed = Any
"""An array as the loader packed it, or the tensor that it became on the device."""


class Vectors(NamedTuple):
    groups: list[Tensor]
    """[n, features * dim] for each `Fields` of n ids."""
    bags: list[Tensor]
    """[stride, dim] sums, for each bag."""


class Lookup(Protocol):
    """Backpropagating into the vectors updates their rows."""

    def request(self, groups: list[Fields], bags: dict[str, Lists], stride: int) -> Any:
        """Pack rows of every table, with NumPy alone. `stride` is the largest number of samples on any rank."""

    def send(self, request: Any) -> Callable[[], Vectors]:
        """Start on an uploaded request. The call returned looks it up, with the weights of that time."""

    def regularise(self, strength: float) -> None:
        """Turn on mini-batch aware L2."""

    def schedule(self, step: int, lr: float) -> None:
        """Prepare for update number `step`, counted from 0."""
