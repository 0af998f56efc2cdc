"""Parsed fields as samples, whose ids are not yet table rows."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dinrec.inputs.config import Schema
from dinrec.inputs.fields.kinds import KINDS, BagField, Field, HistoryField, IdField, NumberField
from dinrec.inputs.reading.chunk import Chunk
from dinrec.inputs.reading.ids import Ids
from dinrec.inputs.samples import Array, Lists, Samples


class Parsed(NamedTuple):
    samples: Samples
    """Its ids index `keys`, and its numbers are as the file has them."""
    keys: dict[str, Array]
    """Each feature's distinct keys (or hash buckets)."""
    unhashed: dict[str, Array]
    """The hashed features' distinct keys."""

    def with_columns(self, **columns: object) -> "Parsed":
        """With these attributes of its samples set."""
        return self._replace(samples=replace(self.samples, **columns))  # type: ignore[arg-type]


def parse_fields(chunk: Chunk, features: Iterable[str], schema: Schema) -> dict[str, Field]:
    return {name: KINDS[schema.all_features[name].kind].parse(chunk, name) for name in features}


class Numbered(NamedTuple):
    """One feature's columns as codes, and as in `Parsed` the keys that those index."""

    codes: list[Array]
    keys: Array
    unhashed: Array | None


Numbering = Callable[[str, Sequence[Ids]], Numbered]


def gather(
    count: int,
    fields: Mapping[str, Field],
    histories: Mapping[str, HistoryField],
    schema: Schema,
    number: Numbering | None = None,
) -> Parsed:
    """`count` unlabelled samples. A number that has no field is missing. By default the keys come sorted."""
    columns: dict[str, list[Ids]] = defaultdict(list)
    for name, field in fields.items():
        if not isinstance(field, NumberField):
            columns[name].append(field.ids)
    for history in histories.values():
        for name, events in history.events.items():
            columns[name].append(events)
    numbered = {
        name: number(name, parts) if number else _sorted_keys(parts, schema.all_features[name].hash)
        for name, parts in columns.items()
    }
    # Each feature's columns are taken back in the order in which they were collected.
    codes = {name: iter(each.codes) for name, each in numbered.items()}
    ids, bags, numbers = {}, {}, np.full((count, len(schema.named("number"))), np.nan)
    for name in schema.all_features:
        match fields.get(name):
            case IdField():
                ids[name] = next(codes[name])
            case BagField(_, offsets):
                bags[name] = Lists(offsets, {name: next(codes[name])})
            case NumberField(values):
                numbers[:, schema.named("number").index(name)] = values
    lists = {
        name: Lists(history.offsets, {feature: next(codes[feature]) for feature in history.events})
        for name, history in histories.items()
    }
    return Parsed(
        replace(Samples.unlabelled(ids, bags, numbers), histories=lists),
        {name: each.keys for name, each in numbered.items()},
        {name: each.unhashed for name, each in numbered.items() if each.unhashed is not None},
    )


def _sorted_keys(columns: Sequence[Ids], buckets: int | None) -> Numbered:
    coded = [column.coded() for column in columns]
    keys, index = np.unique(np.concatenate([column.keys for column in coded]), return_inverse=True)
    unhashed = keys if buckets else None
    if buckets:
        keys, bucket = np.unique(keys % np.uint64(buckets), return_inverse=True)
        index = bucket[index]
    ends = np.cumsum([len(column.keys) for column in coded])
    merged = np.split(index.astype(np.int32), ends[:-1])
    return Numbered([own.take(column.codes) for own, column in zip(merged, coded, strict=True)], keys, unhashed)
