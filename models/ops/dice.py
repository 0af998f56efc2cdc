"""Dice and the linear layer after it."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from dinrec.models.ops.dispatch import KernelChoice, compute_dtype

EPSILON = 1e-8


class Statistics(NamedTuple):
    rows: Tensor
    mean: Tensor
    variance: Tensor


def dice(
    s: Tensor, real: Tensor, alpha: Tensor, fixed: Statistics | None = None, group: dist.ProcessGroup | None = None
) -> tuple[Tensor, Statistics]:
    """dice(s), and the statistics that it used: the `fixed` ones, or else those of the real rows of all ranks."""
    if fixed is None:
        used = _over_ranks(_moments(s.detach(), real), group)
        z = _Standardised.apply(s, real, used.rows, used.mean, torch.rsqrt(used.variance + EPSILON), group)
    else:
        used = fixed
        z = (s - used.mean) * torch.rsqrt(used.variance + EPSILON)
    return s * (alpha + torch.sigmoid(z) * (1 - alpha)), used


def dice_linear(
    s: Tensor,
    real: Tensor,
    alpha: Tensor,
    weight: Tensor,
    bias: Tensor,
    choice: KernelChoice,
    fixed: Statistics | None = None,
    group: dist.ProcessGroup | None = None,
) -> tuple[Tensor, Statistics]:
    """linear(dice(s)), and the statistics that it used.

    The reference and the kernels send the same messages, so ranks need not agree on which of them runs.
    """
    kernels = choice.for_operation("dice", s, *weight.shape)
    if kernels is None or (fixed is not None and torch.is_grad_enabled()):
        activations, used = dice(s.to(alpha.dtype), real, alpha, fixed, group)
        return F.linear(activations, weight, bias), used
    s = s.to(compute_dtype(s)).contiguous()
    used = _over_ranks(Statistics(*kernels.moments(s.detach(), real)), group) if fixed is None else fixed
    scale = torch.rsqrt(used.variance + EPSILON)
    return _DiceLinear.apply(s, alpha, weight, bias, real, used.rows, used.mean, scale, group, kernels), used


class _Standardised(torch.autograd.Function):
    """z = (s - mean) * scale, with the gradient through the batch's statistics."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        s, real, count, mean, scale, ctx.group = arguments
        ctx.save_for_backward(s, real, count, mean, scale)
        return (s - mean) * scale

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        s, real, count, mean, scale = ctx.saved_tensors
        z = (s - mean) * scale
        sums = torch.stack([gradient.sum(0), (gradient * z).sum(0)])
        first, second = _through_statistics(sums, count, scale, ctx.group)
        return gradient * scale + (first + second * z) * real.unsqueeze(1), *[None] * 5


class _DiceLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        s, alpha, weight, bias, real, count, mean, scale, ctx.group, ctx.kernels = arguments
        ctx.save_for_backward(real, count, s, mean, scale, alpha, weight)
        return ctx.kernels.dice_forward(s, mean, scale, alpha, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        real, count, s, mean, scale, alpha, weight = ctx.saved_tensors
        direct, sums, of_alpha, of_weight = ctx.kernels.dice_backward(gradient, s, mean, scale, alpha, weight)
        first, second = _through_statistics(sums, count, scale, ctx.group)
        of_s = ctx.kernels.add_affine(direct, s, real, second * scale, first - second * scale * mean)
        return of_s, of_alpha, of_weight, gradient.sum(0, dtype=weight.dtype), *[None] * 6


def _moments(s: Tensor, real: Tensor) -> Statistics:
    mask = real.to(s.dtype).unsqueeze(1)
    count = mask.sum()
    mean = (s * mask).sum(0) / count.clamp(min=1)
    variance = ((s - mean) * mask).square().sum(0) / count.clamp(min=1)
    return Statistics(count, mean, variance)


def _through_statistics(sums: Tensor, count: Tensor, scale: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    """This rank's sum(dz) and sum(z dz) -> a and b, where the statistics add a + b z to each real row's gradient."""
    if group is not None:
        sums = _summed(sums, group)
    return sums * (-scale / count.clamp(min=1))


def _over_ranks(local: Statistics, group: dist.ProcessGroup | None) -> Statistics:
    if group is None:
        return local
    # Raw moments add up over ranks, and float64 keeps their difference exact.
    count, mean, variance = local.rows.double(), local.mean.double(), local.variance.double()
    sums = _summed(count * torch.stack([torch.ones_like(mean), mean, variance + mean * mean]), group)
    first, second = sums[1:] / sums[0].clamp(min=1)
    dtype = local.mean.dtype
    return Statistics(sums[0, 0].to(dtype), first.to(dtype), (second - first * first).clamp(min=0).to(dtype))


def _summed(term: Tensor, group: dist.ProcessGroup) -> Tensor:
    if term.is_cpu and not torch.compiler.is_compiling():
        # One round of messages. Gloo's ring takes several, which for so few numbers is all of the cost.
        mine = term.expand(group.size(), *term.shape).contiguous()
        everyones = torch.empty_like(mine)
        dist.all_to_all_single(everyones, mine, group=group)
        return everyones.sum(0)
    total = term.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total
