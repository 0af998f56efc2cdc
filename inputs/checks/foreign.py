"""Histories whose ids aren't those of their feature, so that no event could match a candidate."""

from collections.abc import Iterator
from math import sqrt

import numpy as np

from dinrec.inputs.checks.findings import Finding
from dinrec.inputs.checks.values import list_hashes
from dinrec.inputs.config import Schema
from dinrec.inputs.fields.encoding import Encoding
from dinrec.inputs.fields.keys import NULL_KEY
from dinrec.inputs.fields.parsing import Parsed
from dinrec.inputs.fields.vocabulary import UNSEEN, Vocabulary
from dinrec.inputs.samples import Array, Lists, Samples

_CANDIDATES, _CANDIDATES_TO_COMPARE, _EVENTS, _EVENTS_PER_CHUNK = 1 << 20, 20_000, 50_000, 1000
_LEAST_LISTS = 20
_REMEDY = "Write both columns' ids alike, or pair the list with the feature that it belongs to."


def foreign_in_training(train: Samples, schema: Schema, encoding: Encoding) -> Iterator[Finding]:
    """`train` is shuffled, so its first rows are a fair sample."""
    for name, history in schema.histories.items():
        lists = train.histories[name]
        lists = lists.between(0, max(1000, int(np.searchsorted(lists.offsets, _EVENTS))))
        for column, feature in history.columns.items():
            evidence = _no_shared_ids(train, lists, feature, encoding.vocabularies[feature])
            if evidence := evidence or _fits_another(train, lists, feature, schema, encoding):
                message = f"data.train: the history {column!r} doesn't hold ids of {feature!r}: {evidence}. {_REMEDY}"
                yield Finding("foreign_ids", column, message)


def foreign_to_model(parsed: Parsed, schema: Schema, place: str, encoding: Encoding) -> Iterator[Finding]:
    """For one chunk of rows that aren't trained on. Where the candidates are new too, the rows are merely cold."""
    for name, history in schema.histories.items():
        lists = parsed.samples.histories[name]
        for column, feature in history.columns.items():
            keys = parsed.keys[feature]
            events = encoding.knows(feature, keys[_some_distinct(lists.values[feature])])
            if len(events) < 2 or events.mean() > 0.05:
                continue
            candidates = encoding.knows(feature, keys[_some_distinct(parsed.samples.ids[feature])])
            if len(candidates) > 1 and candidates.mean() >= 0.5 and _different(lists, feature) >= _LEAST_LISTS:
                message = (
                    f"{place}: the history {column!r} doesn't hold ids of {feature!r}: training saw {events.sum():,} "
                    f"of {len(events):,} of its ids, but {candidates.mean():.0%} of the candidates. "
                    "Write its ids as the training rows do."
                )
                yield Finding("foreign_ids", column, message)


def _no_shared_ids(train: Samples, lists: Lists, feature: str, vocabulary: Vocabulary) -> str | None:
    """In a large catalogue, few rows may share no id by chance. Then the candidates don't repeat each other either."""
    candidates = train.ids[feature][:_CANDIDATES]
    is_candidate, is_event = (_marks(rows, vocabulary) for rows in (candidates, lists.values[feature]))
    distinct, events = np.count_nonzero(is_candidate), np.count_nonzero(is_event)
    shared = np.count_nonzero(is_candidate & is_event)
    collisions = events * distinct / len(vocabulary) if vocabulary.hashed else 0
    tolerated = 0.002 * min(distinct, events) + collisions + 3 * sqrt(collisions)
    if min(distinct, events) < 2 or shared > tolerated or tolerated > 0.25 * min(distinct, events):
        return None
    repeated = 1 - distinct / np.count_nonzero(is_candidate[candidates])
    if _different(lists, feature) * repeated < _LEAST_LISTS:
        return None
    return f"{shared:,} of {events:,} of its ids are among the {distinct:,} of the candidates"


def _fits_another(train: Samples, lists: Lists, feature: str, schema: Schema, encoding: Encoding) -> str | None:
    """Ids that are counted from 0 overlap whatever they stand for, but fit their own feature far better."""
    assert schema.data

    def distinct(rows: Array) -> Array:
        return np.unique(rows[rows != UNSEEN])

    def likeness(name: str) -> float:
        candidates = distinct(train.ids[name][:_CANDIDATES_TO_COMPARE])
        _, as_theirs = encoding.vocabularies[feature].rows_in(encoding.vocabularies[name], events)
        shared = int(np.isin(as_theirs, candidates).sum())
        return shared / max(len(candidates) + len(events) - shared, 1)

    comparable = [name for name in encoding.open_features if name in train.ids and name != schema.data.group]
    if feature not in comparable or len(comparable) < 2:
        return None
    events = distinct(lists.values[feature][:_EVENTS])
    if len(events) < 4 or (own := likeness(feature)) > 0.2 or len(distinct(train.ids[feature][:1000])) < 2:
        return None
    best, other = max((likeness(name), name) for name in comparable)
    if best < max(0.7, 4 * own) or _different(lists, feature) < _LEAST_LISTS:
        return None
    return f"the two have {own:.0%} of their ids in common, while it has {best:.0%} in common with {other!r}"


def _marks(rows: Array, vocabulary: Vocabulary) -> Array:
    """Which table rows occur, but for those of null and of rare ids, which any two columns may share."""
    marks = np.zeros(len(vocabulary), bool)
    marks[rows] = True
    if not vocabulary.hashed:
        marks[[UNSEEN, *vocabulary.rows(np.array([NULL_KEY]))]] = False
    return marks


def _some_distinct(codes: Array) -> Array:
    return np.unique(codes[:: 1 + len(codes) // _EVENTS_PER_CHUNK])


def _different(lists: Lists, feature: str) -> int:
    """How many different lists there are. Rows that share one are a single piece of evidence."""
    return len(np.unique(list_hashes(lists, feature)))
