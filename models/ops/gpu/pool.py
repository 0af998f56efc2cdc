"""The passes over the events themselves: their scaling, their two sums, and their highest scores."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dinrec.models.ops.gpu.tiles import (
    add_to_tile,
    dot,
    load_row,
    load_tile,
    padded,
    programs,
    span,
    store_row,
    store_tile,
)
from dinrec.models.ops.jagged import whole_requests

_ROWS = 32


def scale_forward(events: Tensor, scales: Tensor, choice: Tensor) -> Tensor:
    """Left to torch.compile, which makes one kernel of it."""
    return events * scales.index_select(0, choice)


@torch.library.custom_op("dinrec::scale_backward", mutates_args=())
def scale_backward(gradient: Tensor, events: Tensor, scales: Tensor, choice: Tensor) -> tuple[Tensor, Tensor]:
    (choices, width), grid = scales.shape, programs(triton.cdiv(len(events), _ROWS), events)
    of_events, of_scales = events.new_empty(events.shape), scales.new_empty(grid, choices, width)
    operands = (t.contiguous() for t in (gradient, events, scales, choice))
    sizes = choices, padded(choices), width, padded(width), _ROWS
    _scale_backward[grid,](*operands, of_events, of_scales, len(events), *sizes, num_warps=8)
    return of_events, of_scales.sum(0)


@torch.library.custom_op("dinrec::pool_forward", mutates_args=())
def pool_forward(
    events: Tensor, weights: Tensor, real: Tensor, offsets: Tensor, starts: Tensor
) -> tuple[Tensor, Tensor]:
    candidates, width = len(starts), events.shape[1]
    weighted, total = events.new_empty(candidates, width), events.new_empty(candidates, width)
    if candidates:
        operands = (t.contiguous() for t in (events, weights, real, offsets, starts))
        _pool_forward[candidates,](*operands, weighted, total, width, padded(width), _ROWS)
    return weighted, total


@torch.library.custom_op("dinrec::pool_backward", mutates_args=())
def pool_backward(
    of_weighted: Tensor, of_sum: Tensor, events: Tensor, weights: Tensor, real: Tensor, offsets: Tensor, starts: Tensor
) -> tuple[Tensor, Tensor]:
    candidates, width = len(starts), events.shape[1]
    of_events, of_weights = events.new_zeros(events.shape), weights.new_zeros(weights.shape)
    if candidates:
        edges = whole_requests(starts, candidates)
        operands = (t.contiguous() for t in (of_weighted, of_sum, events, weights, real, offsets, starts, edges))
        _pool_backward[candidates,](*operands, of_events, of_weights, width, padded(width), _ROWS, num_stages=1)
    return of_events, of_weights


@torch.library.custom_op("dinrec::top", mutates_args=())
def top(scores: Tensor, offsets: Tensor, count: int) -> Tensor:
    found = offsets.new_empty(len(offsets) - 1, count)
    if len(found):
        _top[len(found),](scores.float().contiguous(), offsets.contiguous(), found, count, 128, num_warps=1)
    return found


scale_backward.register_fake(lambda _, events, scales, choice: tuple(t.new_empty(t.shape) for t in (events, scales)))
pool_forward.register_fake(
    lambda events, weights, real, offsets, starts: (
        events.new_empty(starts.shape[0], events.shape[1]),
        events.new_empty(starts.shape[0], events.shape[1]),
    )
)
pool_backward.register_fake(lambda _, __, events, weights, *___: tuple(t.new_empty(t.shape) for t in (events, weights)))
top.register_fake(lambda scores, offsets, count: offsets.new_empty(offsets.shape[0] - 1, count))


@triton.jit(do_not_specialize=["count"])
def _scale_backward(
    gradient, events, scales, choice, of_events, of_scales, count,
    C: tl.constexpr, CP: tl.constexpr, D: tl.constexpr, DP: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """Every event adds to one of a few scales, so atomics would queue. A product with one-hot rows doesn't."""
    total, choices = tl.zeros([CP, DP], tl.float32), tl.arange(0, CP)
    for start in range(tl.program_id(0) * ROWS, count, tl.num_programs(0) * ROWS):
        rows = start + tl.arange(0, ROWS)
        chosen, upstream = tl.load(choice + rows, rows < count, other=0), load_tile(gradient, rows, count, D, DP)
        store_tile(of_events, upstream * load_tile(scales, chosen, C, D, DP), rows, count, D, DP)
        one_hot = tl.where(choices[:, None] == chosen[None, :], 1.0, 0.0)
        total += dot(one_hot, upstream * load_tile(events, rows, count, D, DP), scales)
    store_tile(of_scales + tl.program_id(0) * C * D, total, choices, C, D, DP)


