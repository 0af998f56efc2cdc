"""An embedding table as a safetensors file: `weight`, and for int8 a `scale` per row.

The safetensors library takes and gives whole tensors. A table may not fit in memory, so this writes the
format's header itself and streams the rows, and reads by mapping the file.
"""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

import numpy as np

from dinrec.inputs.samples import Array
from dinrec.inputs.storage.arrays import Mapped

Precision = Literal["float32", "float16", "int8"]

_CODES = {"float32": "F32", "float16": "F16", "int8": "I8"}


def write_table(path: Path, blocks: Iterable[Array], rows: int, dim: int, precision: Precision) -> None:
    size = rows * dim * np.dtype(precision).itemsize
    entries = {"weight": {"dtype": _CODES[precision], "shape": [rows, dim], "data_offsets": [0, size]}}
    if precision == "int8":
        entries["scale"] = {"dtype": "F32", "shape": [rows, 1], "data_offsets": [size, size + 4 * rows]}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        start, done = file.write(len(header).to_bytes(8, "little") + header), 0
        for block in blocks:
            if precision == "int8":
                scale = np.abs(block).max(1, keepdims=True).astype("<f4") / 127
                block = np.rint(block / np.where(scale > 0, scale, 1))
                file.seek(start + size + 4 * done)
                file.write(scale.tobytes())
                file.seek(start + done * dim)
            file.write(block.astype(precision, copy=False).data)
            done += len(block)


class MappedTable:
    def __init__(self, path: Path) -> None:
        content = Mapped(path, np.uint8).array
        start = 8 + int.from_bytes(content[:8].tobytes(), "little")
        dtypes = {code: name for name, code in _CODES.items()}
        tensors = {
            name: content[start:][slice(*entry["data_offsets"])].view(dtypes[entry["dtype"]]).reshape(entry["shape"])
            for name, entry in json.loads(content[8:start].tobytes()).items()
        }
        self._weight, self._scale = tensors["weight"], tensors.get("scale")
        self.dim: int = self._weight.shape[1]

    def __len__(self) -> int:
        return len(self._weight)

    def __getitem__(self, rows: Array) -> Array:
        """[...] -> [..., dim] in float32."""
        vectors = self._weight.take(rows, axis=0).astype(np.float32, copy=False)
        return vectors if self._scale is None else vectors * self._scale.take(rows, axis=0)
