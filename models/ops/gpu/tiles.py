"""What all kernels share: tiles of row-major matrices, and the size of a launch."""

import torch
import triton
import triton.language as tl
from torch import Tensor


def padded(width: int) -> int:
    """A tile's side is a power of two, and at least 16 for a matrix product."""
    return max(16, triton.next_power_of_2(width))


def programs(rows: int, tile: int, per_unit: int, like: Tensor) -> int:
    """How many programs share the rows, for a kernel that keeps partial sums: enough to fill the GPU."""
    units = torch.cuda.get_device_properties(like.device).multi_processor_count if like.is_cuda else 1
    return max(1, min(triton.cdiv(rows, tile), per_unit * units))


def contiguous(*tensors: Tensor) -> list[Tensor]:
    return [tensor.contiguous() for tensor in tensors]


@triton.jit
def load_block(matrix, rows, end, columns, WIDTH: tl.constexpr):
    """Rows from `end` on and columns past the width read as zero."""
    mask = (rows[:, None] < end) & (columns[None, :] < WIDTH)
    return tl.load(matrix + rows[:, None].to(tl.int64) * WIDTH + columns[None, :], mask, other=0.0)


@triton.jit
def store_block(matrix, block, rows, end, columns, WIDTH: tl.constexpr):
    mask = (rows[:, None] < end) & (columns[None, :] < WIDTH)
    tl.store(matrix + rows[:, None].to(tl.int64) * WIDTH + columns[None, :], block.to(matrix.dtype.element_ty), mask)


@triton.jit
def load_tile(matrix, rows, end, WIDTH: tl.constexpr, PADDED: tl.constexpr):
    """A block of whole rows."""
    return load_block(matrix, rows, end, tl.arange(0, PADDED), WIDTH)


@triton.jit
def store_tile(matrix, tile, rows, end, WIDTH: tl.constexpr, PADDED: tl.constexpr):
    store_block(matrix, tile, rows, end, tl.arange(0, PADDED), WIDTH)


@triton.jit
def load_row(matrix, row, columns, WIDTH: tl.constexpr):
    return tl.load(matrix + row * WIDTH + columns, columns < WIDTH, other=0.0).to(tl.float32)


@triton.jit
def store_row(matrix, values, row, columns, WIDTH: tl.constexpr):
    tl.store(matrix + row * WIDTH + columns, values.to(matrix.dtype.element_ty), columns < WIDTH)


@triton.jit
def dot(a, b, like):
    """A product in the type that `like` points at, summed in float32.

    For float32, three TF32 products on the tensor cores are as exact as one plain product, and faster.
    """
    return tl.dot(a.to(like.dtype.element_ty), b.to(like.dtype.element_ty), input_precision="tf32x3")
