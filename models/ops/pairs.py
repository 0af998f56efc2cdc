"""How an encoder gets from events to candidates, whatever their layout in memory."""

from abc import ABC, abstractmethod

import torch.nn.functional as F
from torch import Tensor

from dinrec.models.ops.dispatch import KernelChoice


class Pairs(ABC):
    """Each of B candidates is paired with every event of its request. There are E events and P pairs in all.

    Some of the E and P rows are filler. Those may hold any finite values, and no method lets them into a result.
    """

    real: Tensor
    """[P] false for filler."""
    kernels: KernelChoice

    @abstractmethod
    def distance(self) -> Tensor:
        """[E] the number of later events in the same history."""

    @abstractmethod
    def bounds(self) -> tuple[Tensor, Tensor]:
        """[B] the row of each candidate's oldest event, and [B] the row after its newest."""

    @abstractmethod
    def sum(self, events: Tensor) -> Tensor:
        """[E, ...] -> [B, ...] over each candidate's events."""

    @abstractmethod
    def dot(self, events: Tensor, queries: Tensor) -> Tensor:
        """[E, D], [B, D] -> [P]"""

    @abstractmethod
    def softmax(self, scores: Tensor) -> Tensor:
        """[P] -> [P], summing to 1 for each candidate."""

    @abstractmethod
    def pool(self, events: Tensor, weights: Tensor) -> Tensor:
        """[E, D], [P] -> [B, D] the weighted sum of each candidate's events."""

    def pool_and_sum(self, events: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Both, in one pass where a kernel can."""
        return self.pool(events, weights), self.sum(events)

    @abstractmethod
    def top(self, scores: Tensor, count: int) -> Tensor:
        """[P] -> [B, count] the rows of each candidate's best events, or -1. Ties go to the later event."""

    @abstractmethod
    def project(self, events: Tensor, shift: Tensor, matrices: Tensor) -> Tensor:
        """[E, D] -> [P, H]: c + e_k M, with each candidate's own `shift` c [B, H] and `matrices` M [B, D, H]."""

    def project_product(self, events: Tensor, shift: Tensor, matrices: Tensor, candidate: Tensor) -> Tensor:
        """[E, D] -> [P, H]: c + e_k W + (e_T * e_k) V, for `shift` c [B, H] and `matrices` W and V [2, D, H]."""
        return self.project(events, shift, matrices[0] + candidate.unsqueeze(2) * matrices[1])

    @abstractmethod
    def slots(self, filled: Tensor) -> "Pairs":
        """[B, K] -> the pairs of each candidate with K vectors of its own, [B * K, D], of which the `filled` count."""


def pick(events: Tensor, rows: Tensor) -> Tensor:
    """[E, D], [...] -> [..., D], with zeros where the row is -1."""
    if events.shape[0] == 0:
        events = F.pad(events, (0, 0, 0, 1))
    picked = events.index_select(0, rows.clamp(min=0).flatten()).view(*rows.shape, events.shape[1])
    return picked * (rows >= 0).unsqueeze(-1)
