"""Each kind of feature, from a column of raw values to keys or numbers. Files and requests both come through here."""

from dataclasses import dataclass
from typing import Self

import pyarrow as pa

from dinrec.inputs.reading import columns
from dinrec.inputs.reading.chunk import Chunk
from dinrec.inputs.reading.ids import Ids
from dinrec.inputs.samples import Array, Lists, offsets_of, ranges


@dataclass(frozen=True)
class IdField:
    ids: Ids

    @classmethod
    def parse(cls, chunk: Chunk, column: str) -> Self:
        return cls(columns.ids(chunk, column))

    def take(self, rows: Array) -> "IdField":
        return IdField(self.ids.take(rows))

    def to_arrow(self) -> pa.Array:
        return pa.array(self.ids.each())


@dataclass(frozen=True)
class BagField:
    ids: Ids
    """Of all rows, end to end."""
    offsets: Array

    @classmethod
    def parse(cls, chunk: Chunk, column: str) -> Self:
        ids, lengths = columns.id_lists(chunk, column)
        return cls(ids, offsets_of(lengths))

    def take(self, rows: Array) -> "BagField":
        starts, lengths = Lists(self.offsets, {}).spans(rows)
        return BagField(self.ids.take(ranges(starts, lengths)), offsets_of(lengths))

    def to_arrow(self) -> pa.Array:
        return pa.LargeListArray.from_arrays(self.offsets, self.ids.each())


@dataclass(frozen=True)
class NumberField:
    values: Array
    """NaN where one is missing."""

    @classmethod
    def parse(cls, chunk: Chunk, column: str) -> Self:
        return cls(columns.numbers(chunk, column))

    def take(self, rows: Array) -> "NumberField":
        return NumberField(self.values[rows])

    def to_arrow(self) -> pa.Array:
        return pa.array(self.values, from_pandas=True)


@dataclass(frozen=True)
class HistoryField:
    events: dict[str, Ids]
    """Each feature's ids, of all requests end to end."""
    offsets: Array

    def take(self, rows: Array) -> "HistoryField":
        starts, lengths = Lists(self.offsets, {}).spans(rows)
        positions = ranges(starts, lengths)
        return HistoryField({name: ids.take(positions) for name, ids in self.events.items()}, offsets_of(lengths))


Field = IdField | BagField | NumberField
KINDS: dict[str, type[Field]] = {"id": IdField, "bag": BagField, "number": NumberField}
