"""Parsed fields as samples, whose ids are not yet table rows."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dinrec.inputs.config import Schema
from dinrec.inputs.fields.kinds import KINDS, BagField, Field, HistoryField, IdField, NumberField
from dinrec.inputs.reading.chunk import Chunk
from dinrec.inputs.reading.columns import Ids
from dinrec.inputs.samples import Array, Lists, Samples


class Parsed(NamedTuple):
    samples: Samples
    """Its ids index `keys`, and its numbers are as the file has them."""
    keys: dict[str, Array]
    """Each feature's distinct keys (or hash buckets), sorted."""
    unhashed: dict[str, Array]
    """The hashed features' distinct keys, sorted."""

    def with_columns(self, **columns: object) -> "Parsed":
        """With these attributes of its samples set."""
        return self._replace(samples=replace(self.samples, **columns))  # type: ignore[arg-type]


def parse_fields(chunk: Chunk, features: Iterable[str], schema: Schema) -> dict[str, Field]:
    return {name: KINDS[schema.all_features[name].kind].parse(chunk, name) for name in features}


def gather(count: int, fields: Mapping[str, Field], histories: Mapping[str, HistoryField], schema: Schema) -> Parsed:
    """`count` unlabelled samples, which take over the fields' arrays. A number that has no field is missing."""
    ids, bags, numbers = {}, {}, np.full((count, len(schema.named("number"))), np.nan)
    columns: dict[str, list[Ids]] = defaultdict(list)
    for name in schema.all_features:
        match fields.get(name):
            case IdField(column):
                ids[name] = column.codes
                columns[name].append(column)
            case BagField(column, offsets):
                bags[name] = Lists(offsets, {name: column.codes})
                columns[name].append(column)
            case NumberField(values):
                numbers[:, schema.named("number").index(name)] = values
    lists = {}
    for name, history in histories.items():
        lists[name] = Lists(history.offsets, {feature: column.codes for feature, column in history.events.items()})
        for feature, column in history.events.items():
            columns[feature].append(column)
    parsed = Parsed(replace(Samples.unlabelled(ids, bags, numbers), histories=lists), {}, {})
    for name, parts in columns.items():
        _merge_keys(name, parts, schema.all_features[name].hash, parsed)
    return parsed


def _merge_keys(feature: str, columns: list[Ids], buckets: int | None, parsed: Parsed) -> None:
    """Give `parsed` the keys of all the feature's columns, and point each column's codes at those, in place."""
    keys, index = np.unique(np.concatenate([column.keys for column in columns]), return_inverse=True)
    if buckets:
        parsed.unhashed[feature] = keys
        keys, bucket = np.unique(keys % np.uint64(buckets), return_inverse=True)
        index = bucket[index]
    parsed.keys[feature] = keys
    first = 0
    for column in columns:
        merged = index[first : first + len(column.keys)].astype(np.int32)
        column.codes[:] = merged.take(column.codes)
        first += len(column.keys)
