"""The activation unit's first layer for `concat`: c + e_k W + (e_T * e_k) V.

All samples share W and V, so a program takes a tile of events whoever they belong to. Short histories then cost
no more per event than long ones.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dinrec.models.ops.gpu.pool import sample_sums
from dinrec.models.ops.gpu.tiles import contiguous, dot, load_block, load_tile, padded, programs, store_tile


@torch.library.custom_op("dinrec::concat_forward", mutates_args=())
def forward(events: Tensor, shift: Tensor, matrices: Tensor, candidate: Tensor, sample: Tensor) -> Tensor:
    (_, width, hidden), rows, columns = matrices.shape, 64, 32
    output = shift.new_empty(len(events), hidden)
    operands = contiguous(events, shift, matrices.to(shift.dtype), candidate, sample)
    sizes = len(events), len(shift), width, hidden, padded(hidden), rows, columns
    _forward[triton.cdiv(len(events), rows),](*operands, output, *sizes, num_stages=1)
    return output


@torch.library.custom_op("dinrec::concat_backward", mutates_args=())
def backward(
    gradient: Tensor, events: Tensor, matrices: Tensor, candidate: Tensor, offsets: Tensor, sample: Tensor
) -> list[Tensor]:
    (_, width, hidden), rows, columns = matrices.shape, 64, 16
    of_events, for_candidate = events.new_empty(events.shape), gradient.new_empty(events.shape)
    operands = contiguous(gradient, events, candidate, sample)
    sizes = len(events), len(candidate), width, padded(width), hidden
    _to_events[triton.cdiv(len(events), rows),](
        *operands, matrices.to(gradient.dtype).contiguous(), of_events, for_candidate, *sizes, rows, columns
    )
    shares = programs(len(events), 4 * rows, 2, events)
    of_matrices = matrices.new_empty(shares, *matrices.shape)
    _to_matrices[shares,](*operands, of_matrices, *sizes, padded(hidden), rows, num_warps=8, num_stages=1)
    return [of_events, sample_sums(gradient, offsets), of_matrices.sum(0), sample_sums(for_candidate, offsets)]


forward.register_fake(lambda events, shift, *_: shift.new_empty(events.shape[0], shift.shape[1]))
backward.register_fake(
    lambda gradient, events, matrices, candidate, offsets, sample: [
        events.new_empty(events.shape),
        gradient.new_empty(candidate.shape[0], gradient.shape[1], dtype=torch.float32),
        matrices.new_empty(matrices.shape),
        candidate.new_empty(candidate.shape, dtype=torch.float32),
    ]
)


@triton.jit(do_not_specialize=["count", "samples"])
def _forward(
    events, shift, matrices, candidate, sample, output, count, samples,
    D: tl.constexpr, H: tl.constexpr, HP: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    b = tl.load(sample + rows, rows < count, other=0)
    total = tl.zeros([ROWS, HP], tl.float32)
    for first in range(0, D, COLUMNS):
        fields = first + tl.arange(0, COLUMNS)
        e = load_block(events, rows, count, fields, D)
        product = e * load_block(candidate, b, samples, fields, D)
        total += dot(e, load_tile(matrices, fields, D, H, HP), output)
        total += dot(product, load_tile(matrices + D * H, fields, D, H, HP), output)
    store_tile(output, total + load_tile(shift, b, samples, H, HP), rows, count, H, HP)


@triton.jit(do_not_specialize=["count", "samples"])
def _to_events(
    gradient, events, candidate, sample, matrices, of_events, for_candidate, count, samples,
    D: tl.constexpr, DP: tl.constexpr, H: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Each event's gradient, and what it adds to its candidate's."""
    rows, fields = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, DP)
    through_w, of_product = tl.zeros([ROWS, DP], tl.float32), tl.zeros([ROWS, DP], tl.float32)
    for first in range(0, H, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)
        upstream = load_block(gradient, rows, count, columns, H)
        through_w += dot(upstream, tl.trans(load_block(matrices, fields, D, columns, H)), gradient)
        of_product += dot(upstream, tl.trans(load_block(matrices + D * H, fields, D, columns, H)), gradient)
    b = tl.load(sample + rows, rows < count, other=0)
    store_tile(of_events, through_w + of_product * load_tile(candidate, b, samples, D, DP), rows, count, D, DP)
    store_tile(for_candidate, of_product * load_tile(events, rows, count, D, DP), rows, count, D, DP)


@triton.jit(do_not_specialize=["count", "samples"])
def _to_matrices(
    gradient, events, candidate, sample, of_matrices, count, samples,
    D: tl.constexpr, DP: tl.constexpr, H: tl.constexpr, HP: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    share, fields = tl.program_id(0), tl.arange(0, DP)
    of_w, of_v = tl.zeros([DP, HP], tl.float32), tl.zeros([DP, HP], tl.float32)
    for start in range(share * ROWS, count, tl.num_programs(0) * ROWS):
        rows = start + tl.arange(0, ROWS)
        b = tl.load(sample + rows, rows < count, other=0)
        e, upstream = load_tile(events, rows, count, D, DP), load_tile(gradient, rows, count, H, HP)
        of_w += dot(tl.trans(e), upstream, gradient)
        of_v += dot(tl.trans(e * load_tile(candidate, b, samples, D, DP)), upstream, gradient)
    store_tile(of_matrices + 2 * share * D * H, of_w, fields, D, H, HP)
    store_tile(of_matrices + (2 * share + 1) * D * H, of_v, fields, D, H, HP)
