"""The activation unit's first layer: each candidate's events times that candidate's matrix.

For `concat` the matrix is W + diag(e_T) V. A program builds it in registers, which halves the products
and leaves e_T * e_k unbuilt. For `outer` the matrices are given.
"""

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


@torch.library.custom_op("dinrec::project_forward", mutates_args=())
def project_forward(
    events: Tensor, shift: Tensor, matrices: Tensor, candidate: Tensor | None, offsets: Tensor, starts: Tensor,
    real: Tensor,
) -> Tensor:  # fmt: skip
    output = shift.new_zeros(len(real), shift.shape[1])  # no program visits the filler
    if len(shift):
        operands = _contiguous(events, shift, matrices, candidate, offsets, starts)
        _forward[len(shift),](*operands, output, *_sizes(matrices), num_warps=4, num_stages=1)
    return output


@torch.library.custom_op("dinrec::project_backward", mutates_args=())
def project_backward(
    gradient: Tensor, events: Tensor, matrices: Tensor, candidate: Tensor | None, offsets: Tensor, starts: Tensor
) -> list[Tensor]:
    grid, of_events = programs(len(starts), events), events.new_zeros(events.shape)
    of_shift = gradient.new_empty(len(starts), gradient.shape[1], dtype=torch.float32)
    of_candidate = None if candidate is None else candidate.new_empty(candidate.shape)
    of_matrices = matrices.new_empty(matrices.shape if candidate is None else (grid, *matrices.shape))
    operands = _contiguous(gradient, events, matrices, candidate, offsets, starts, whole_requests(starts, grid))
    results = (of_events, of_shift, of_matrices, of_candidate)
    _backward[grid,](*operands, *results, *_sizes(matrices), num_warps=8, num_stages=1)
    if of_candidate is None:
        return [of_events, of_shift, of_matrices]
    return [of_events, of_shift, of_matrices.sum(0), of_candidate]


project_forward.register_fake(
    lambda events, shift, matrices, candidate, offsets, starts, real: shift.new_empty(real.shape[0], shift.shape[1])
)
project_backward.register_fake(
    lambda gradient, events, matrices, candidate, offsets, starts: [
        events.new_empty(events.shape),
        gradient.new_empty(starts.shape[0], gradient.shape[1], dtype=torch.float32),
        *(t.new_empty(t.shape) for t in (matrices, candidate) if t is not None),
    ]
)


def _contiguous(*tensors: Tensor | None) -> list[Tensor | None]:
    return [None if tensor is None else tensor.contiguous() for tensor in tensors]


def _sizes(matrices: Tensor) -> tuple[int, ...]:
    width, hidden = matrices.shape[-2:]
    return width, padded(width), hidden, padded(hidden), _ROWS


@triton.jit
def _matrix_of(b, matrices, candidate, D: tl.constexpr, DP: tl.constexpr, H: tl.constexpr, HP: tl.constexpr):
    fields = tl.arange(0, DP)
    if candidate is None:
        m = load_tile(matrices + b * D * H, fields, D, H, HP)
    else:
        m = load_tile(matrices + D * H, fields, D, H, HP) * load_row(candidate, b, D, DP)[:, None]
        m += load_tile(matrices, fields, D, H, HP)
    return m


@triton.jit
def _forward(
    events, shift, matrices, candidate, offsets, starts, output,
    D: tl.constexpr, DP: tl.constexpr, H: tl.constexpr, HP: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    b = tl.program_id(0).to(tl.int64)
    m = _matrix_of(b, matrices, candidate, D, DP, H, HP).to(output.dtype.element_ty)
    c = load_row(shift, b, H, HP)
    begin, end, to_event = span(offsets, starts, b)
    for start in range(begin, end, ROWS):
        pairs = start + tl.arange(0, ROWS)
        e = load_tile(events, pairs + to_event, end + to_event, D, DP)
        store_tile(output, dot(e, m, output) + c[None, :], pairs, end, H, HP)


@triton.jit
def _backward(
    gradient, events, matrices, candidate, offsets, starts, edges, of_events, of_shift, of_matrices, of_candidate,
    D: tl.constexpr, DP: tl.constexpr, H: tl.constexpr, HP: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    program, fields = tl.program_id(0).to(tl.int64), tl.arange(0, DP)
    of_w, of_v = tl.zeros([DP, HP], tl.float32), tl.zeros([DP, HP], tl.float32)
    for b in range(tl.load(edges + program), tl.load(edges + program + 1)):
        m = tl.trans(_matrix_of(b, matrices, candidate, D, DP, H, HP).to(gradient.dtype.element_ty))
        of_m, of_c = tl.zeros([DP, HP], tl.float32), tl.zeros([HP], tl.float32)
        begin, end, to_event = span(offsets, starts, b)
        for start in range(begin, end, ROWS):
            pairs = start + tl.arange(0, ROWS)
            upstream = load_tile(gradient, pairs, end, H, HP)
            add_to_tile(of_events, dot(upstream, m, gradient), pairs + to_event, end + to_event, D, DP)
            e = load_tile(events, pairs + to_event, end + to_event, D, DP)
            of_m += dot(tl.trans(e), upstream, gradient)
            of_c += tl.sum(upstream.to(tl.float32), 0)
        tl.debug_barrier()  # the next candidate may add to the same events
        store_row(of_shift, of_c, b, H, HP)
        if candidate is None:
            store_tile(of_matrices + b * D * H, of_m, fields, D, H, HP)
        else:
            store_row(of_candidate, tl.sum(of_m * load_tile(matrices + D * H, fields, D, H, HP), 1), b, D, DP)
            of_w += of_m
            of_v += of_m * load_row(candidate, b, D, DP)[:, None]
    if candidate is not None:
        store_tile(of_matrices + 2 * program * D * H, of_w, fields, D, H, HP)
        store_tile(of_matrices + (2 * program + 1) * D * H, of_v, fields, D, H, HP)
