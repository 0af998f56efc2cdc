"""Dice: a PReLU whose hinge follows the data."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

EPSILON = 1e-8
MEMORY = 0.9


class Dice(nn.Module):
    """f(s) = p s + (1 - p) alpha s, where p = sigmoid((s - E[s]) / sqrt(Var[s] + 1e-8)).

    Training takes E and Var from the batch and evaluation from moving averages. In those, a batch
    counts by its number of rows, so a short or empty last batch can't spoil them.
    """

    mean: Tensor
    variance: Tensor
    count: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.alpha = nn.Parameter(torch.zeros(width))
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("variance", torch.ones(width))
        self.register_buffer("count", torch.zeros(()))
        self.group: dist.ProcessGroup | None = None

    def forward(self, s: Tensor, real: Tensor | None = None) -> Tensor:
        """[N, width] -> [N, width]. Rows where `real` [N] is false stay out of the statistics."""
        x = s.to(self.mean.dtype)
        if self.training:
            mask = x.new_ones(x.shape[0], 1) if real is None else real.to(x.dtype).unsqueeze(1)
            count = mask.sum()
            mean = (x * mask).sum(0) / count.clamp(min=1)
            deviation = (x - mean) * mask
            mean, variance = self.observe(count, mean, (deviation * deviation).sum(0))
        else:
            mean, variance = self.mean, self.variance
        p = torch.sigmoid((x - mean) * torch.rsqrt(variance + EPSILON))
        return (x * torch.addcmul(self.alpha, p, 1 - self.alpha)).to(s.dtype)

    def observe(self, count: Tensor, mean: Tensor, squares: Tensor) -> tuple[Tensor, Tensor]:
        """The global batch's mean and variance, from this rank's count, mean and sum of squared deviations."""
        variance = squares / count.clamp(min=1)
        if self.group is not None:
            # Raw moments add up over ranks, and float64 keeps their difference exact.
            n, m = count.double(), mean.double()
            sums = _SumOverRanks.apply(torch.stack([n.expand_as(m), n * m, squares + n * m * m]), self.group)
            first, second = sums[1:] / sums[0].clamp(min=1)
            count, mean, variance = (t.to(mean.dtype) for t in (sums[0, 0], first, (second - first**2).clamp(min=0)))
        with torch.no_grad():
            self.count.mul_(MEMORY).add_(count)
            share = count / self.count.clamp(min=1)
            self.mean.lerp_(mean, share)
            self.variance.lerp_(variance, share)
        return mean, variance


def share_statistics(module: nn.Module, group: dist.ProcessGroup) -> None:
    """Make every Dice in `module` take its statistics from the batches of all ranks in `group`."""
    for layer in module.modules():
        if isinstance(layer, Dice):
            layer.group = group if group.size() > 1 else None


class _SumOverRanks(torch.autograd.Function):
    """Every rank uses the sum, so each term's gradient is the sum of all ranks' gradients."""

    @staticmethod
    def forward(ctx: Any, term: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group = group
        return _summed(term, group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _summed(gradient, ctx.group), None


def _summed(term: Tensor, group: dist.ProcessGroup) -> Tensor:
    total = term.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total
