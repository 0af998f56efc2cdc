"""Reading impression rows."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from dinrec.inputs.config import HistoryConfig, Schema
from dinrec.inputs.fields.kinds import HistoryField
from dinrec.inputs.fields.parsing import Parsed, gather, parse_fields
from dinrec.inputs.reading import columns
from dinrec.inputs.reading.chunk import Chunk
from dinrec.inputs.reading.stream import read
from dinrec.inputs.samples import Array, offsets_of
from dinrec.inputs.sources.source import Files
from dinrec.inputs.system.prefetch import prefetched


def parse_files(files: Files, schema: Schema, *, labelled: bool = True) -> Iterator[Parsed]:
    """Rows that are only to be scored need no label, weight or group."""
    assert schema.data
    wanted = [*schema.features, *(column for history in schema.histories.values() for column in history.columns)]
    if labelled:
        wanted += filter(None, (schema.data.label, schema.data.weight, schema.data.group))
    return prefetched(partial(parse_chunk, schema, labelled), read(files, list(dict.fromkeys(wanted)), schema.data))


def parse_chunk(schema: Schema, labelled: bool, chunk: Chunk) -> Parsed:
    """Each row has its own copy of its histories."""
    assert schema.data
    histories = {name: _parse_history(chunk, history) for name, history in schema.histories.items()}
    parsed = gather(len(chunk.rows), parse_fields(chunk, schema.features, schema), histories, schema)
    if not labelled:
        return parsed
    outcomes = {"label": columns.labels(chunk, schema.data.label)}
    if schema.data.weight:
        outcomes["weight"] = columns.weights(chunk, schema.data.weight)
    if schema.data.group:
        outcomes["group"] = columns.ids(chunk, schema.data.group).each()
    return parsed.with_columns(**outcomes)


def _parse_history(chunk: Chunk, history: HistoryConfig) -> HistoryField:
    events, lengths = {}, {}
    for column, feature in history.columns.items():
        events[feature], lengths[column] = columns.id_lists(chunk, column, history.max_length, feature)
    kept = np.minimum(_common_lengths(chunk, lengths), history.max_length)
    return HistoryField(events, offsets_of(kept))


def _common_lengths(chunk: Chunk, lengths: dict[str, Array]) -> Array:
    (first, expected), *others = lengths.items()
    for column, actual in others:
        if (actual != expected).any():
            row = int(np.argmax(actual != expected))
            problem = f"has {actual[row]} events but {first!r} has {expected[row]}; they must be equally long"
            raise chunk.error(column, problem, row)
    return expected
