"""What a model asks of a set of tables, sharded or not. This file needs no TorchRec."""

from typing import Any, NamedTuple, Protocol

from torch import Tensor

from dinrec.inputs.samples import Array, Lists

Fields = dict[str, Array]
"""Equally many ids of several features, whose vectors are wanted side by side."""

ArrayOrTensor = Any
"""An array as the loader packed it, or the tensor that it became on the device."""

Query = Any
"""The ids that one rank wants of a set of tables, as nested arrays."""


class Vectors(NamedTuple):
    groups: list[Tensor]
    """[n, features * dim] for each `Fields` of n ids."""
    bags: dict[str, Tensor]
    """[stride, dim] sums, for each bag feature."""


class Lookup(Protocol):
    """A query that was sent."""

    def vectors(self) -> Vectors:
        """Look the ids up, with the weights as they are now. Call it once."""


class Lookups(Protocol):
    def query(self, groups: list[Fields], bags: dict[str, Lists], stride: int) -> Query:
        """With NumPy alone, so in any thread. `stride` is the largest number of samples on any rank."""

    def send(self, query: Query) -> Lookup:
        """Start on an uploaded query."""

    def weights(self) -> dict[str, Any]:
        """Tensors that share the live memory, named `table0`, `table1` and so on."""
