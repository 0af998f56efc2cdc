"""Histories end to end, with no padding: the layout of training and evaluation."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dinrec.models.ops.dispatch import AUTOMATIC, KernelChoice, compute_dtype
from dinrec.models.ops.fused import Pooling, Projection
from dinrec.models.ops.jagged import Jagged
from dinrec.models.ops.pairs import Pairs


class Packed(NamedTuple):
    """R requests' events end to end. Rows past the last offset are filler."""

    offsets: Tensor
    """[R + 1]"""
    owner: Tensor | None = None
    """[B] each candidate's request, in rising order. None if each has its own, so that pairs and events coincide."""
    is_pair: Tensor | None = None
    """[P] with `owner`: true for each pair, and then false for filler. Its length tells P without a look at values."""

    def pairs(self, events: Tensor, real: Tensor, kernels: KernelChoice) -> Pairs:
        by_request = by_candidate = Jagged.of(self.offsets, events.shape[0])
        if self.owner is not None and self.is_pair is not None:
            lengths = self.offsets.diff().index_select(0, self.owner)
            by_candidate = Jagged.of(F.pad(lengths.cumsum(0), (1, 0)), self.is_pair.shape[0]).only(self.is_pair)
        return Segments(by_request, by_candidate.only(by_candidate.spread(real)), self.owner, kernels)


class Segments(Pairs):
    """The events are listed by request, and the pairs by candidate."""

    def __init__(self, events: Jagged, pairs: Jagged, owner: Tensor | None, kernels: KernelChoice) -> None:
        self._events, self._pairs, self._owner = events, pairs, owner
        self._starts = self._for_candidates(events.offsets[:-1])
        self.real, self.kernels = pairs.real, kernels

    @staticmethod
    def of(offsets: Tensor, events: int, kernels: KernelChoice = AUTOMATIC) -> "Segments":
        """For candidates that each have their own history: candidate b has rows `offsets[b]` to `offsets[b + 1]`."""
        lists = Jagged.of(offsets, events)
        return Segments(lists, lists, None, kernels)

    def distance(self) -> Tensor:
        ends = self._events.spread(self._events.offsets[1:])
        return (ends - 1 - self._events.positions()).clamp(min=0)

    def bounds(self) -> tuple[Tensor, Tensor]:
        return self._starts, self._for_candidates(self._events.offsets[1:])

    def sum(self, events: Tensor) -> Tensor:
        return self._for_candidates(self._events.sum(events))

    def dot(self, events: Tensor, queries: Tensor) -> Tensor:
        return (self._for_pairs(events) * self._pairs.spread(queries)).sum(1)

    def softmax(self, scores: Tensor) -> Tensor:
        return self._pairs.softmax(scores)

    def pool(self, events: Tensor, weights: Tensor) -> Tensor:
        if fused := self._fused_pool(events, weights):
            return fused[0]
        return self._pairs.sum(weights.unsqueeze(1) * self._for_pairs(events))

    def pool_and_sum(self, events: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        return self._fused_pool(events, weights) or (self.pool(events, weights), self.sum(events))

    def top(self, scores: Tensor, count: int) -> Tensor:
        if kernels := self.kernels.for_operation("top", scores, count):
            found = kernels.top(scores.masked_fill(~self.real, -torch.inf), self._pairs.offsets, count)
        else:
            found = self._pairs.top(scores, count)
        return torch.where(found < 0, -1, found + self._pair_to_event().unsqueeze(1))

    def project(self, events: Tensor, shift: Tensor, matrices: Tensor) -> Tensor:
        if kernels := self.kernels.for_operation("outer", events, *matrices.shape[1:]):
            shift = shift.to(compute_dtype(events))
            return Projection.apply(events, shift, matrices, None, *self._for_kernels(), kernels)
        return self._pairs.spread(shift) + self._pairs.matmul(self._for_pairs(events), matrices)

    def project_product(self, events: Tensor, shift: Tensor, matrices: Tensor, candidate: Tensor) -> Tensor:
        if kernels := self.kernels.for_operation("concat", events, *matrices.shape[1:]):
            shift = shift.to(compute_dtype(events))
            return Projection.apply(events, shift, matrices, candidate, *self._for_kernels(), kernels)
        products = self._for_pairs(events) * self._pairs.spread(candidate)
        return self._pairs.spread(shift) + self._for_pairs(events @ matrices[0]) + products @ matrices[1]

    def slots(self, filled: Tensor) -> Pairs:
        candidates, count = filled.shape
        offsets = torch.arange(candidates + 1, device=filled.device) * count
        lists = Jagged(offsets, torch.arange(candidates * count, device=filled.device) // count, filled.flatten())
        return Segments(lists, lists, None, self.kernels)

    def _fused_pool(self, events: Tensor, weights: Tensor) -> tuple[Tensor, Tensor] | None:
        if kernels := self.kernels.for_operation("pool", events, events.shape[1]):
            offsets, starts, real = self._for_kernels()
            mask = real.to(weights.dtype)
            return Pooling.apply(events.to(weights.dtype), weights * mask, offsets, starts, mask, kernels)
        return None

    def _for_kernels(self) -> tuple[Tensor, Tensor, Tensor]:
        """[B + 1] the candidates' offsets among the pairs, [B] their first events, and [P] which pairs are real."""
        return self._pairs.offsets, self._starts, self.real

    def _for_candidates(self, per_request: Tensor) -> Tensor:
        """[R, ...] -> [B, ...]"""
        return per_request if self._owner is None else per_request.index_select(0, self._owner)

    def _for_pairs(self, per_event: Tensor) -> Tensor:
        """[E, ...] -> [P, ...]. Only the PyTorch references make this copy; the kernels read the events in place."""
        if self._owner is None:
            return per_event
        rows = self._pairs.positions() + self._pairs.spread(self._pair_to_event())
        return per_event.index_select(0, rows * self.real)

    def _pair_to_event(self) -> Tensor:
        """[B] what to add to the position of a candidate's pair, to get the row of its event."""
        return self._starts - self._pairs.offsets[:-1]
