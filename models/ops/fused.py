"""The kernels for attention, as functions that autograd can differentiate.

They take the pairs as `offsets` [B + 1], and `starts` [B], the row of each candidate's first event. So candidate b's
i-th pair is at `offsets[b] + i`, and its event at `starts[b] + i`.
"""

from typing import Any

import torch
from torch import Tensor

from dinrec.models.ops.dispatch import KernelChoice


def scale(events: Tensor, scales: Tensor, choice: Tensor, kernels: KernelChoice) -> Tensor:
    """[E, D], [C, D], [E] -> [E, D] each event times the scale chosen for it."""
    if found := kernels.for_operation("scale", events, *scales.shape):
        return _Scaling.apply(events, scales, choice, found)
    return events * scales.index_select(0, choice)


class _Scaling(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, events: Tensor, scales: Tensor, choice: Tensor, kernels: Any) -> Tensor:
        ctx.kernels = kernels
        ctx.save_for_backward(events, scales, choice)
        return kernels.scale_forward(events, scales, choice)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return *ctx.kernels.scale_backward(gradient, *ctx.saved_tensors), None, None


class Projection(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        events, shift, matrices, candidate, offsets, starts, real, ctx.kernels = arguments
        ctx.save_for_backward(events, matrices, candidate, offsets, starts)
        return ctx.kernels.project_forward(events, shift, matrices, candidate, offsets, starts, real)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        gradients = ctx.kernels.project_backward(gradient, *ctx.saved_tensors)
        return *gradients, *[None] * (8 - len(gradients))


class Pooling(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor]:
        events, weights, offsets, starts, real, ctx.kernels = arguments
        ctx.save_for_backward(events, weights, real, offsets, starts)
        return ctx.kernels.pool_forward(events, weights, real, offsets, starts)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return *ctx.kernels.pool_backward(*gradients, *ctx.saved_tensors), *[None] * 4
