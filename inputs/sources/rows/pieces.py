"""Rows on their way to the store: files of a few megabytes, in the order of the data."""

import json
from pathlib import Path

import numpy as np
import xxhash
from pydantic import BaseModel

from dinrec.inputs.fields.moments import Moments
from dinrec.inputs.fields.parsing import Parsed
from dinrec.inputs.samples import Array, Samples
from dinrec.inputs.storage.arrays import Mapped
from dinrec.inputs.storage.flat import flatten, unflatten

_ALIGNMENT = 8


class Edge(BaseModel):
    """The run of rows with equal histories at one end of a piece. It may go on in the next piece."""

    rows: int
    histories: str | None
    """Their hash; None if they are empty or not to be shared."""


class Piece(BaseModel):
    """Its ids are codes of a dictionary, and each run of rows with equal histories has them once."""

    file: str
    task: int
    dictionary: str
    rows: int
    has_weight: bool
    moments: Moments
    first: Edge
    last: Edge


def edge_of(parsed: Parsed, request: int, shared: bool) -> Edge:
    """By keys, since the next piece may have other codes."""
    samples, digest, events = parsed.samples, xxhash.xxh3_128(), 0
    for history in samples.histories.values():
        start, stop = history.offsets[request : request + 2]
        events += stop - start
        digest.update(f"{stop - start},".encode())
        for feature, codes in history.values.items():
            digest.update(parsed.keys[feature][codes[start:stop]].tobytes())
    rows = np.searchsorted(samples.owner, request, side="right") - np.searchsorted(samples.owner, request)
    return Edge(rows=int(rows), histories=digest.hexdigest() if shared and events else None)


def rows_carried(pieces: list[Piece]) -> list[int]:
    """For each piece, how many rows right before it have the histories that it begins with."""
    carried, run, histories = [], 0, None
    for piece in pieces:
        carried.append(run if histories and histories == piece.first.histories else 0)
        is_one_run = piece.first.rows == piece.rows
        run, histories = piece.last.rows + carried[-1] * is_one_run, piece.last.histories
    return carried


def write_piece(samples: Samples, path: Path) -> None:
    """The length of a header, the header with each array's name, type and place, and the arrays."""
    arrays, layout, size = flatten(samples), [], 0
    for name, array in arrays.items():
        layout.append((name, array.dtype.str, size, size + array.nbytes))
        size += array.nbytes + -array.nbytes % _ALIGNMENT
    header = json.dumps(layout).encode()
    header += b" " * (-len(header) % _ALIGNMENT)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for array in arrays.values():
            file.write(np.ascontiguousarray(array).data)
            file.write(bytes(-array.nbytes % _ALIGNMENT))


def read_piece(path: Path) -> Samples:
    """Mapped, and so read only."""
    content: Array = Mapped(path, np.uint8).array
    start = 8 + int.from_bytes(content[:8].tobytes(), "little")
    layout, data = json.loads(content[8:start].tobytes()), content[start:]
    return unflatten({tuple(name): data[first:end].view(dtype) for name, dtype, first, end in layout})
