"""The activation unit's first layer for `outer`: each sample's events times that sample's matrix."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dinrec.models.ops.gpu.pool import sample_sums
from dinrec.models.ops.gpu.tiles import contiguous, dot, load_row, load_tile, padded, store_tile

_ROWS = 32


@torch.library.custom_op("dinrec::outer_forward", mutates_args=())
def forward(events: Tensor, shift: Tensor, matrices: Tensor, offsets: Tensor) -> Tensor:
    output = shift.new_zeros(len(events), shift.shape[1])  # no program visits the filler
    _forward[len(shift),](*contiguous(events, shift, matrices, offsets), output, *_sizes(matrices), num_stages=1)
    return output


@torch.library.custom_op("dinrec::outer_backward", mutates_args=())
def backward(gradient: Tensor, events: Tensor, matrices: Tensor, offsets: Tensor) -> list[Tensor]:
    of_events, of_matrices = events.new_zeros(events.shape), matrices.new_empty(matrices.shape)
    operands = contiguous(gradient, events, matrices, offsets)
    _backward[len(matrices),](*operands, of_events, of_matrices, *_sizes(matrices), num_warps=8, num_stages=1)
    return [of_events, sample_sums(gradient, offsets), of_matrices]


forward.register_fake(lambda events, shift, *_: shift.new_empty(events.shape[0], shift.shape[1]))
backward.register_fake(
    lambda gradient, events, matrices, offsets: [
        events.new_empty(events.shape),
        gradient.new_empty(matrices.shape[0], gradient.shape[1], dtype=torch.float32),
        matrices.new_empty(matrices.shape),
    ]
)


def _sizes(matrices: Tensor) -> tuple[int, ...]:
    _, width, hidden = matrices.shape
    return width, padded(width), hidden, padded(hidden), _ROWS


@triton.jit
def _forward(
    events, shift, matrices, offsets, output,
    D: tl.constexpr, DP: tl.constexpr, H: tl.constexpr, HP: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    b = tl.program_id(0).to(tl.int64)
    m = load_tile(matrices + b * D * H, tl.arange(0, DP), D, H, HP).to(output.dtype.element_ty)
    c, end = load_row(shift, b, tl.arange(0, HP), H), tl.load(offsets + b + 1)
    for start in range(tl.load(offsets + b), end, ROWS):
        rows = start + tl.arange(0, ROWS)
        store_tile(output, dot(load_tile(events, rows, end, D, DP), m, output) + c[None, :], rows, end, H, HP)


@triton.jit
def _backward(
    gradient, events, matrices, offsets, of_events, of_matrices,
    D: tl.constexpr, DP: tl.constexpr, H: tl.constexpr, HP: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    b, fields = tl.program_id(0).to(tl.int64), tl.arange(0, DP)
    m = tl.trans(load_tile(matrices + b * D * H, fields, D, H, HP).to(gradient.dtype.element_ty))
    of_m, end = tl.zeros([DP, HP], tl.float32), tl.load(offsets + b + 1)
    for start in range(tl.load(offsets + b), end, ROWS):
        rows = start + tl.arange(0, ROWS)
        upstream = load_tile(gradient, rows, end, H, HP)
        store_tile(of_events, dot(upstream, m, gradient), rows, end, D, DP)
        of_m += dot(tl.trans(load_tile(events, rows, end, D, DP)), upstream, gradient)
    store_tile(of_matrices + b * D * H, of_m, fields, D, H, HP)
