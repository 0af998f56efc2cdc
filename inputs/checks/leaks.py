"""Features that give the label away, as those do that are filled in after the click."""

import re
from collections.abc import Iterator
from math import log

import numpy as np

from dinrec.inputs.checks.findings import Finding
from dinrec.inputs.checks.values import feature_values, is_number, mid_ranks, values_of, variation_within
from dinrec.inputs.config import Schema
from dinrec.inputs.reading.chunk import simplified
from dinrec.inputs.samples import Array, Samples
from dinrec.inputs.split import CHUNK_ROWS

_ROWS_SCANNED, _ROWS_PER_LABEL, _ROWS_FOR_CONTEXT = 32 * CHUNK_ROWS, 4000, 20_000
_LEAST_PER_LABEL = 15
_GIVEAWAY_AUC = 0.97
_CHANCE = 1e-6
_BINS = 32
_SETTLED, _NEARLY_SETTLED = 0.02, 0.15
"""Values of `variation_within`."""
_NAMED_LIKE_A_USER = re.compile("(u|user|customer|member|visitor)(id)?")
_REMEDY = "Remove it from [features], unless it is known before the item is shown."


def leaking_features(train: Samples, schema: Schema) -> Iterator[Finding]:
    """For shuffled rows with labels of their own."""
    scanned = train.label[:_ROWS_SCANNED] == 1
    rows = np.sort(np.concatenate([np.flatnonzero(side)[:_ROWS_PER_LABEL] for side in (scanned, ~scanned)]))
    label = scanned[rows]
    if min(label.sum(), (~label).sum()) < _LEAST_PER_LABEL:
        return
    columns = dict(feature_values(train, schema, rows))
    suspects = {}
    for name, values in columns.items():
        if evidence := _only_with_positives(name, values[~label], train, schema) or _separates(values, label):
            suspects[name] = evidence
    own_ids = _own_ids(train, schema, rows, columns) if suspects else []
    for name, evidence in suspects.items():
        if not any(_explains(ids, columns[name], label) for ids in own_ids):
            yield Finding("leak", name, f"features.{name}: {name!r} gives the label away: {evidence}. {_REMEDY}")
    yield from _target_in_history(train, schema, rows)


def item_columns_as_context(train: Samples, schema: Schema) -> Iterator[Finding]:
    """For the shuffled targets of a log without labels, whose negatives copy their context."""
    rows = slice(0, _ROWS_FOR_CONTEXT)
    items, users = train.pointers["item"][rows], train.group[rows]
    for name, values in feature_values(train, schema, rows):
        variation = variation_within(values, items)
        # A user's own attribute may well go with the items that such users choose, as a country does with its shops.
        if variation <= _SETTLED or (variation <= _NEARLY_SETTLED and variation_within(values, users) > variation):
            message = (
                f"features.{name}: {name!r} gives the label away: the item settles {1 - variation:.0%} of its "
                "variation, and a sampled negative gets the value of its positive. Name it in events.item_features."
            )
            yield Finding("leak", name, message)


def _only_with_positives(name: str, of_negatives: Array, train: Samples, schema: Schema) -> str | None:
    """Negatives have a blank, such as 0 or null or both, and whatever else there is comes with a positive."""
    distinct, counts = np.unique(of_negatives, return_counts=True)
    commonest = np.argsort(-counts)[:3]
    blanks = commonest[counts[commonest] >= 0.05 * len(of_negatives)]
    if counts[blanks].sum() < 0.98 * len(of_negatives):
        return None
    # A rare value may be missing from the sample's negatives by chance, so all the scanned rows decide.
    label, pieces = train.label[:_ROWS_SCANNED], []
    for start in range(0, len(label), CHUNK_ROWS):
        values = values_of(name, train, schema, slice(start, start + CHUNK_ROWS))
        pieces.append(np.logical_and.reduce([values != blank for blank in distinct[blanks]]))
    filled = np.concatenate(pieces)
    count, positives, rate = int(filled.sum()), int(label[filled].sum()), float(label.mean())
    negatives = count - positives
    if not count or positives < 0.95 * count or positives * (1 - rate) < 20 * negatives * rate:
        return None
    # Chernoff's bound on the chance of so many positives among rows that were picked blindly.
    surprise = sum(n * log(n / count / share) for n, share in ((positives, rate), (negatives, 1 - rate)) if n)
    if surprise < -log(_CHANCE):
        return None
    return f"it is filled in for {positives:,} rows of label 1 and {negatives:,} of label 0, among {len(label):,}"


def _separates(values: Array, label: Array) -> str | None:
    auc = _auc(_rates_of_other_half(values, label), label)
    if is_number(values):
        auc = max(auc, 0.5 + abs(_auc(values, label) - 0.5))
    return f"alone it has an AUC of {auc:.3f} on {len(label):,} training rows" if auc >= _GIVEAWAY_AUC else None


def _rates_of_other_half(values: Array, label: Array) -> Array:
    """Each row's score is its value's label rate in the other half of the rows, so that no id is learnt by heart."""
    codes = (mid_ranks(values) * _BINS).astype(int) if is_number(values) else np.unique(values, return_inverse=True)[1]
    half = np.empty(len(label), int)
    half[np.argsort(label, kind="stable")] = np.arange(len(label)) % 2
    cells, size = 2 * codes + half, 2 * codes.max() + 2
    rates = (np.bincount(cells, label, size) + label.mean()) / (np.bincount(cells, minlength=size) + 1)
    return rates[cells ^ 1]


def _auc(scores: Array, label: Array) -> float:
    ranks = mid_ranks(scores)
    return float(0.5 + ranks[label].mean() - ranks[~label].mean())


def _own_ids(train: Samples, schema: Schema, rows: Array, columns: dict[str, Array]) -> list[Array]:
    """The ids of the user and of the item. Impression rows don't say which these are, so it may be several."""
    if schema.events:
        return [train.group[rows], train.pointers["item"][rows]]
    assert schema.data
    names = {_finest_field(schema, history, columns) for history in schema.histories}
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


def _finest_field(schema: Schema, history: str, columns: dict[str, Array]) -> str:
    return max(schema.fields(history), key=lambda name: len(np.unique(columns[name])))


def _target_in_history(train: Samples, schema: Schema, rows: Array) -> Iterator[Finding]:
    """A history that was written after the click ends with the clicked item."""
    label = train.label[rows] == 1
    for name, history in schema.histories.items():
        candidates = {feature: train.ids[feature][rows] for feature in schema.fields(name)}
        feature, lists = _finest_field(schema, name, candidates), train.histories[name]
        starts, ends = lists.offsets[rows], lists.offsets[rows + 1]
        repeats, filled = np.zeros(len(rows), bool), ends > starts
        repeats[filled] = lists.values[feature][ends[filled] - 1] == candidates[feature][filled]
        if _auc(repeats, label) >= _GIVEAWAY_AUC:
            column = next(column for column, field in history.columns.items() if field == feature)
            message = (
                f"histories.{name}: {column!r} gives the label away: its newest event is the candidate in "
                f"{repeats[label].mean():.0%} of the rows of label 1 and {repeats[~label].mean():.0%} of the others. "
                "End each history before its row's own event."
            )
            yield Finding("leak", column, message)
