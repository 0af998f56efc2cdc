"""Lists stored end to end. Shapes never depend on values, so nothing here waits for a device."""

from typing import NamedTuple

import torch
from torch import Tensor


class Jagged(NamedTuple):
    """How N positions divide among L lists."""

    offsets: Tensor
    """[L + 1] list i has positions `offsets[i]` to `offsets[i + 1]`."""
    list_of: Tensor
    """[N] each position's list."""
    real: Tensor
    """[N] false for filler."""

    @staticmethod
    def of(offsets: Tensor, positions: int) -> "Jagged":
        """Positions past the last offset are filler."""
        position = torch.arange(positions, device=offsets.device)
        # Counting the lists that start at or before each position is a scan, which beats a search.
        starts = torch.zeros(positions + 1, dtype=torch.int64, device=offsets.device)
        starts.index_add_(0, offsets[1:-1], torch.ones_like(offsets[1:-1]))
        return Jagged(offsets, starts[:-1].cumsum(0), position < offsets[-1])

    def only(self, kept: Tensor) -> "Jagged":
        """The same, with filler also where `kept` [N] is false."""
        return Jagged(self.offsets, self.list_of, self.real & kept)

    def positions(self) -> Tensor:
        return torch.arange(self.list_of.shape[0], device=self.list_of.device)

    def spread(self, per_list: Tensor) -> Tensor:
        """[L, ...] -> [N, ...]"""
        return per_list.index_select(0, self.list_of)

    def sum(self, values: Tensor) -> Tensor:
        """[N, ...] -> [L, ...]"""
        sums = values.new_zeros(self.offsets.shape[0], *values.shape[1:])
        # Filler goes to an extra row, which saves a pass that would mask it.
        return sums.index_add(0, self.list_of.where(self.real, sums.shape[0] - 1), values)[:-1]

    def max(self, values: Tensor, empty: float) -> Tensor:
        """[N] -> [L], with `empty` for a list without positions."""
        highest = values.new_full((self.offsets.shape[0] - 1,), empty)
        return highest.scatter_reduce(0, self.list_of, values.masked_fill(~self.real, empty), "amax")

    def softmax(self, scores: Tensor) -> Tensor:
        """[N] -> [N], summing to 1 within each list."""
        shifted = scores - self.spread(self.max(scores.detach(), -torch.inf))
        exp = shifted.masked_fill(~self.real, -torch.inf).exp()
        return exp / self.spread(self.sum(exp).clamp(min=0.5))

    def top(self, scores: Tensor, count: int) -> Tensor:
        """[N] -> [L, count] the positions of each list's highest scores, or -1. Ties go to the later one."""
        position, left, found = self.positions(), self, []
        for _ in range(count):
            at_top = scores == left.spread(left.max(scores, -torch.inf))
            found.append(left.max(position.masked_fill(~at_top, -1), -1))
            left = left.only(position != left.spread(found[-1]))
        return torch.stack(found, 1)

    def matmul(self, vectors: Tensor, matrices: Tensor) -> Tensor:
        """[N, D] x [L, D, H] -> [N, H]: each vector times its list's matrix.

        Shifting each list by one more tile than the last leaves no tile with two lists in it,
        so one batched product does the job, without a matrix per position.
        """
        (positions, width), lists = vectors.shape, matrices.shape[0]
        tile = 8 if positions <= 8 * lists else 32
        tiles = positions // tile + lists
        slot = self.positions() + tile * self.list_of
        list_of_tile = self.list_of.new_zeros(tiles).scatter(0, slot // tile, self.list_of)
        tiled = vectors.new_zeros(tiles * tile, width).index_copy(0, slot, vectors)
        products = tiled.view(tiles, tile, width) @ matrices.index_select(0, list_of_tile)
        return products.flatten(0, 1).index_select(0, slot)


def whole_requests(starts: Tensor, parts: int) -> Tensor:
    """[parts + 1] edges that share the candidates out evenly, but never between two whose events `starts` alike.

    A kernel's worker can then add up the gradients of a request's events with no other writing to them.
    """
    count = starts.shape[0]
    if not count:
        return starts.new_zeros(parts + 1)
    even = torch.arange(parts, device=starts.device) * count // parts
    return torch.cat([torch.searchsorted(starts, starts[even]), starts.new_full((1,), count)])
