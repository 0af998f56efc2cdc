"""Features as columns of keys, the form in which DuckDB moves them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dinrec.inputs.config import AGE, Schema
from dinrec.inputs.fields.keys import NULL_KEY
from dinrec.inputs.fields.kinds import BagField, Field, IdField
from dinrec.inputs.fields.parsing import Parsed, gather, parse_fields
from dinrec.inputs.reading import columns, spelling
from dinrec.inputs.reading.chunk import Chunk
from dinrec.inputs.reading.ids import CodedIds
from dinrec.inputs.samples import Array, Lists, Samples, offsets_of


def item_features(schema: Schema) -> list[str]:
    assert schema.events
    return list(dict.fromkeys([schema.events.item, *schema.events.item_features]))


def context_features(schema: Schema) -> list[str]:
    """The user's and the moment's features, which a target shares with its negatives."""
    assert schema.events
    return [name for name in schema.all_features if name not in (*item_features(schema), schema.events.behaviour, AGE)]


def column_of(feature: str, schema: Schema) -> str:
    """Users' names never enter a query."""
    return f"feature_{list(schema.all_features).index(feature)}"


def present_keys(chunk: Chunk, column: str) -> Array:
    """The keys of users or items. Events without one would all be taken for the same user's, or the same item."""
    keys, values = columns.ids(chunk, column).each(), columns.plain(chunk, column)
    present = keys != NULL_KEY
    if chunk.lines is not None and columns.is_text(values) and not pc.all(pc.ascii_is_decimal(values)).as_py():
        present &= ~spelling.is_missing(values).to_numpy(zero_copy_only=False)
    columns.require(chunk, column, present, "every event needs one (remove such rows, or name another column)")
    return keys


def keyed_columns(chunk: Chunk, features: Sequence[str], schema: Schema) -> dict[str, pa.Array]:
    return {column_of(name, schema): field.to_arrow() for name, field in parse_fields(chunk, features, schema).items()}


def keyed_samples(table: pa.RecordBatch, features: Sequence[str], schema: Schema) -> Samples:
    """Samples with these features alone, as keys. The other numbers are NaN."""
    arrays, count = {name: table[column_of(name, schema)] for name in features}, len(table)
    numbers = np.full((count, len(schema.named("number"))), np.nan)
    for i, name in enumerate(schema.named("number")):
        if name in arrays:
            numbers[:, i] = arrays[name].to_numpy(zero_copy_only=False)
    ids = {n: arrays[n].fill_null(pa.scalar(NULL_KEY)).to_numpy() for n in schema.named("id") if n in arrays}
    bags = {
        n: Lists(
            offsets_of(pc.list_value_length(arrays[n]).fill_null(0).to_numpy()), {n: arrays[n].flatten().to_numpy()}
        )
        for n in schema.named("bag")
        if n in arrays
    }
    return replace(Samples.unlabelled(ids, bags, numbers), label=np.ones(count, np.float32))


def parse_keyed(samples: Samples, schema: Schema) -> Parsed:
    """For samples without histories, whose ids and bags hold keys."""
    fields: dict[str, Field] = {name: IdField(_factorized(keys)) for name, keys in samples.ids.items()}
    fields |= {name: BagField(_factorized(bag.values[name]), bag.offsets) for name, bag in samples.bags.items()}
    parsed = gather(len(samples), fields, {}, schema)
    return parsed._replace(samples=replace(samples, ids=parsed.samples.ids, bags=parsed.samples.bags))


def _factorized(keys: Array) -> CodedIds:
    distinct, codes = np.unique(keys, return_inverse=True)
    return CodedIds(distinct, codes.astype(np.int32))
