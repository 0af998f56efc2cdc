"""What all kernels share: tiles of row-major matrices, and the size of a launch."""

import torch
import triton
import triton.language as tl
from torch import Tensor


def padded(width: int) -> int:
    """A tile's side is a power of two, and at least 16 for a matrix product."""
    return max(16, triton.next_power_of_2(width))


def programs(work: int, like: Tensor) -> int:
    """How many programs share `work` items, for a kernel that keeps partial sums: enough to fill the GPU."""
    units = torch.cuda.get_device_properties(like.device).multi_processor_count if like.is_cuda else 1
    return max(1, min(work, 3 * units))


@triton.jit
def load_tile(matrix, rows, end, WIDTH: tl.constexpr, PADDED: tl.constexpr):
    """Rows from `end` on and the padding columns read as zero."""
    columns = tl.arange(0, PADDED)[None, :]
    mask = (rows[:, None] < end) & (columns < WIDTH)
    return tl.load(matrix + rows[:, None].to(tl.int64) * WIDTH + columns, mask, other=0.0)


@triton.jit
def store_tile(matrix, tile, rows, end, WIDTH: tl.constexpr, PADDED: tl.constexpr):
    columns = tl.arange(0, PADDED)[None, :]
    mask = (rows[:, None] < end) & (columns < WIDTH)
    tl.store(matrix + rows[:, None].to(tl.int64) * WIDTH + columns, tile.to(matrix.dtype.element_ty), mask)


@triton.jit
def add_to_tile(matrix, tile, rows, end, WIDTH: tl.constexpr, PADDED: tl.constexpr):
    """Not atomic: no other program may write to these rows."""
    store_tile(matrix, load_tile(matrix, rows, end, WIDTH, PADDED) + tile, rows, end, WIDTH, PADDED)


@triton.jit
def span(offsets, starts, b):
    """Where candidate b's pairs begin and end, and what to add to a pair's position to get its event's row."""
    begin = tl.load(offsets + b)
    return begin, tl.load(offsets + b + 1), tl.load(starts + b) - begin


@triton.jit
def load_row(matrix, row, WIDTH: tl.constexpr, PADDED: tl.constexpr):
    columns = tl.arange(0, PADDED)
    return tl.load(matrix + row * WIDTH + columns, columns < WIDTH, other=0.0).to(tl.float32)


@triton.jit
def store_row(matrix, values, row, WIDTH: tl.constexpr, PADDED: tl.constexpr):
    columns = tl.arange(0, PADDED)
    tl.store(matrix + row * WIDTH + columns, values.to(matrix.dtype.element_ty), columns < WIDTH)


@triton.jit
def dot(a, b, like):
    """A product in the type that `like` points at, summed in float32. Float32 stays exact: no TF32."""
    return tl.dot(a.to(like.dtype.element_ty), b.to(like.dtype.element_ty), input_precision="ieee")
