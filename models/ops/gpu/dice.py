"""Dice and the linear layer after it. The activations are never stored: the backward pass makes them again."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dinrec.models.ops.gpu.tiles import dot, load_row, load_tile, padded, programs, store_row, store_tile

_ROWS = 64


def moments(s: Tensor, real: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    count, shift, first, second = _shifted_sums(s, real).double()
    first, second = first / count.clamp(min=1), second / count.clamp(min=1)
    return count[0].float(), (shift + first).float(), (second - first * first).clamp(min=0).float()


@torch.library.custom_op("dinrec::shifted_sums", mutates_args=())
def _shifted_sums(s: Tensor, real: Tensor) -> Tensor:
    """[4, H] the count, a shift near the mean, and the sums of s - shift and of its square."""
    (count, width), grid = s.shape, programs(triton.cdiv(len(s), _ROWS), s)
    sums = s.new_empty(grid, 4, width, dtype=torch.float32)
    _moments[grid,](s.contiguous(), real.contiguous(), sums, count, width, padded(width), _ROWS, num_warps=8)
    return sums.sum(0)


@torch.library.custom_op("dinrec::dice_forward", mutates_args=())
def dice_forward(s: Tensor, mean: Tensor, scale: Tensor, alpha: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    output = s.new_empty(len(s), len(weight))
    operands = (t.contiguous() for t in (s, mean, scale, alpha, weight, bias))
    _forward[programs(triton.cdiv(len(s), _ROWS), s),](*operands, output, len(s), *_sizes(weight), num_warps=8)
    return output


@torch.library.custom_op("dinrec::dice_backward", mutates_args=())
def dice_backward(
    gradient: Tensor, s: Tensor, mean: Tensor, scale: Tensor, alpha: Tensor, weight: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    grid, direct = programs(triton.cdiv(len(s), _ROWS), s), s.new_empty(s.shape)
    partial = weight.new_empty(grid, 3 + len(weight), s.shape[1])
    operands = (t.contiguous() for t in (gradient, s, mean, scale, alpha, weight))
    _backward[grid,](*operands, direct, partial, len(s), *_sizes(weight), num_warps=8, num_stages=1)
    return direct, partial[:, :2].sum(0), partial[:, 2].sum(0), partial[:, 3:].sum(0)


@torch.library.custom_op("dinrec::add_affine", mutates_args=())
def add_affine(direct: Tensor, s: Tensor, real: Tensor, factor: Tensor, term: Tensor) -> Tensor:
    (count, width), output = s.shape, s.new_empty(s.shape)
    operands = (t.contiguous() for t in (direct, s, real, factor, term))
    _add_affine[max(1, triton.cdiv(count, _ROWS)),](*operands, output, count, width, padded(width), _ROWS, num_warps=8)
    return output


_shifted_sums.register_fake(lambda s, real: s.new_empty(4, s.shape[1], dtype=torch.float32))
dice_forward.register_fake(lambda s, mean, scale, alpha, weight, bias: s.new_empty(s.shape[0], weight.shape[0]))
dice_backward.register_fake(
    lambda gradient, s, mean, scale, alpha, weight: (
        s.new_empty(s.shape),
        *(weight.new_empty(shape) for shape in ((2, *alpha.shape), alpha.shape, weight.shape)),
    )
)
add_affine.register_fake(lambda direct, s, real, factor, term: s.new_empty(s.shape))


def _sizes(weight: Tensor) -> tuple[int, ...]:
    outputs, width = weight.shape
    return width, padded(width), outputs, padded(outputs), _ROWS


@triton.jit(do_not_specialize=["count"])
def _moments(s, real, sums, count, H: tl.constexpr, HP: tl.constexpr, ROWS: tl.constexpr):
    program, rows = tl.program_id(0), tl.arange(0, ROWS)
    # Squares about the first tile's mean don't cancel as those about zero would.
    mask = tl.load(real + rows, rows < count, other=0).to(tl.float32)
    shift = tl.sum(load_tile(s, rows, count, H, HP).to(tl.float32) * mask[:, None], 0) / tl.maximum(tl.sum(mask), 1.0)
    seen = tl.zeros([ROWS], tl.float32)
    first, second = tl.zeros([ROWS, HP], tl.float32), tl.zeros([ROWS, HP], tl.float32)
    for start in range(program * ROWS, count, tl.num_programs(0) * ROWS):
        mask = tl.load(real + start + rows, start + rows < count, other=0).to(tl.float32)
        x = (load_tile(s, start + rows, count, H, HP).to(tl.float32) - shift[None, :]) * mask[:, None]
        seen += mask
        first += x
        second += x * x
    store_row(sums, tl.zeros([HP], tl.float32) + tl.sum(seen), 4 * program, H, HP)
    store_row(sums, tl.where(program == 0, shift, 0.0), 4 * program + 1, H, HP)
    store_row(sums, tl.sum(first, 0), 4 * program + 2, H, HP)
    store_row(sums, tl.sum(second, 0), 4 * program + 3, H, HP)


@triton.jit
def _dice(x, mean, scale, alpha, H: tl.constexpr, HP: tl.constexpr):
    """z, p, and the gate that multiplies x."""
    z = (x - load_row(mean, 0, H, HP)[None, :]) * load_row(scale, 0, H, HP)[None, :]
    p = tl.sigmoid(z)
    return z, p, p + (1 - p) * load_row(alpha, 0, H, HP)[None, :]


@triton.jit(do_not_specialize=["count"])
def _forward(
    s, mean, scale, alpha, weight, bias, output, count,
    H: tl.constexpr, HP: tl.constexpr, N: tl.constexpr, NP: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    w, b = tl.trans(load_tile(weight, tl.arange(0, NP), N, H, HP)), load_row(bias, 0, N, NP)
    for start in range(tl.program_id(0) * ROWS, count, tl.num_programs(0) * ROWS):
        rows = start + tl.arange(0, ROWS)
        x = load_tile(s, rows, count, H, HP).to(tl.float32)
        _, _, gate = _dice(x, mean, scale, alpha, H, HP)
        store_tile(output, dot(x * gate, w, s) + b[None, :], rows, count, N, NP)


@triton.jit(do_not_specialize=["count"])
def _backward(
    gradient, s, mean, scale, alpha, weight, direct, partial, count,
    H: tl.constexpr, HP: tl.constexpr, N: tl.constexpr, NP: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    w = load_tile(weight, tl.arange(0, NP), N, H, HP)
    first, second, of_alpha = tl.zeros([HP], tl.float32), tl.zeros([HP], tl.float32), tl.zeros([HP], tl.float32)
    of_weight = tl.zeros([NP, HP], tl.float32)
    for start in range(tl.program_id(0) * ROWS, count, tl.num_programs(0) * ROWS):
        rows = start + tl.arange(0, ROWS)
        x, upstream = load_tile(s, rows, count, H, HP).to(tl.float32), load_tile(gradient, rows, count, N, NP)
        z, p, gate = _dice(x, mean, scale, alpha, H, HP)
        of_activation = dot(upstream, w, s)
        leak = of_activation * x * (1 - p)
        of_z = leak * p * (1 - load_row(alpha, 0, H, HP))[None, :]
        store_tile(direct, of_activation * gate + of_z * load_row(scale, 0, H, HP)[None, :], rows, count, H, HP)
        first += tl.sum(of_z, 0)
        second += tl.sum(of_z * z, 0)
        of_alpha += tl.sum(leak, 0)
        of_weight += dot(tl.trans(upstream), x * gate, s)
    mine = partial + tl.program_id(0) * (3 + N) * H
    store_row(mine, first, 0, H, HP)
    store_row(mine, second, 1, H, HP)
    store_row(mine, of_alpha, 2, H, HP)
    store_tile(mine + 3 * H, of_weight, tl.arange(0, NP), N, H, HP)


@triton.jit(do_not_specialize=["count"])
def _add_affine(direct, s, real, factor, term, output, count, H: tl.constexpr, HP: tl.constexpr, ROWS: tl.constexpr):
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    x = load_tile(s, rows, count, H, HP).to(tl.float32)
    affine = x * load_row(factor, 0, H, HP)[None, :] + load_row(term, 0, H, HP)[None, :]
    mask = tl.load(real + rows, rows < count, other=0).to(tl.float32)
    store_tile(output, load_tile(direct, rows, count, H, HP) + affine * mask[:, None], rows, count, H, HP)
