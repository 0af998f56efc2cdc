"""The passes of attention over a history: scaling, the activation unit's first layer, pooling and retrieval."""

from typing import Any

import torch
from torch import Tensor

from dinrec.models.ops.dispatch import compute_dtype, kernels_for, random_leaves, with_gradients
from dinrec.models.ops.grid import Grid
from dinrec.models.ops.jagged import Segments

Layout = Segments | Grid

_TRIAL_LENGTHS = (0, 1, 2, 31, 32, 33, 0, 150, 7)


def scale(events: Tensor, scales: Tensor, choice: Tensor) -> Tensor:
    """[P, D], [C, D], [P] -> [P, D] each event times the scale chosen for it."""
    if kernels := kernels_for(events, scale_trial, *scales.shape):
        return _Scaling.apply(events, scales, choice, kernels)
    return events * scales.index_select(0, choice)


def project_concat(events: Tensor, segments: Layout, shift: Tensor, matrices: Tensor, candidate: Tensor) -> Tensor:
    """[P, D] -> [P, H]: c + e_k W + (e_T * e_k) V, for `shift` c [B, H] and `matrices` W and V [2, D, H]."""
    if isinstance(segments, Grid):
        return segments.project(events, shift, matrices[0] + candidate.unsqueeze(2) * matrices[1])
    if kernels := kernels_for(events, concat_trial, *matrices.shape[1:]):
        return _Projection.apply(events, shift, matrices, candidate, segments.offsets, compute_dtype(events), kernels)
    return segments.spread(shift) + events @ matrices[0] + (events * segments.spread(candidate)) @ matrices[1]


def project_outer(events: Tensor, segments: Layout, shift: Tensor, matrices: Tensor) -> Tensor:
    """[P, D] -> [P, H]: c + e_k M, for `shift` c [B, H] and `matrices` M [B, D, H]."""
    if isinstance(segments, Grid):
        return segments.project(events, shift, matrices)
    if kernels := kernels_for(events, outer_trial, *matrices.shape[1:]):
        return _Projection.apply(events, shift, matrices, None, segments.offsets, compute_dtype(events), kernels)
    return segments.spread(shift) + segments.matmul(events, matrices)


def pool(events: Tensor, weights: Tensor, segments: Layout) -> tuple[Tensor, Tensor]:
    """[P, D], [P] -> sum_k a_k e_k and sum_k e_k, each [B, D]."""
    if isinstance(segments, Grid):
        return segments.pool(events, weights), segments.sum(events)
    if kernels := kernels_for(events, pool_trial, events.shape[1]):
        real = segments.real.to(weights.dtype)
        return _Pooling.apply(
            events.to(weights.dtype), weights * real, real, segments.offsets, segments.sample, kernels
        )
    return segments.sum(weights.unsqueeze(1) * events), segments.sum(events)


def top(scores: Tensor, segments: Layout, count: int) -> Tensor:
    """[P] -> [B, count] the positions of each sample's highest scores, or -1. Ties go to the later one."""
    if isinstance(segments, Grid):
        return segments.top(scores, count)
    if kernels := kernels_for(scores, top_trial, count):
        return kernels.top(scores.masked_fill(~segments.real, -torch.inf), segments.offsets, count)
    position, found = torch.arange(scores.shape[0], device=scores.device), []
    for _ in range(count):
        at_top = scores == segments.spread(segments.max(scores, -torch.inf))
        found.append(segments.max(position.masked_fill(~at_top, -1), -1))
        segments = segments.only(position != segments.spread(found[-1]))
    return torch.stack(found, 1)


class _Scaling(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, events: Tensor, scales: Tensor, choice: Tensor, kernels: Any) -> Tensor:
        ctx.kernels = kernels
        ctx.save_for_backward(events, scales, choice)
        return kernels.scale_forward(events, scales, choice)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return *ctx.kernels.scale_backward(gradient, *ctx.saved_tensors), None, None


class _Projection(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        events, shift, matrices, candidate, offsets, dtype, ctx.kernels = arguments
        ctx.save_for_backward(events, matrices, candidate, offsets)
        return ctx.kernels.project_forward(events, shift.to(dtype), matrices, candidate, offsets)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        gradients = ctx.kernels.project_backward(gradient, *ctx.saved_tensors)
        return *gradients, *[None] * (7 - len(gradients))


class _Pooling(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor]:
        events, weights, real, offsets, sample, ctx.kernels = arguments
        ctx.save_for_backward(events, weights, real, sample)
        return ctx.kernels.pool_forward(events, weights, real, offsets)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return *ctx.kernels.pool_backward(*gradients, *ctx.saved_tensors), *[None] * 4


def _trial_segments(device: torch.device) -> tuple[Segments, int, int]:
    """Segments with filler at their end and inside them, and their numbers of samples and positions."""
    positions = sum(_TRIAL_LENGTHS) + 5
    segments = Segments.of(torch.tensor([0, *_TRIAL_LENGTHS], device=device).cumsum(0), positions)
    return segments.only(torch.arange(positions, device=device) % 9 != 4), len(_TRIAL_LENGTHS), positions


def scale_trial(device: torch.device, choices: int, width: int) -> list[Tensor]:
    events, scales = leaves = random_leaves(device, (333, width), (choices, width))
    return with_gradients(scale(events, scales, torch.arange(333, device=device) ** 2 % choices), leaves)


def concat_trial(device: torch.device, width: int, hidden: int) -> list[Tensor]:
    segments, b, p = _trial_segments(device)
    events, *rest = leaves = random_leaves(device, (p, width), (b, hidden), (2, width, hidden), (b, width))
    return with_gradients(project_concat(events, segments, *rest).to(compute_dtype(events))[segments.real], leaves)


def outer_trial(device: torch.device, width: int, hidden: int) -> list[Tensor]:
    segments, b, p = _trial_segments(device)
    events, *rest = leaves = random_leaves(device, (p, width), (b, hidden), (b, width, hidden))
    return with_gradients(project_outer(events, segments, *rest).to(compute_dtype(events))[segments.real], leaves)


def pool_trial(device: torch.device, width: int) -> list[Tensor]:
    segments, _, p = _trial_segments(device)
    events, weights = leaves = random_leaves(device, (p, width), (p,))
    return with_gradients(torch.cat(pool(events, weights, segments), 1), leaves)


def top_trial(device: torch.device, count: int) -> list[Tensor]:
    segments, _, p = _trial_segments(device)
    (scores,) = random_leaves(device, (p,))
    return [top((3 * scores.detach()).round(), segments, count)]
