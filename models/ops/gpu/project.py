"""The activation unit's first layer: each sample's events times that sample's matrix.

For `concat` the matrix is W + diag(e_T) V. A program builds it in registers, which halves the products
and leaves e_T * e_k unbuilt. For `outer` the matrices are given.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dinrec.models.ops.gpu.tiles import dot, load_row, load_tile, padded, programs, store_row, store_tile

_ROWS = 32


@torch.library.custom_op("dinrec::project_forward", mutates_args=())
def project_forward(
    events: Tensor, shift: Tensor, matrices: Tensor, candidate: Tensor | None, offsets: Tensor
) -> Tensor:
    output = shift.new_zeros(len(events), shift.shape[1])  # no program visits the filler
    if len(shift):
        operands = _contiguous(events, shift, matrices, candidate, offsets)
        _forward[len(shift),](*operands, output, *_sizes(matrices), num_warps=4, num_stages=1)
    return output


@torch.library.custom_op("dinrec::project_backward", mutates_args=())
def project_backward(
    gradient: Tensor, events: Tensor, matrices: Tensor, candidate: Tensor | None, offsets: Tensor
) -> list[Tensor]:
    samples = len(offsets) - 1
    grid, of_events = programs(samples, events), events.new_zeros(events.shape)
    of_shift = gradient.new_empty(samples, gradient.shape[1], dtype=torch.float32)
    of_candidate = None if candidate is None else candidate.new_empty(candidate.shape)
    of_matrices = matrices.new_empty(matrices.shape if candidate is None else (grid, *matrices.shape))
    operands = _contiguous(gradient, events, matrices, candidate, offsets)
    results = (of_events, of_shift, of_matrices, of_candidate)
    _backward[grid,](*operands, *results, samples, *_sizes(matrices), num_warps=8, num_stages=1)
    if of_candidate is None:
        return [of_events, of_shift, of_matrices]
    return [of_events, of_shift, of_matrices.sum(0), of_candidate]


project_forward.register_fake(lambda events, shift, *_: shift.new_empty(events.shape[0], shift.shape[1]))
project_backward.register_fake(
    lambda gradient, events, matrices, candidate, offsets: [
        events.new_empty(events.shape),
        gradient.new_empty(offsets.shape[0] - 1, gradient.shape[1], dtype=torch.float32),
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
    events, shift, matrices, candidate, offsets, output,
    D: tl.constexpr, DP: tl.constexpr, H: tl.constexpr, HP: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    b = tl.program_id(0).to(tl.int64)
    m = _matrix_of(b, matrices, candidate, D, DP, H, HP).to(output.dtype.element_ty)
    c, end = load_row(shift, b, H, HP), tl.load(offsets + b + 1)
    for start in range(tl.load(offsets + b), end, ROWS):
        rows = start + tl.arange(0, ROWS)
        store_tile(output, dot(load_tile(events, rows, end, D, DP), m, output) + c[None, :], rows, end, H, HP)


@triton.jit(do_not_specialize=["samples"])
def _backward(
    gradient, events, matrices, candidate, offsets, of_events, of_shift, of_matrices, of_candidate, samples,
    D: tl.constexpr, DP: tl.constexpr, H: tl.constexpr, HP: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    program, fields = tl.program_id(0).to(tl.int64), tl.arange(0, DP)
    of_w, of_v = tl.zeros([DP, HP], tl.float32), tl.zeros([DP, HP], tl.float32)
    for b in range(program, samples, tl.num_programs(0)):
        m = tl.trans(_matrix_of(b, matrices, candidate, D, DP, H, HP).to(gradient.dtype.element_ty))
        of_m, of_c, end = tl.zeros([DP, HP], tl.float32), tl.zeros([HP], tl.float32), tl.load(offsets + b + 1)
        for start in range(tl.load(offsets + b), end, ROWS):
            rows = start + tl.arange(0, ROWS)
            upstream = load_tile(gradient, rows, end, H, HP)
            store_tile(of_events, dot(upstream, m, gradient), rows, end, D, DP)
            of_m += dot(tl.trans(load_tile(events, rows, end, D, DP)), upstream, gradient)
            of_c += tl.sum(upstream.to(tl.float32), 0)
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
