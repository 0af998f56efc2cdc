"""A sample's ids as its files spell them, for showing to people."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from dinrec.inputs.config import AGE, Schema
from dinrec.inputs.errors import UserError
from dinrec.inputs.fields.encoding import Encoding
from dinrec.inputs.fields.keys import NULL_KEY
from dinrec.inputs.fields.vocabulary import UNSEEN
from dinrec.inputs.reading import columns
from dinrec.inputs.reading.files import find
from dinrec.inputs.reading.stream import read
from dinrec.inputs.samples import Samples
from dinrec.inputs.sources.source import RawIds, shown


def raw_ids_from_log(samples: Sequence[Samples], schema: Schema, encoding: Encoding) -> list[RawIds]:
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
                    names[sought.pop(int(key))] = shown(chunk.rows[field][hits[first]].as_py())
                if not sought:
                    break
    return names
