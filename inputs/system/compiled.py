"""Small loops in Numba, for where `prepare` goes over every id. Scoring has no Numba, and does without."""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from dinrec.inputs.samples import Array, Lists, offsets_of

LOOK_AHEAD = 16
"""How many steps before its use a loop should `prefetch` a value."""

compiled = numba.njit(cache=True, nogil=True)


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Start fetching `array.flat[index]` from memory. Most of a large table is in no cache."""

    def emit(context: Any, code: Any, signature: Any, arguments: Any) -> None:
        data = context.make_array(signature.args[0])(context, code, arguments[0]).data
        position = context.cast(code, arguments[1], signature.args[1], numba.int64)
        address, flag = code.bitcast(code.gep(data, [position]), cgutils.voidptr_t), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [address.type, flag, flag, flag])
        function = cgutils.get_or_insert_function(code.module, kind, "llvm.prefetch.p0")
        code.call(function, [address, flag(0), flag(3), flag(1)])  # to read, into every level, as data

    return numba.void(array, index), emit


def read_only(array: Array) -> Array:
    """Numba would compile a function twice, for arrays that can be written to and for those that can't."""
    view = array.view()
    view.flags.writeable = False
    return view


def take(table: Array, codes: Array) -> Array:
    """`table[codes]` for int32 arrays. NumPy would first widen the codes."""
    result = np.empty(len(codes), np.int32)
    _take(read_only(table), read_only(codes), result)
    return result


def take_lists(lists: Lists, index: Array) -> Lists:
    """`lists.take(index)`, without an array of every position."""
    starts, lengths = lists.spans(index)
    offsets = offsets_of(lengths)
    values = {name: np.empty(offsets[-1], np.int32) for name in lists.values}
    for name, ids in lists.values.items():
        _copy_lists(read_only(ids), starts, offsets, values[name])
    return Lists(offsets, values)


@compiled
def _take(table: Array, codes: Array, result: Array) -> None:
    for i in range(len(codes)):
        code = np.uint32(codes[i])
        if code >= len(table):
            raise IndexError("a code is not in its table")
        result[i] = table[code]


@compiled
def _copy_lists(ids: Array, starts: Array, offsets: Array, result: Array) -> None:
    for i in range(len(starts)):
        target = result[offsets[i] : offsets[i + 1]]
        source = ids[starts[i] : starts[i] + len(target)]
        for j in range(len(source)):
            target[j] = source[j]
