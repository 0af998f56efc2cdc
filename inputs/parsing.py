"""A chunk of rows as samples whose ids are not yet table rows."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from dinrec.inputs.config import Schema
from dinrec.inputs.prefetch import ahead
from dinrec.inputs.reading import columns
from dinrec.inputs.reading.chunk import Chunk
from dinrec.inputs.reading.columns import Ids
from dinrec.inputs.reading.files import File, InMemory
from dinrec.inputs.reading.stream import read
from dinrec.inputs.samples import Array, Lists, Samples, offsets_of


class Parsed(NamedTuple):
    samples: Samples
    """Its ids index `keys`, and its numbers are as the file has them."""
    keys: dict[str, Array]
    """Each feature's distinct keys (or hash buckets), sorted."""
    unhashed: dict[str, Array]
    """The hashed features' distinct keys, sorted."""


def parse_files(files: Sequence[File | InMemory], schema: Schema, *, labelled: bool = True) -> Iterator[Parsed]:
    """Read and check impression rows. Those that are only to be scored need no label, weight or group."""
    assert schema.data
    wanted = [*schema.features, *(column for history in schema.histories.values() for column in history.columns)]
    if labelled:
        wanted += filter(None, (schema.data.label, schema.data.weight, schema.data.group))
    return ahead(partial(parse_chunk, schema, labelled), read(files, list(dict.fromkeys(wanted)), schema.data))


def parse_keyed(samples: Samples, schema: Schema) -> Parsed:
    """For samples without histories, whose ids and bags hold keys."""

    def factorized(keys: Array) -> Ids:
        distinct, codes = np.unique(keys, return_inverse=True)
        return Ids(distinct, codes.astype(np.int32))

    found = {name: [factorized(next(samples.lookups(name))[0])] for name in (*samples.ids, *samples.bags)}
    ids = {name: found[name][0].codes for name in samples.ids}
    bags = {name: Lists(bag.offsets, {name: found[name][0].codes}) for name, bag in samples.bags.items()}
    return _unified(replace(samples, ids=ids, bags=bags), found, schema)


def parse_chunk(schema: Schema, labelled: bool, chunk: Chunk) -> Parsed:
    assert schema.data
    count, data = len(chunk.rows), schema.data
    found: dict[str, list[Ids]] = {name: [] for name in schema.named("id", "bag")}

    def coded(feature: str, ids: Ids) -> Array:
        found[feature].append(ids)
        return ids.codes

    bags = {}
    for name in schema.named("bag"):
        ids, lengths = columns.id_lists(chunk, name)
        bags[name] = Lists(offsets_of(lengths), {name: coded(name, ids)})
    histories = {}
    for name, history in schema.histories.items():
        lists = {
            column: columns.id_lists(chunk, column, history.max_length, feature)
            for column, feature in history.columns.items()
        }
        lengths = _common_lengths(chunk, {column: lengths for column, (_, lengths) in lists.items()})
        values = {feature: coded(feature, lists[column][0]) for column, feature in history.columns.items()}
        histories[name] = Lists(offsets_of(np.minimum(lengths, history.max_length)), values)
    samples = Samples(
        ids={name: coded(name, columns.ids(chunk, name)) for name in schema.named("id")},
        bags=bags,
        histories=histories,
        numbers=np.column_stack([np.empty((count, 0)), *(columns.numbers(chunk, n) for n in schema.named("number"))]),
        label=columns.labels(chunk, data.label) if labelled else np.zeros(count, np.float32),
        weight=columns.weights(chunk, data.weight) if labelled and data.weight else np.ones(count, np.float32),
        group=columns.ids(chunk, data.group).each() if labelled and data.group else np.zeros(count, np.uint64),
    )
    return _unified(samples, found, schema)


def _common_lengths(chunk: Chunk, lengths: dict[str, Array]) -> Array:
    (first, expected), *others = lengths.items()
    for column, actual in others:
        if (actual != expected).any():
            row = int(np.argmax(actual != expected))
            problem = f"has {actual[row]} events but {first!r} has {expected[row]}; they must be equally long"
            raise chunk.error(column, problem, row)
    return expected


def _unified(samples: Samples, found: Mapping[str, list[Ids]], schema: Schema) -> Parsed:
    """Merge the keys of each feature's columns, and point each column's codes at the merged keys, in place."""
    parsed = Parsed(samples, {}, {})
    for name, parts in found.items():
        keys, index = np.unique(np.concatenate([ids.keys for ids in parts]), return_inverse=True)
        if buckets := schema.all_features[name].hash:
            parsed.unhashed[name] = keys
            keys, bucket = np.unique(keys % np.uint64(buckets), return_inverse=True)
            index = bucket[index]
        parsed.keys[name] = keys
        for ids, mine in zip(parts, np.split(index, np.cumsum([len(ids.keys) for ids in parts])), strict=False):
            ids.codes[:] = mine.astype(np.int32).take(ids.codes)
    return parsed
