"""Histories as rectangles, each with its own run of candidates: the layout that exports to ONNX.

It has no scatter, which ONNX runtimes are slow at, and it never copies a history for a candidate.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dinrec.models.ops.dispatch import REFERENCE, KernelChoice
from dinrec.models.ops.pairs import Pairs


class Padded(NamedTuple):
    """R requests of N slots each, and equally many candidates for each."""

    present: Tensor
    """[R, N] false for the padding, which comes first."""

    def pairs(self, events: Tensor, real: Tensor, kernels: KernelChoice) -> Pairs:
        return Grid(self.present, real.shape[0])


class Grid(Pairs):
    """With C candidates a request, B = R * C, E = R * N and P = R * C * N."""

    def __init__(self, present: Tensor, candidates: int) -> None:
        self._present, self._candidates = present, candidates
        self._requests, self._slots = present.shape
        self.real, self.kernels = self._for_candidates(present).flatten(), REFERENCE

    def distance(self) -> Tensor:
        return torch.arange(self._slots - 1, -1, -1).repeat(self._requests)

    def bounds(self) -> tuple[Tensor, Tensor]:
        ends = (torch.arange(self._requests) + 1) * self._slots
        starts = ends - self._present.long().sum(1)
        return self._for_candidates(starts), self._for_candidates(ends)

    def sum(self, events: Tensor) -> Tensor:
        sums = self._present.unsqueeze(1).to(events.dtype) @ self._by_request(events)
        return self._for_candidates(sums.view(self._requests, *events.shape[1:]))

    def dot(self, events: Tensor, queries: Tensor) -> Tensor:
        return (queries.reshape(self._requests, -1, events.shape[1]) @ self._by_request(events).mT).flatten()

    def softmax(self, scores: Tensor) -> Tensor:
        masked = scores.masked_fill(~self.real, torch.finfo(scores.dtype).min)
        return masked.view(-1, self._slots).softmax(1).flatten()

    def pool(self, events: Tensor, weights: Tensor) -> Tensor:
        factors = (weights * self.real).view(self._requests, -1, self._slots)
        return (factors @ self._by_request(events)).view(-1, events.shape[1])

    def top(self, scores: Tensor, count: int) -> Tensor:
        newest_first = scores.masked_fill(~self.real, -torch.inf).view(-1, self._slots).flip(1)
        at_least_count = F.pad(newest_first, (0, count), value=-torch.inf)
        if torch.compiler.is_exporting():  # ONNX's top-k gives ties to the lower index, and torch's to any.
            best, distance = at_least_count.topk(count, 1)
        else:
            best, distance = (each[:, :count] for each in at_least_count.sort(dim=1, descending=True, stable=True))
        _, ends = self.bounds()
        return (ends.unsqueeze(1) - 1 - distance).masked_fill(best == -torch.inf, -1)

    def project(self, events: Tensor, shift: Tensor, matrices: Tensor) -> Tensor:
        _, width, hidden = matrices.shape
        products = self._by_request(events).unsqueeze(1) @ matrices.reshape(self._requests, -1, width, hidden)
        return (products + shift.view(self._requests, -1, 1, hidden)).view(-1, hidden)

    def slots(self, filled: Tensor) -> Pairs:
        return Grid(filled, filled.shape[0])

    def _by_request(self, events: Tensor) -> Tensor:
        """[E, ...] -> [R, N, width]"""
        return events.reshape(self._requests, self._slots, -1)

    def _for_candidates(self, per_request: Tensor) -> Tensor:
        """[R, ...] -> [B, ...]"""
        each = self._candidates // self._requests
        return per_request.unsqueeze(1).expand(-1, each, *per_request.shape[1:]).flatten(0, 1)
