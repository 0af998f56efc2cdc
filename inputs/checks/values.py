"""Stored rows as plain columns, and the statistics that several checks share."""

import numpy as np

from dinrec.inputs.config import Schema
from dinrec.inputs.fields.keys import scramble
from dinrec.inputs.samples import Array, Lists, Samples, offsets_of

MISSING = -100.0
"""Below every scaled number."""

_LEAST_EXPECTED_CHANGE = 8


def stored_features(samples: Samples, schema: Schema) -> list[str]:
    """An event log's targets don't hold their item's features."""
    stored = {*samples.ids, *samples.bags, *schema.named("number")}
    return [name for name in schema.all_features if name in stored]


def finest_field(samples: Samples, schema: Schema, history: str, rows: Array) -> str:
    """Of a history's features, the one with the most ids among the candidates."""
    return max(schema.fields(history), key=lambda name: len(np.unique(samples.ids[name][rows])))


def values_of(name: str, samples: Samples, schema: Schema, rows: Array | slice) -> Array:
    """One value per row: floats for a number, and integers for an id or a whole bag."""
    if name in samples.ids:
        return samples.ids[name][rows]
    if name in samples.bags:
        bag = samples.bags[name]
        return list_hashes(bag.between(rows.start, rows.stop) if isinstance(rows, slice) else bag.take(rows), name)
    numbers = schema.named("number")
    scaled, missing = (samples.numbers[rows, first + numbers.index(name)] for first in (0, len(numbers)))
    return np.where(missing, np.float32(MISSING), scaled)


def list_hashes(lists: Lists, feature: str) -> Array:
    """One integer for each list, whatever its order."""
    sums = offsets_of(scramble(lists.values[feature]).view(np.int64))
    return np.diff(sums[lists.offsets])


def holds(lists: Lists, feature: str, wanted: Array) -> Array:
    """Whether each list holds its `wanted` id."""
    matches = offsets_of(lists.values[feature] == np.repeat(wanted, lists.lengths))
    return np.diff(matches[lists.offsets]) > 0


def is_number(values: Array) -> bool:
    return values.dtype.kind == "f"


def mid_ranks(values: Array) -> Array:
    """From 0 to 1. Equal values share the middle of their ranks."""
    _, index, counts = np.unique(values, return_inverse=True, return_counts=True)
    return ((np.cumsum(counts) - counts / 2) / len(values))[index]


def variation_within(values: Array, ids: Array) -> float:
    """How much `values` differ between rows with the same id, as a share of how much between any rows.

    It is 0 if the id settles the value, and about 1 if it says nothing of it or too few ids repeat to tell.
    """
    order = np.argsort(ids, kind="stable")
    same = ids[order[1:]] == ids[order[:-1]]
    first, second = order[:-1][same], order[1:][same]
    compared = mid_ranks(values) if is_number(values) else values

    def change(others: Array) -> float:
        mine, theirs = compared[first], compared[others]
        return float(np.abs(mine - theirs).sum() if is_number(values) else (mine != theirs).sum())

    expected = change(np.random.default_rng(0).permutation(second))
    return change(second) / expected if expected >= _LEAST_EXPECTED_CHANGE else 1.0
