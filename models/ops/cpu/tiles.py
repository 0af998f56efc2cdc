"""What all kernels share: threads, a product of small matrices, and a sigmoid that vectorises."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray
from torch import Tensor

Array = NDArray[Any]

# Sums may be reordered, so that they vectorise. NaNs and infinities keep their meaning.
_OPTIONS: dict[str, Any] = {"cache": True, "error_model": "numpy", "fastmath": {"contract", "reassoc", "arcp", "nsz"}}
_ROWS = 8 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 6
"""Of a block of 16 columns, whose sums must fit the registers: one for each row under AVX-512, and else two."""

helper: Callable[[Any], Any] = numba.njit(**_OPTIONS)
prange: Callable[[int], range] = numba.prange


def kernel(function: Callable[..., None]) -> Callable[..., None]:
    """Compile a function of (parts, arrays...) that loops over `prange(parts)`, into one of tensors."""
    compiled = numba.njit(parallel=True, nogil=True, **_OPTIONS)(function)

    def launch(*tensors: Tensor) -> None:
        threads = parts()
        numba.set_num_threads(threads)
        if torch.get_num_threads() > threads:  # both use one OpenMP, whose setting Numba overwrites as it starts
            torch.set_num_threads(threads)
        compiled(threads, *(tensor.detach().contiguous().numpy() for tensor in tensors))

    return launch


def parts() -> int:
    """The number of threads, and so of partial sums."""
    return min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)


@helper
def share(count: int, part: int, parts: int) -> tuple[np.int64, np.int64]:
    return count * np.int64(part) // parts, count * (np.int64(part) + 1) // parts


@helper
def add_product(out: Array, left: Array, right: Array) -> None:
    """out += left @ right, where only `left` may be a transposed view. A BLAS call costs more than these products."""
    rows, columns = out.shape
    for column in range(0, columns - 15, 16):
        for row in range(0, rows, _ROWS):
            _add_16_columns(out, left, right, row, column)
    # Masked stores are slow before AVX-512, so only the last few columns get them.
    for row in range(0, rows, 8):
        if columns % 16 >= 8:
            _add_8_columns(out, left, right, row, columns - columns % 16)
        if columns % 8:
            _add_last_columns(out, left, right, row, columns - columns % 8)


@helper
def sigmoid(z: np.float32) -> np.float32:
    """To float32's last digits: exp(-z) is 2^n times a short series in what remains."""
    t = min(max(-z, np.float32(-80)), np.float32(80))
    n = np.floor(t * np.float32(1.4426950409) + np.float32(0.5))
    r = t - n * np.float32(0.6931471806)
    series = np.float32(1 / 720)
    for factorial in (120, 24, 6, 2, 1, 1):
        series = series * r + np.float32(1 / factorial)
    power = np.int32((np.int32(n) + 127) << 23).view(np.float32)
    return np.float32(1) / (np.float32(1) + series * power)


def _block(rows: int, lanes: int, masked: bool) -> Any:
    """One block of `add_product`, as LLVM code: no loop that LLVM vectorises itself keeps its sums in registers."""

    @intrinsic
    def add_block(_: Any, out: Any, left: Any, right: Any, row: Any, column: Any) -> Any:
        return numba.void(out, left, right, numba.int64, numba.int64), partial(_emit_block, rows, lanes, masked)

    return add_block


_add_16_columns = _block(_ROWS, 16, masked=False)
_add_8_columns = _block(8, 8, masked=False)
_add_last_columns = _block(8, 8, masked=True)


def _emit_block(height: int, lanes: int, masked: bool, context: Any, code: Any, signature: Any, arguments: Any) -> None:
    (*arrays, row, column), index = arguments, ir.IntType(64)
    out, left, right = (context.make_array(t)(context, code, a) for t, a in zip(signature.args, arrays, strict=False))
    floats = ir.VectorType(ir.FloatType(), lanes)
    rows, columns = cgutils.unpack_tuple(code, out.shape)

    def call(name: str, result: Any, *operands: Any) -> Any:
        kind = ir.FunctionType(result, [operand.type for operand in operands])
        return code.call(cgutils.get_or_insert_function(code.module, kind, f"llvm.{name}"), operands)

    def address(array: Any, i: Any, j: Any) -> Any:
        down, across = cgutils.unpack_tuple(code, array.strides)
        return code.gep(array.data, [code.ashr(code.add(code.mul(i, down), code.mul(j, across)), index(2))])

    def splat(value: Any) -> Any:
        first = code.insert_element(ir.VectorType(value.type, lanes)(None), value, index(0))
        return code.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), lanes)(None))

    def load(pointer: Any) -> Any:
        return call(f"masked.load.v{lanes}f32.p0", floats, pointer, ir.IntType(32)(4), inside, floats(None))

    # Lanes past the last column are masked. Rows past the last repeat it, and so store the same sum again.
    inside = code.icmp_signed("<", ir.VectorType(index, lanes)(list(range(lanes))), splat(code.sub(columns, column)))
    inside = inside if masked else inside.type([1] * lanes)  # LLVM then uses plain loads and stores
    last = code.sub(rows, index(1))
    mine = [call("smin.i64", index, code.add(row, index(i)), last) for i in range(height)]
    sums = [cgutils.alloca_once_value(code, load(address(out, i, column))) for i in mine]
    with cgutils.for_range(code, cgutils.unpack_tuple(code, right.shape)[0]) as loop:
        vector = load(address(right, loop.index, column))
        for i, total in zip(mine, sums, strict=True):
            factor = splat(code.load(address(left, i, loop.index)))
            code.store(call(f"fmuladd.v{lanes}f32", floats, factor, vector, code.load(total)), total)
    for i, total in zip(mine, sums, strict=True):
        operands = code.load(total), address(out, i, column), ir.IntType(32)(4), inside
        call(f"masked.store.v{lanes}f32.p0", ir.VoidType(), *operands)
