"""JSON Lines: an object per line."""

import io
import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.json

from dinrec.inputs.errors import UserError
from dinrec.inputs.reading.chunk import MAX_ROW_BYTES
from dinrec.inputs.samples import Array

_SAMPLE = 100


class JsonLinesReader:
    """Arrow parses a block with the types of its first rows. If later ones differ, every value is taken as text."""

    def __init__(self, stream: IO[bytes], path: str, wanted: Sequence[str], first_line: int) -> None:
        self._path, blocks = path, self._read_blocks(stream, first_line)
        first = next(blocks)
        self._blocks = chain([first], blocks)
        self.names = list(dict.fromkeys(key for row in self._objects(*first, limit=_SAMPLE) for key in row))
        if not set(wanted) <= set(self.names):
            self.names = list(dict.fromkeys(key for row in self._objects(*first) for key in row))

    def batches(self, columns: Sequence[str]) -> Iterator[tuple[pa.RecordBatch, Array]]:
        for texts, lines in self._blocks:
            rows = self._typed(texts, lines, columns)
            yield (self._as_text(texts, lines, columns) if rows is None else rows), lines

    def _read_blocks(self, stream: IO[bytes], line: int) -> Iterator[tuple[list[bytes], Array]]:
        while block := stream.read(MAX_ROW_BYTES):
            texts = (block + stream.readline(MAX_ROW_BYTES)).removeprefix(b"\xef\xbb\xbf").splitlines()
            if len(texts[-1]) > MAX_ROW_BYTES:
                problem = f"is over the limit of {MAX_ROW_BYTES >> 20} MiB"
                raise UserError(f"{self._path}: line {line + len(texts) - 1} {problem}")
            if filled := list(filter(bytes.strip, texts)):
                yield filled, line + np.flatnonzero(np.fromiter(map(len, map(bytes.strip, texts)), int))
            line += len(texts)

    def _objects(self, texts: list[bytes], lines: Array, limit: int | None = None, **how: Any) -> list[dict[str, Any]]:
        objects = []
        for text, line in islice(zip(texts, lines, strict=True), limit):
            try:
                objects.append(json.loads(text, **how))
            except (ValueError, RecursionError) as error:
                raise UserError(
                    f"{self._path}: line {line} is not valid JSON, which each line must be: {error}"
                ) from error
            if not isinstance(objects[-1], dict):
                raise UserError(f"{self._path}: line {line} is not a JSON object; JSON Lines has one on each line")
        return objects

    def _typed(self, texts: list[bytes], lines: Array, columns: Sequence[str]) -> pa.RecordBatch | None:
        sample = self._objects(texts, lines, _SAMPLE)
        with suppress(pa.ArrowException, OverflowError):
            schema = pa.schema({name: pa.array([row.get(name) for row in sample]).type for name in columns})
            table = pyarrow.json.read_json(
                io.BytesIO(b"\n".join(texts)),
                pyarrow.json.ReadOptions(use_threads=False, block_size=3 * MAX_ROW_BYTES),
                pyarrow.json.ParseOptions(schema, unexpected_field_behavior="ignore"),
            )
            return table.combine_chunks().to_batches()[0] if len(table) == len(texts) else None
        return None

    def _as_text(self, texts: list[bytes], lines: Array, columns: Sequence[str]) -> pa.RecordBatch:
        rows, arrays = self._objects(texts, lines, parse_int=str, parse_float=str, parse_constant=str), {}
        for name in columns:
            values = [_without_booleans(row.get(name)) for row in rows]
            lists = any(isinstance(value, list) for value in values)
            try:
                arrays[name] = pa.array(values, pa.list_(pa.string()) if lists else pa.string())
                if lists and any(isinstance(value, str) for value in values):
                    raise pa.ArrowTypeError("some rows have a list, and others one value")
            except pa.ArrowException as error:
                place = f"column {name!r}, lines {lines[0]} to {lines[-1]}"
                raise UserError(f"{self._path}: {place}: expected values or flat lists: {error}") from error
        return pa.record_batch(arrays)


def _without_booleans(value: Any) -> Any:
    if isinstance(value, list):
        return [json.dumps(item) if isinstance(item, bool) else item for item in value]
    return json.dumps(value) if isinstance(value, bool) else value
