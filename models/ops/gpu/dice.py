"""Dice and the linear layer after it. The activations are never stored: the backward pass makes them again.

Dice treats each column alone, so the kernels take a few columns at a time. No work then goes to padding a width
such as 80 up to a power of two.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dinrec.models.ops.gpu.tiles import (
    contiguous,
    dot,
    load_block,
    load_row,
    load_tile,
    padded,
    programs,
    store_block,
    store_row,
    store_tile,
)


def moments(s: Tensor, real: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    count, shift, first, second = _shifted_sums(s, real).double()
    first, second = first / count.clamp(min=1), second / count.clamp(min=1)
    return count[0].float(), (shift + first).float(), (second - first * first).clamp(min=0).float()


@torch.library.custom_op("dinrec::shifted_sums", mutates_args=())
def _shifted_sums(s: Tensor, real: Tensor) -> Tensor:
    """[4, H] the count, a shift near the mean, and the sums of s - shift and of its square."""
    (count, width), rows, columns = s.shape, 128, 16
    shares = programs(count, rows, 2, s)
    sums = s.new_empty(shares, 4, width, dtype=torch.float32)
    _moments[triton.cdiv(width, columns), shares](*contiguous(s, real), sums, count, width, rows, columns)
    return sums.sum(0)


@torch.library.custom_op("dinrec::dice_forward", mutates_args=())
def dice_forward(s: Tensor, mean: Tensor, scale: Tensor, alpha: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    (outputs, width), rows, columns = weight.shape, 128, 16
    output = s.new_empty(len(s), outputs)
    operands = contiguous(s, mean, scale, alpha, weight, bias)
    _forward[triton.cdiv(len(s), rows),](*operands, output, len(s), width, outputs, padded(outputs), rows, columns)
    return output


def dice_backward(
    gradient: Tensor, s: Tensor, mean: Tensor, scale: Tensor, alpha: Tensor, weight: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    direct, sums = _direct_and_sums(gradient, s, mean, scale, alpha, weight)
    return direct, sums[:2], sums[2], sums[3:]


@torch.library.custom_op("dinrec::dice_backward", mutates_args=())
def _direct_and_sums(
    gradient: Tensor, s: Tensor, mean: Tensor, scale: Tensor, alpha: Tensor, weight: Tensor
) -> tuple[Tensor, Tensor]:
    """The gradient of s at fixed statistics, and [3 + N, H]: sum(dz), sum(z dz), and alpha's and the weight's."""
    (outputs, width), rows, columns = weight.shape, 32, 16
    shares = programs(len(s), 4 * rows, 4, s)
    direct, sums = s.new_empty(s.shape), weight.new_empty(shares, 3 + outputs, width)
    operands = contiguous(gradient, s, mean, scale, alpha, weight)
    sizes = len(s), width, outputs, padded(outputs), rows, columns
    _backward[triton.cdiv(width, columns), shares](*operands, direct, sums, *sizes, num_warps=1, num_stages=2)
    return direct, sums.sum(0)


@torch.library.custom_op("dinrec::add_affine", mutates_args=())
def add_affine(direct: Tensor, s: Tensor, real: Tensor, factor: Tensor, term: Tensor) -> Tensor:
    (count, width), output = s.shape, s.new_empty(s.shape)
    columns = min(padded(width), 128)
    rows = 4096 // columns
    grid = triton.cdiv(count, rows), triton.cdiv(width, columns)
    _add_affine[grid](*contiguous(direct, s, real, factor, term), output, count, width, rows, columns)
    return output


_shifted_sums.register_fake(lambda s, real: s.new_empty(4, s.shape[1], dtype=torch.float32))
dice_forward.register_fake(lambda s, mean, scale, alpha, weight, bias: s.new_empty(s.shape[0], weight.shape[0]))
_direct_and_sums.register_fake(
    lambda gradient, s, mean, scale, alpha, weight: (
        s.new_empty(s.shape),
        weight.new_empty(3 + weight.shape[0], weight.shape[1]),
    )
)
add_affine.register_fake(lambda direct, s, real, factor, term: s.new_empty(s.shape))


@triton.jit(do_not_specialize=["count"])
def _moments(s, real, sums, count, H: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    columns, share, rows = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS), tl.program_id(1), tl.arange(0, ROWS)
    # Squares about the first tile's mean don't cancel as those about zero would.
    mask = tl.load(real + rows, rows < count, other=0).to(tl.float32)
    shift = tl.sum(load_block(s, rows, count, columns, H).to(tl.float32) * mask[:, None], 0)
    shift /= tl.maximum(tl.sum(mask), 1.0)
    seen = tl.zeros([ROWS], tl.float32)
    first, second = tl.zeros([ROWS, COLUMNS], tl.float32), tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(share * ROWS, count, tl.num_programs(1) * ROWS):
        mask = tl.load(real + start + rows, start + rows < count, other=0).to(tl.float32)
        x = (load_block(s, start + rows, count, columns, H).to(tl.float32) - shift[None, :]) * mask[:, None]
        seen += mask
        first += x
        second += x * x
    store_row(sums, tl.zeros([COLUMNS], tl.float32) + tl.sum(seen), 4 * share, columns, H)
    store_row(sums, tl.where(share == 0, shift, 0.0), 4 * share + 1, columns, H)
    store_row(sums, tl.sum(first, 0), 4 * share + 2, columns, H)
    store_row(sums, tl.sum(second, 0), 4 * share + 3, columns, H)


@triton.jit
def _dice(x, mean, scale, alpha):
    """z, p, and the gate that multiplies x."""
    z = (x - mean) * scale
    p = tl.sigmoid(z)
    return z, p, p + (1 - p) * alpha


@triton.jit(do_not_specialize=["count"])
def _forward(
    s, means, scales, alphas, weight, bias, output, count,
    H: tl.constexpr, N: tl.constexpr, NP: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    rows, outputs = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, NP)
    total = tl.zeros([ROWS, NP], tl.float32)
    for first in range(0, H, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)
        x = load_block(s, rows, count, columns, H).to(tl.float32)
        mean, scale = load_row(means, 0, columns, H)[None, :], load_row(scales, 0, columns, H)[None, :]
        _, _, gate = _dice(x, mean, scale, load_row(alphas, 0, columns, H)[None, :])
        total += dot(x * gate, tl.trans(load_block(weight, outputs, N, columns, H)), s)
    store_tile(output, total + load_row(bias, 0, outputs, N)[None, :], rows, count, N, NP)


@triton.jit(do_not_specialize=["count"])
def _backward(
    gradient, s, means, scales, alphas, weight, direct, sums, count,
    H: tl.constexpr, N: tl.constexpr, NP: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Blocks are transposed. A thread then holds many rows of few columns, and sums them in its own registers."""
    columns, share, outputs = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS), tl.program_id(1), tl.arange(0, NP)
    mean, scale = load_row(means, 0, columns, H)[:, None], load_row(scales, 0, columns, H)[:, None]
    alpha = load_row(alphas, 0, columns, H)[:, None]
    w = tl.trans(load_block(weight, outputs, N, columns, H)).to(s.dtype.element_ty)
    first, second = tl.zeros([COLUMNS], tl.float32), tl.zeros([COLUMNS], tl.float32)
    of_alpha, of_weight = tl.zeros([COLUMNS], tl.float32), tl.zeros([COLUMNS, NP], tl.float32)
    for start in range(share * ROWS, count, tl.num_programs(1) * ROWS):
        rows = start + tl.arange(0, ROWS)
        x = tl.trans(load_block(s, rows, count, columns, H)).to(tl.float32)
        upstream = load_tile(gradient, rows, count, N, NP)
        z, p, gate = _dice(x, mean, scale, alpha)
        of_activation = dot(w, tl.trans(upstream), s)
        leak = of_activation * x * (1 - p)
        of_z = leak * p * (1 - alpha)
        store_block(direct, tl.trans(of_activation * gate + of_z * scale), rows, count, columns, H)
        first += tl.sum(of_z, 1)
        second += tl.sum(of_z * z, 1)
        of_alpha += tl.sum(leak, 1)
        of_weight += dot(x * gate, upstream, s)
    mine = sums + share * (3 + N) * H
    store_row(mine, first, 0, columns, H)
    store_row(mine, second, 1, columns, H)
    store_row(mine, of_alpha, 2, columns, H)
    store_block(mine + 3 * H, tl.trans(of_weight), outputs, N, columns, H)


@triton.jit(do_not_specialize=["count"])
def _add_affine(
    direct, s, real, factor, term, output, count, H: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    rows, columns = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    x = load_block(s, rows, count, columns, H).to(tl.float32)
    affine = x * load_row(factor, 0, columns, H)[None, :] + load_row(term, 0, columns, H)[None, :]
    mask = tl.load(real + rows, rows < count, other=0).to(tl.float32)
    store_block(output, load_block(direct, rows, count, columns, H) + affine * mask[:, None], rows, count, columns, H)
