"""Dice: a PReLU whose hinge follows the data."""

import torch
import torch.distributed as dist
from torch import Tensor, nn

from dinrec.models.ops.dice import Statistics, dice, dice_linear
from dinrec.models.ops.dispatch import AUTOMATIC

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
        self.kernels = AUTOMATIC

    def forward(self, s: Tensor, real: Tensor | None = None) -> Tensor:
        """[N, width] -> [N, width]. Rows where `real` [N] is false stay out of the statistics."""
        real = s.new_ones(s.shape[0], dtype=torch.bool) if real is None else real
        fixed = None if self.training else self._averages()
        output, used = dice(s.to(self.alpha.dtype), real, self.alpha, fixed, self.group)
        if self.training:
            self._remember(used)
        return output.to(s.dtype)

    def then(self, layer: nn.Linear, s: Tensor, real: Tensor) -> Tensor:
        """`layer(self(s, real))`, as one kernel."""
        fixed = None if self.training else self._averages()
        output, used = dice_linear(s, real, self.alpha, layer.weight, layer.bias, self.kernels, fixed, self.group)
        if self.training:
            self._remember(used)
        return output

    def _averages(self) -> Statistics:
        return Statistics(self.count, self.mean, self.variance)

    @torch.no_grad()
    def _remember(self, batch: Statistics) -> None:
        self.count.mul_(MEMORY).add_(batch.rows)
        share = batch.rows / self.count.clamp(min=1)
        self.mean.lerp_(batch.mean, share)
        self.variance.lerp_(batch.variance, share)


def share_statistics(module: nn.Module, group: dist.ProcessGroup) -> None:
    """Make every Dice in `module` take its statistics from the batches of all ranks in `group`."""
    for layer in module.modules():
        if isinstance(layer, Dice):
            layer.group = group if group.size() > 1 else None
