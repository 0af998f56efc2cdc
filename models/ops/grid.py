"""Histories as rectangles, each with its own run of candidates: the layout that exports to ONNX.

It has no scatter, which ONNX runtimes are slow at, and it never copies a history for a candidate.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class Grid(NamedTuple):
    """G histories of N slots, and C candidates for each. Events are [G * N, D], and weights [G * C * N]."""

    present: Tensor
    """[G, N] false for the padding, which comes first."""
    samples: int
    """B = G * C"""

    @property
    def real(self) -> Tensor:
        return self.present.unsqueeze(1).expand(-1, self.samples // self.present.shape[0], -1).flatten()

    def bounds(self) -> tuple[Tensor, Tensor]:
        groups, slots = self.present.shape
        ends = (torch.arange(self.samples) // (self.samples // groups) + 1) * slots
        return ends - self.real.view(-1, slots).long().sum(1), ends

    def distance(self) -> Tensor:
        groups, slots = self.present.shape
        return torch.arange(slots - 1, -1, -1).repeat(groups)

    def softmax(self, scores: Tensor) -> Tensor:
        masked = scores.masked_fill(~self.real, torch.finfo(scores.dtype).min)
        return masked.view(-1, self.present.shape[1]).softmax(1).flatten()

    def project(self, events: Tensor, shift: Tensor, matrices: Tensor) -> Tensor:
        """[G * N, D], [B, H], [B, D, H] -> [B * N, H]"""
        (groups, slots), (_, width, hidden) = self.present.shape, matrices.shape
        products = events.view(groups, 1, slots, width) @ matrices.reshape(groups, -1, width, hidden)
        return (products + shift.view(groups, -1, 1, hidden)).view(-1, hidden)

    def pool(self, events: Tensor, weights: Tensor) -> Tensor:
        """[G * N, D], [B * N] -> [B, D]"""
        groups, slots = self.present.shape
        factors = (weights * self.real).view(groups, -1, slots)
        return (factors @ events.view(groups, slots, -1)).view(-1, events.shape[1])

    def sum(self, events: Tensor) -> Tensor:
        return self.pool(events, self.real.to(events.dtype))

    def dot(self, events: Tensor, per_sample: Tensor) -> Tensor:
        """[G * N, D], [B, D] -> [B * N]"""
        (groups, slots), width = self.present.shape, events.shape[1]
        return (per_sample.view(groups, -1, width) @ events.view(groups, slots, width).transpose(1, 2)).flatten()

    def top(self, scores: Tensor, count: int) -> Tensor:
        """ONNX gives ties to the lower index, so the slots are searched from the newest."""
        newest_first = scores.masked_fill(~self.real, -torch.inf).view(-1, self.present.shape[1]).flip(1)
        best, back = newest_first.topk(count, 1)
        return (self.bounds()[1].unsqueeze(1) - 1 - back).masked_fill(best == -torch.inf, -1)
