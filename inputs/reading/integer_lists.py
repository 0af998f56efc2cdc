"""The commonest lists in text, such as 1^2 and [1, 2], in one pass over the bytes. `lists.py` reads all others."""

import numpy as np
import pyarrow as pa

from dinrec.inputs.samples import Array
from dinrec.inputs.system.compiled import compiled, read_only

_ZERO, _NINE, _OPEN, _CLOSE, _COMMA, _SPACE = b"09[], "
_MARKS = tuple(b"^|;,\x02 ")
_MOST_DIGITS = 18


def integer_lists(text: pa.Array, separator: str | None) -> pa.Array | None:
    """None unless all ids are plain integers, and all lists are written alike."""
    text = text.cast(pa.large_string()).fill_null("")
    _, offsets, data = text.buffers()
    if not data:
        return None
    cells = read_only(np.frombuffer(offsets, np.int64, len(text) + 1, 8 * text.offset))
    values, list_offsets = np.empty((cells[-1] - cells[0]) // 2 + len(text), np.int64), np.zeros(len(cells), np.int64)
    mark = _parse(read_only(np.frombuffer(data, np.uint8)), cells, values, list_offsets)
    if mark < 0 or (separator and mark and separator != chr(mark)):
        return None
    return pa.LargeListArray.from_arrays(list_offsets, values[: list_offsets[-1]])


@compiled
def _parse(data: Array, cells: Array, values: Array, list_offsets: Array) -> int:
    """Returns the byte between the ids, 0 if no list has several, and -1 if the text is of another kind."""
    count, mark, bracketed, bare = 0, 0, False, False
    for cell in range(len(cells) - 1):
        at, end = cells[cell], cells[cell + 1]
        if end - at >= 2 and data[at] == _OPEN and data[end - 1] == _CLOSE:
            at, end, bracketed = at + 1, end - 1, True
        elif at < end:
            bare = True
        while at < end:
            first, value = at, 0
            while at < end and _ZERO <= data[at] <= _NINE:
                value = 10 * value + (data[at] - _ZERO)
                at += 1
            if not 1 <= at - first <= _MOST_DIGITS or (data[first] == _ZERO and at - first > 1):
                return -1
            values[count] = value
            count += 1
            if at == end:
                break
            if not mark and data[at] in _MARKS:
                mark = data[at]
            if not mark or data[at] != mark:
                return -1
            at += 2 if mark == _COMMA and at + 1 < end and data[at + 1] == _SPACE else 1
            if at == end:
                return -1
        list_offsets[cell + 1] = count
    return -1 if bracketed and bare else mark
