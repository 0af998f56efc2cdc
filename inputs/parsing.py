"""A chunk of impression rows as samples whose ids are not yet table rows."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dinrec.inputs import columns
from dinrec.inputs.config import Schema
from dinrec.inputs.files import Chunk, File, read
from dinrec.inputs.keys import factorize
from dinrec.inputs.prefetch import ahead
from dinrec.inputs.samples import Array, Lists, Samples, offsets_of


class Parsed(NamedTuple):
    samples: Samples
    """Its ids index `keys`, and its numbers are as the file has them."""
    keys: dict[str, Array]
    """Each feature's distinct keys (or hash buckets), sorted."""


def parse_files(files: Sequence[File], schema: Schema, *, labelled: bool = True) -> Iterator[Parsed]:
    """Read and check the files. Rows that are only to be scored need no label, weight or group."""
    wanted = [
        *schema.features,
        *(column for history in schema.histories.values() for column in history.columns),
    ]
    if labelled:
        wanted += filter(None, (schema.data.label, schema.data.weight, schema.data.group))
    return ahead(partial(_parse, schema, labelled), read(files, list(dict.fromkeys(wanted))))


def _parse(schema: Schema, labelled: bool, chunk: Chunk) -> Parsed:
    count, data = len(chunk.rows), schema.data
    found: dict[str, list[tuple[Array, Array]]] = {name: [] for name in schema.named("id", "bag")}

    def coded(feature: str, ids: pa.Array) -> Array:
        keys, codes = factorize(ids)
        buckets = schema.features[feature].hash
        found[feature].append((keys % np.uint64(buckets) if buckets else keys, codes := codes.copy()))
        return codes

    bags = {}
    for name in schema.named("bag"):
        ids, lengths = columns.id_lists(chunk, name)
        bags[name] = Lists(offsets_of(lengths), {name: coded(name, ids)})
    histories = {}
    for name, history in schema.histories.items():
        lists = {column: columns.id_lists(chunk, column, history.max_length) for column in history.columns}
        lengths = _common_lengths(chunk, {column: lengths for column, (_, lengths) in lists.items()})
        values = {feature: coded(feature, lists[column][0]) for column, feature in history.columns.items()}
        histories[name] = Lists(offsets_of(np.minimum(lengths, history.max_length)), values)
    group = np.zeros(count, np.uint64)
    if labelled and data.group:
        group = np.take(*factorize(columns.ids(chunk, data.group)))
    samples = Samples(
        ids={name: coded(name, columns.ids(chunk, name)) for name in schema.named("id")},
        bags=bags,
        histories=histories,
        numbers=np.column_stack([np.empty((count, 0)), *(columns.numbers(chunk, n) for n in schema.named("number"))]),
        label=columns.labels(chunk, data.label) if labelled else np.zeros(count, np.float32),
        weight=columns.weights(chunk, data.weight) if labelled and data.weight else np.ones(count, np.float32),
        group=group,
    )
    return Parsed(samples, {name: _unify(parts) for name, parts in found.items()})


def _common_lengths(chunk: Chunk, lengths: dict[str, Array]) -> Array:
    (first, expected), *others = lengths.items()
    for column, actual in others:
        if (actual != expected).any():
            row = int(np.argmax(actual != expected))
            problem = f"has {actual[row]} events but {first!r} has {expected[row]}; they must be equally long"
            raise chunk.error(column, problem, row)
    return expected


def _unify(parts: list[tuple[Array, Array]]) -> Array:
    """Merge the keys of a feature's columns, and point each column's codes at the merged keys, in place."""
    merged, index = np.unique(np.concatenate([keys for keys, _ in parts]), return_inverse=True)
    start = 0
    for keys, codes in parts:
        codes[:] = index[start : start + len(keys)].astype(np.int32).take(codes)
        start += len(keys)
    return merged
