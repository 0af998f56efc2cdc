"""Reading impression rows."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from dinrec.inputs.config import HistoryConfig, Schema
from dinrec.inputs.fields.kinds import Field, HistoryField
from dinrec.inputs.fields.parsing import Numbering, Parsed, gather, parse_fields
from dinrec.inputs.reading import columns
from dinrec.inputs.reading.chunk import Chunk
from dinrec.inputs.reading.stream import read
from dinrec.inputs.samples import Array, offsets_of
from dinrec.inputs.sources.source import Files
from dinrec.inputs.system.prefetch import prefetched


class RowFields(NamedTuple):
    """A chunk of rows, each with its own copy of its histories."""

    rows: int
    fields: dict[str, Field]
    histories: dict[str, HistoryField]
    outcomes: dict[str, Array]
    """The label, the weight and the group, where they were read."""

    def with_weight(self) -> "RowFields":
        """Without the rows of weight zero."""
        if "weight" not in self.outcomes or self.outcomes["weight"].all():
            return self
        kept = np.flatnonzero(self.outcomes["weight"])
        return RowFields(
            len(kept),
            {name: field.take(kept) for name, field in self.fields.items()},
            {name: history.take(kept) for name, history in self.histories.items()},
            {name: values[kept] for name, values in self.outcomes.items()},
        )

    def gather(self, schema: Schema, number: Numbering | None = None) -> Parsed:
        return gather(self.rows, self.fields, self.histories, schema, number).with_columns(**self.outcomes)


def columns_of(schema: Schema, *, labelled: bool) -> list[str]:
    """Rows that are only to be scored need no label, weight or group."""
    assert schema.data
    wanted = [*schema.features, *(column for history in schema.histories.values() for column in history.columns)]
    if labelled:
        wanted += filter(None, (schema.data.label, schema.data.weight, schema.data.group))
    return list(dict.fromkeys(wanted))


def parse_files(files: Files, schema: Schema, *, labelled: bool = True) -> Iterator[Parsed]:
    chunks = read(files, columns_of(schema, labelled=labelled), schema.source)
    return prefetched(lambda chunk: parse_rows(chunk, schema, labelled=labelled).gather(schema), chunks)


def parse_rows(chunk: Chunk, schema: Schema, *, labelled: bool) -> RowFields:
    assert schema.data
    histories = {name: _parse_history(chunk, history) for name, history in schema.histories.items()}
    fields, outcomes = parse_fields(chunk, schema.features, schema), {}
    if labelled:
        outcomes["label"] = columns.labels(chunk, schema.data.label)
    if labelled and schema.data.weight:
        outcomes["weight"] = columns.weights(chunk, schema.data.weight)
    if labelled and schema.data.group:
        outcomes["group"] = columns.ids(chunk, schema.data.group).each()
    return RowFields(len(chunk.rows), fields, histories, outcomes)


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
