"""Lists of vectors stored end to end. Shapes never depend on values, so nothing here waits for a device."""

from typing import NamedTuple

import torch
from torch import Tensor


class Segments(NamedTuple):
    """How P positions divide among B samples."""

    offsets: Tensor
    """[B + 1] sample b has positions `offsets[b]` to `offsets[b + 1]`."""
    sample: Tensor
    """[P] each position's sample."""
    real: Tensor
    """[P] false for filler, which may hold any finite values and enters no result."""

    @staticmethod
    def of(offsets: Tensor, positions: int) -> "Segments":
        """Positions past the last offset are filler."""
        position = torch.arange(positions, device=offsets.device)
        # Counting the lists that start at or before each position is a scan, which beats a search.
        starts = torch.zeros(positions + 1, dtype=torch.int64, device=offsets.device)
        starts.index_add_(0, offsets[1:-1], torch.ones_like(offsets[1:-1]))
        return Segments(offsets, starts[:-1].cumsum(0), position < offsets[-1])

    def only(self, kept: Tensor) -> "Segments":
        """The same, with filler also where `kept` [P] is false."""
        return Segments(self.offsets, self.sample, self.real & kept)

    def bounds(self) -> tuple[Tensor, Tensor]:
        """[B] each sample's first position, and [B] its end."""
        return self.offsets[:-1], self.offsets[1:]

    def distance(self) -> Tensor:
        """[P] the number of later events in the same list."""
        position = torch.arange(self.sample.shape[0], device=self.sample.device)
        return (self.spread(self.offsets[1:]) - 1 - position).clamp(min=0)

    def spread(self, per_sample: Tensor) -> Tensor:
        """[B, ...] -> [P, ...]"""
        return per_sample.index_select(0, self.sample)

    def sum(self, values: Tensor) -> Tensor:
        """[P, ...] -> [B, ...]"""
        sums = values.new_zeros(self.offsets.shape[0], *values.shape[1:])
        # Filler goes to an extra row, which saves a pass that would mask it.
        return sums.index_add(0, self.sample.where(self.real, sums.shape[0] - 1), values)[:-1]

    def dot(self, vectors: Tensor, per_sample: Tensor) -> Tensor:
        """[P, D], [B, D] -> [P]"""
        return (vectors * self.spread(per_sample)).sum(1)

    def max(self, values: Tensor, empty: float) -> Tensor:
        """[P] -> [B], with `empty` for a sample without positions."""
        highest = values.new_full((self.offsets.shape[0] - 1,), empty)
        return highest.scatter_reduce(0, self.sample, values.masked_fill(~self.real, empty), "amax")

    def softmax(self, scores: Tensor) -> Tensor:
        """[P] -> [P], summing to 1 within each sample."""
        shifted = scores - self.spread(self.max(scores.detach(), -torch.inf))
        exp = shifted.masked_fill(~self.real, -torch.inf).exp()
        return exp / self.spread(self.sum(exp).clamp(min=0.5))

    def matmul(self, vectors: Tensor, matrices: Tensor) -> Tensor:
        """[P, D] x [B, D, H] -> [P, H]: each vector times its sample's matrix.

        Shifting each sample by one more tile than the last leaves no tile with two samples in it,
        so one batched product does the job, without a matrix per position.
        """
        (positions, width), samples = vectors.shape, matrices.shape[0]
        tile = 8 if positions <= 8 * samples else 32
        tiles = positions // tile + samples
        slot = torch.arange(positions, device=vectors.device) + tile * self.sample
        owner = self.sample.new_zeros(tiles).scatter(0, slot // tile, self.sample)
        tiled = vectors.new_zeros(tiles * tile, width).index_copy(0, slot, vectors)
        products = tiled.view(tiles, tile, width) @ matrices.index_select(0, owner)
        return products.flatten(0, 1).index_select(0, slot)


def pick(vectors: Tensor, positions: Tensor) -> Tensor:
    """[P, D], [...] -> [..., D], with zeros where the position is -1."""
    if vectors.shape[0] == 0:
        vectors = torch.nn.functional.pad(vectors, (0, 0, 0, 1))
    picked = vectors.index_select(0, positions.clamp(min=0).flatten()).view(*positions.shape, vectors.shape[1])
    return picked * (positions >= 0).unsqueeze(-1)
