"""Features that give the label away, as those do that are filled in after the click."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from math import log

import numpy as np

from dinrec.inputs.checks.evidence import GIVEAWAY_AUC, auc_alone, surprise
from dinrec.inputs.checks.findings import Finding
from dinrec.inputs.checks.hindsight import targets_in_histories
from dinrec.inputs.checks.values import finest_field, holds, stored_features, values_of, variation_within
from dinrec.inputs.config import Schema
from dinrec.inputs.reading.chunk import simplified
from dinrec.inputs.samples import Array, Lists, Samples
from dinrec.inputs.storage.split import CHUNK_ROWS

_ROWS_SCANNED, _ROWS_PER_LABEL, _ROWS_FOR_CONTEXT = 32 * CHUNK_ROWS, 4000, 20_000
_LEAST_PER_LABEL = 15
_CHANCE = 1e-6
_SETTLED, _NEARLY_SETTLED = 0.02, 0.15
"""Values of `variation_within`."""
_NAMED_LIKE_A_USER = re.compile("(u|user|customer|member|visitor)(id)?")
_REMEDY = "Remove it from the job, unless it is known before the item is shown."

_Reader = Callable[[Array | slice], Array]
"""Gives one value for each of these rows."""


def leaking_features(train: Samples, schema: Schema) -> Iterator[Finding]:
    """For shuffled rows with labels of their own."""
    scanned = train.label[:_ROWS_SCANNED] == 1
    rows = np.sort(np.concatenate([np.flatnonzero(side)[:_ROWS_PER_LABEL] for side in (scanned, ~scanned)]))
    label = scanned[rows]
    if min(label.sum(), (~label).sum()) < _LEAST_PER_LABEL:
        return
    columns = {name: values_of(name, train, schema, rows) for name in stored_features(train, schema)}
    own_ids = _own_ids(train, schema, rows, columns)
    for name, values in columns.items():
        evidence = _gives_away(partial(values_of, name, train, schema), values, label, train)
        if not evidence and name in train.bags:
            values = _has_telling_id(train.bags[name].take(rows), name, label)
            evidence = _separates(values, label)
        if evidence and not any(_explains(ids, values, label) for ids in own_ids):
            yield Finding("leak", name, f"features.{name}: {name!r} gives the label away: {evidence}. {_REMEDY}")
    # If the label follows from the user's or the item's id, so does what a history of earlier clicks holds.
    if all(variation_within(label, ids) > _NEARLY_SETTLED for ids in own_ids):
        yield from targets_in_histories(train, schema, rows)
        yield from _telling_lengths(train, schema, rows, label)


def item_columns_as_context(train: Samples, schema: Schema) -> Iterator[Finding]:
    """For the shuffled targets of a log without labels, whose negatives copy their context."""
    rows = slice(0, _ROWS_FOR_CONTEXT)
    items, users = train.pointers["item"][rows], train.group[rows]
    for name in stored_features(train, schema):
        values = values_of(name, train, schema, rows)
        variation = variation_within(values, items)
        # A user's own attribute may well go with the items that such users choose, as a country does with its shops.
        if variation <= _SETTLED or (variation <= _NEARLY_SETTLED and variation_within(values, users) > variation):
            message = (
                f"features.{name}: {name!r} gives the label away: the item settles {1 - variation:.0%} of its "
                "variation, and a sampled negative gets the value of its positive. Name it in events.item_features."
            )
            yield Finding("leak", name, message)


def _telling_lengths(train: Samples, schema: Schema, rows: Array, label: Array) -> Iterator[Finding]:
    for name, history in schema.histories.items():
        column, read = next(iter(history.columns)), partial(_lengths, train, name)
        if evidence := _gives_away(read, read(rows), label, train):
            message = f"histories.{name}: the length of {column!r} gives the label away: {evidence}. {_REMEDY}"
            yield Finding("leak", column, message)


def _lengths(samples: Samples, history: str, rows: Array | slice) -> Array:
    _, lengths = samples.histories[history].spans(samples.owner[rows])
    return lengths.astype(np.float32)


def _has_telling_id(bags: Lists, name: str, label: Array) -> Array:
    """Whether each bag holds the one id that tells the labels apart best."""
    distinct, codes = np.unique(bags.values[name], return_inverse=True)
    if not len(distinct):
        return np.zeros(len(label), bool)
    votes = np.where(label, 1 / label.sum(), -1 / (~label).sum())
    best = np.abs(np.bincount(codes, np.repeat(votes, bags.lengths))).argmax()
    return holds(bags, name, np.full(len(label), distinct[best]))


def _gives_away(read: _Reader, values: Array, label: Array, train: Samples) -> str | None:
    """The evidence, if any. `values` and `label` are a sample's, and `read` gives the column for other rows."""
    return _only_with_positives(read, values[~label], train) or _separates(values, label)


def _only_with_positives(read: _Reader, of_negatives: Array, train: Samples) -> str | None:
    """Negatives have a blank, such as 0 or null or both, and whatever else there is comes with a positive."""
    distinct, counts = np.unique(of_negatives, return_counts=True)
    commonest = np.argsort(-counts)[:3]
    blanks = commonest[counts[commonest] >= 0.05 * len(of_negatives)]
    if counts[blanks].sum() < 0.98 * len(of_negatives):
        return None
    # A rare value may be missing from the sample's negatives by chance, so all the scanned rows decide.
    label, pieces = train.label[:_ROWS_SCANNED], []
    for start in range(0, len(label), CHUNK_ROWS):
        values = read(slice(start, start + CHUNK_ROWS))
        pieces.append(np.logical_and.reduce([values != blank for blank in distinct[blanks]]))
    filled = np.concatenate(pieces)
    count, positives, rate = int(filled.sum()), int(label[filled].sum()), float(label.mean())
    negatives = count - positives
    if not count or positives < 0.95 * count or positives * (1 - rate) < 20 * negatives * rate:
        return None
    if surprise(positives, count, rate) < -log(_CHANCE):
        return None
    return f"it is filled in for {positives:,} rows of label 1 and {negatives:,} of label 0, among {len(label):,}"


def _separates(values: Array, label: Array) -> str | None:
    auc = auc_alone(values, label)
    return f"alone it has an AUC of {auc:.3f} on {len(label):,} training rows" if auc >= GIVEAWAY_AUC else None


def _own_ids(train: Samples, schema: Schema, rows: Array, columns: dict[str, Array]) -> list[Array]:
    """The ids of the user and of the item. Impression rows don't say which these are, so it may be several."""
    if schema.events:
        return [train.group[rows], train.pointers["item"][rows]]
    assert schema.data
    names = {finest_field(train, schema, history, rows) for history in schema.histories}
    label, least = train.label[rows] == 1, 40 if schema.data.group else 10
    for name in schema.named("id"):
        counts = [np.unique(columns[name][side], return_counts=True)[1] for side in (label, ~label)]
        # What is filled in after the click has few values, or one that most negatives share.
        many_values = sum(map(len, counts)) >= least and all(n.max() < 0.3 * n.sum() for n in counts)
        if many_values or _NAMED_LIKE_A_USER.fullmatch(simplified(name)):
            names.add(name)
    return [columns[name] for name in names] + [train.group[rows]] * bool(schema.data.group)


def _explains(ids: Array, values: Array, label: Array) -> bool:
    """Whether the feature is this id, or one of its attributes and says no more of the label than the id does."""
    if ids is values:
        return True
    if variation_within(values, ids) > _SETTLED:
        return False
    return not _separates(values, label) or variation_within(label, ids) <= _NEARLY_SETTLED
