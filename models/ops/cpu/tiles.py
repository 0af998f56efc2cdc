"""What all kernels share: threads, a product of small matrices, and a sigmoid that vectorises."""

from collections.abc import Callable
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
_LANES = 16 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 8
_ROWS = 8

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
    for column in range(0, out.shape[1], _LANES):
        for row in range(0, out.shape[0], _ROWS):
            _add_block(out, left, right, row, column)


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


@intrinsic
def _add_block(_: Any, out: Any, left: Any, right: Any, row: Any, column: Any) -> Any:
    """One block of `add_product`, as LLVM code: no loop that LLVM vectorises itself keeps its sums in registers."""
    return numba.void(out, left, right, numba.int64, numba.int64), _emit_block


def _emit_block(context: Any, code: Any, signature: Any, arguments: Any) -> None:
    (*arrays, row, column), index = arguments, ir.IntType(64)
    out, left, right = (context.make_array(t)(context, code, a) for t, a in zip(signature.args, arrays, strict=False))
    floats = ir.VectorType(ir.FloatType(), _LANES)
    rows, columns = cgutils.unpack_tuple(code, out.shape)

    def call(name: str, result: Any, *operands: Any) -> Any:
        kind = ir.FunctionType(result, [operand.type for operand in operands])
        return code.call(cgutils.get_or_insert_function(code.module, kind, f"llvm.{name}"), operands)

    def address(array: Any, i: Any, j: Any) -> Any:
        down, across = cgutils.unpack_tuple(code, array.strides)
        return code.gep(array.data, [code.ashr(code.add(code.mul(i, down), code.mul(j, across)), index(2))])

    def splat(value: Any) -> Any:
        first = code.insert_element(ir.VectorType(value.type, _LANES)(None), value, index(0))
        return code.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), _LANES)(None))

    def load(pointer: Any) -> Any:
        return call(f"masked.load.v{_LANES}f32.p0", floats, pointer, ir.IntType(32)(4), inside, floats(None))

    # Lanes past the last column are masked. Rows past the last repeat it, and so store the same sum again.
    inside = code.icmp_signed("<", ir.VectorType(index, _LANES)(list(range(_LANES))), splat(code.sub(columns, column)))
    last = code.sub(rows, index(1))
    mine = [call("smin.i64", index, code.add(row, index(i)), last) for i in range(_ROWS)]
    sums = [cgutils.alloca_once_value(code, load(address(out, i, column))) for i in mine]
    with cgutils.for_range(code, cgutils.unpack_tuple(code, right.shape)[0]) as loop:
        vector = load(address(right, loop.index, column))
        for i, total in zip(mine, sums, strict=True):
            factor = splat(code.load(address(left, i, loop.index)))
            code.store(call(f"fmuladd.v{_LANES}f32", floats, factor, vector, code.load(total)), total)
    for i, total in zip(mine, sums, strict=True):
        operands = code.load(total), address(out, i, column), ir.IntType(32)(4), inside
        call(f"masked.store.v{_LANES}f32.p0", ir.VoidType(), *operands)
