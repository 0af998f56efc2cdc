"""The passes over the events themselves: their scaling, their two sums, and their highest scores."""

import numpy as np
import torch
from torch import Tensor

from dinrec.models.ops.cpu.tiles import Array, kernel, parts, prange, share
from dinrec.models.ops.jagged import whole_requests


def scale_forward(events: Tensor, scales: Tensor, choice: Tensor) -> Tensor:
    output = events.new_empty(events.shape)
    _scale_forward(events, scales, choice, output)
    return output


def scale_backward(gradient: Tensor, events: Tensor, scales: Tensor, choice: Tensor) -> tuple[Tensor, Tensor]:
    of_events, of_scales = events.new_empty(events.shape), scales.new_zeros(parts(), *scales.shape)
    _scale_backward(gradient, events, scales, choice, of_events, of_scales)
    return of_events, of_scales.sum(0)


def pool_forward(
    events: Tensor, weights: Tensor, real: Tensor, offsets: Tensor, starts: Tensor
) -> tuple[Tensor, Tensor]:
    weighted, total = (events.new_zeros(len(starts), events.shape[1]) for _ in range(2))
    _pool_forward(events, weights, real, offsets, starts, weighted, total)
    return weighted, total


def pool_backward(
    of_weighted: Tensor, of_sum: Tensor, events: Tensor, weights: Tensor, real: Tensor, offsets: Tensor, starts: Tensor
) -> tuple[Tensor, Tensor]:
    of_events, of_weights = events.new_zeros(events.shape), weights.new_zeros(weights.shape)
    edges = whole_requests(starts, parts())
    _pool_backward(of_weighted, of_sum, events, weights, real, offsets, starts, edges, of_events, of_weights)
    return of_events, of_weights


def top(scores: Tensor, offsets: Tensor, count: int) -> Tensor:
    found = torch.full((len(offsets) - 1, count), -1)
    _top(scores, offsets, found)
    return found


@kernel
def _scale_forward(parts: int, events: Array, scales: Array, choice: Array, output: Array) -> None:
    for i in prange(len(events)):
        scale = scales[choice[i]]
        for d in range(len(scale)):
            output[i, d] = events[i, d] * scale[d]


@kernel
def _scale_backward(
    parts: int, gradient: Array, events: Array, scales: Array, choice: Array, of_events: Array, of_scales: Array
) -> None:
    for part in prange(parts):
        for i in range(*share(len(events), part, parts)):
            scale, of_scale = scales[choice[i]], of_scales[part, choice[i]]
            g, e, of_e = gradient[i], events[i], of_events[i]
            for d in range(len(scale)):
                of_e[d] = g[d] * scale[d]
                of_scale[d] += g[d] * e[d]


@kernel
def _pool_forward(
    parts: int, events: Array, weights: Array, real: Array, offsets: Array, starts: Array, weighted: Array, total: Array
) -> None:
    for b in prange(len(total)):
        for pair in range(offsets[b], offsets[b + 1]):
            e, weight, mask = events[starts[b] + pair - offsets[b]], weights[pair], real[pair]
            for d in range(len(e)):
                weighted[b, d] += weight * e[d]
                total[b, d] += mask * e[d]


@kernel
def _pool_backward(
    parts: int, of_weighted: Array, of_sum: Array, events: Array, weights: Array, real: Array, offsets: Array,
    starts: Array, edges: Array, of_events: Array, of_weights: Array,
) -> None:  # fmt: skip
    for part in prange(parts):
        for b in range(edges[part], edges[np.int64(part) + 1]):
            first, second = of_weighted[b], of_sum[b]
            for pair in range(offsets[b], offsets[b + 1]):
                row = starts[b] + pair - offsets[b]
                e, of_e = events[row], of_events[row]
                weight, mask, total = weights[pair], real[pair], np.float32(0)
                for d in range(len(first)):
                    of_e[d] += weight * first[d] + mask * second[d]
                    total += first[d] * e[d]
                of_weights[pair] = total


@kernel
def _top(parts: int, scores: Array, offsets: Array, found: Array) -> None:
    """Inserts each position into its candidate's sorted few."""
    for b in prange(len(found)):
        best = found[b]
        for i in range(offsets[b], offsets[b + 1]):
            at = len(best) if scores[i] > -np.inf else 0
            while at > 0 and (best[at - 1] < 0 or scores[best[at - 1]] <= scores[i]):
                at -= 1
                if at + 1 < len(best):
                    best[at + 1] = best[at]
                best[at] = i
