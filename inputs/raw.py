"""A sample's ids as its files spell them, for showing to people."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from dinrec.inputs.config import AGE, Schema
from dinrec.inputs.encoding import Encoding
from dinrec.inputs.errors import UserError
from dinrec.inputs.keys import NULL_KEY
from dinrec.inputs.reading import columns
from dinrec.inputs.reading.files import File, InMemory, find
from dinrec.inputs.reading.stream import read
from dinrec.inputs.samples import Samples
from dinrec.inputs.vocabulary import UNSEEN

Raw = dict[str, Any]
"""`candidate` maps features to ids, and `histories` has a list of such maps for each history."""


def row_of(chunks: Iterable[Samples], row: int) -> Samples:
    first = 0
    for chunk in chunks:
        if 0 <= row - first < len(chunk):
            return chunk.take(np.array([row - first]))
        first += len(chunk)
    raise UserError(f"--row {row}: there are {first:,} rows, counted from 0")


def raw_from_row(files: Sequence[File | InMemory], schema: Schema, row: int) -> Raw:
    """For an impression row, which must be there."""
    linked = list(dict.fromkeys(field for name in schema.histories for field in schema.fields(name)))
    lists = [column for history in schema.histories.values() for column in history.columns]
    for chunk in read(files, list(dict.fromkeys([*linked, *lists])), schema.source):
        if row < len(chunk.rows):
            break
        row -= len(chunk.rows)
    histories = {}
    for name, history in schema.histories.items():
        cells = [columns.split(chunk, column, feature)[0][row] for column, feature in history.columns.items()]
        fields = [(cell.as_py() or [])[-history.max_length :] for cell in cells]
        events = zip(*fields, strict=True)
        histories[name] = [dict(zip(schema.fields(name), map(_shown, ids), strict=True)) for ids in events]
    return {"candidate": {name: _shown(chunk.rows[name][row].as_py()) for name in linked}, "histories": histories}


def raw_from_log(samples: Sequence[Samples], schema: Schema, encoding: Encoding) -> list[Raw]:
    """For single samples of an event log. A run keeps only keys, so ids are sought in the log's files."""
    names = {}
    for field in schema.fields("events"):
        rows = np.unique(np.concatenate([ids for sample in samples for ids, _ in sample.lookups(field)]))
        names[field] = _names(field, rows.tolist(), schema, encoding)
    return [
        {
            "candidate": {field: known[sample.ids[field][0]] for field, known in names.items()},
            "histories": {
                "events": [
                    {field: names[field][row] for field, row in zip(names, rows, strict=True)}
                    for rows in zip(*sample.histories["events"].values.values(), strict=True)
                ]
            },
        }
        for sample in samples
    ]


def _names(field: str, rows: list[int], schema: Schema, encoding: Encoding) -> dict[int, Any]:
    assert schema.events
    vocabulary, events = encoding.vocabularies[field], schema.events
    if field == AGE:
        return {row: f"{2 ** ((row - 1) / 2) - 1:.3g}+" if row else None for row in rows}
    names: dict[int, Any] = {row: f"(row {row})" if vocabulary.hashed or row != UNSEEN else "(unseen)" for row in rows}
    sought = {} if vocabulary.hashed else {int(vocabulary.key_of(row)): row for row in rows if row != UNSEEN}
    if NULL_KEY in sought:
        names[sought.pop(int(NULL_KEY))] = None
    for paths in filter(None, (events.items, events.path)):
        with suppress(UserError):  # the files may be gone, or not have this column
            for chunk in read(find(paths), [events.item, field], events) if sought else []:
                keys = columns.ids(chunk, field).each()
                hits = np.flatnonzero(np.isin(keys, np.array(list(sought), np.uint64)))
                for key, first in zip(*np.unique(keys[hits], return_index=True), strict=True):
                    names[sought.pop(int(key))] = _shown(chunk.rows[field][hits[first]].as_py())
                if not sought:
                    break
    return names


def _shown(value: Any) -> Any:
    """As JSON can hold it."""
    if isinstance(value, float):
        return int(value) if value.is_integer() else None
    return value if value is None or isinstance(value, int | str) else str(value)