@triton.jit
def _pool_forward(
    events, weights, real, offsets, starts, weighted, total, D: tl.constexpr, DP: tl.constexpr, ROWS: tl.constexpr
):
    b = tl.program_id(0).to(tl.int64)
    begin, end, to_event = span(offsets, starts, b)
    first, second = tl.zeros([ROWS, DP], tl.float32), tl.zeros([ROWS, DP], tl.float32)
    for start in range(begin, end, ROWS):
        pairs = start + tl.arange(0, ROWS)
        e = load_tile(events, pairs + to_event, end + to_event, D, DP).to(tl.float32)
        first += e * tl.load(weights + pairs, pairs < end, other=0.0)[:, None]
        second += e * tl.load(real + pairs, pairs < end, other=0.0)[:, None]
    store_row(weighted, tl.sum(first, 0), b, D, DP)
    store_row(total, tl.sum(second, 0), b, D, DP)


@triton.jit
def _pool_backward(
    of_weighted, of_sum, events, weights, real, offsets, starts, edges, of_events, of_weights,
    D: tl.constexpr, DP: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    program = tl.program_id(0)
    for b in range(tl.load(edges + program), tl.load(edges + program + 1)):
        begin, end, to_event = span(offsets, starts, b)
        first, second = load_row(of_weighted, b, D, DP)[None, :], load_row(of_sum, b, D, DP)[None, :]
        for start in range(begin, end, ROWS):
            pairs = start + tl.arange(0, ROWS)
            a = tl.load(weights + pairs, pairs < end, other=0.0)[:, None]
            mask = tl.load(real + pairs, pairs < end, other=0.0)[:, None]
            add_to_tile(of_events, first * a + second * mask, pairs + to_event, end + to_event, D, DP)
            e = load_tile(events, pairs + to_event, end + to_event, D, DP)
            tl.store(of_weights + pairs, tl.sum(first * e, 1), pairs < end)
        tl.debug_barrier()  # the next candidate may add to the same events


@triton.jit
def _top(scores, offsets, found, K: tl.constexpr, ROWS: tl.constexpr):
    """Each round finds the highest (score, position) below the last round's, as one integer that orders both."""
    b = tl.program_id(0).to(tl.int64)
    end, ceiling = tl.load(offsets + b + 1), tl.full([], 2**63 - 1, tl.int64)
    for k in range(K):
        best = tl.full([ROWS], -1, tl.int64)
        for start in range(tl.load(offsets + b), end, ROWS):
            rows = start + tl.arange(0, ROWS)
            score = tl.load(scores + rows, rows < end, other=-float("inf"))
            bits = tl.where(score == 0, 0.0, score).to(tl.int32, bitcast=True).to(tl.int64)
            key = (tl.where(bits < 0, -1 - bits, bits + 2**31) << 31) + rows
            best = tl.maximum(best, tl.where((score > -float("inf")) & (key < ceiling), key, -1))
        ceiling = tl.max(best)
        tl.store(found + b * K + k, tl.where(ceiling < 0, -1, ceiling & (2**31 - 1)))
