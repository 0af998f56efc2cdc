"""Histories that were written after the click, and so hold the clicked item."""

from collections.abc import Iterator

import numpy as np

from dinrec.inputs.checks.evidence import GIVEAWAY_AUC, auc
from dinrec.inputs.checks.findings import Finding
from dinrec.inputs.checks.values import finest_field, holds, list_hashes
from dinrec.inputs.config import Schema
from dinrec.inputs.samples import Array, Lists, Samples

_LEAST_SHARED = 0.1


def targets_in_histories(train: Samples, schema: Schema, rows: Array) -> Iterator[Finding]:
    label = train.label[rows] == 1
    for name, history in schema.histories.items():
        feature = finest_field(train, schema, name, rows)
        column = next(column for column, field in history.columns.items() if field == feature)
        lists = train.histories[name].take(train.owner[rows])
        for place, found in _places(lists, feature, train.ids[feature][rows], label):
            if auc(found, label) >= GIVEAWAY_AUC:
                message = (
                    f"histories.{name}: {column!r} gives the label away: the candidate is {place} in "
                    f"{found[label].mean():.0%} of the rows of label 1 and {found[~label].mean():.0%} of the others. "
                    "End each history before its row's own event."
                )
                yield Finding("leak", column, message)
                break


def _places(lists: Lists, feature: str, candidates: Array, label: Array) -> Iterator[tuple[str, Array]]:
    """Where a leak would put the candidate, and the rows that have it there."""
    ids, filled = lists.values[feature], lists.lengths > 0
    if not filled.any():
        return
    yield "its last event", filled & (ids.take(lists.offsets[1:] - 1, mode="clip") == candidates)
    yield "its first event", filled & (ids.take(lists.offsets[:-1], mode="clip") == candidates)
    # One list of all a user's clicks, joined to each of their rows, has it anywhere.
    of_positives = list_hashes(lists, feature)[label]
    if len(np.unique(of_positives)) <= (1 - _LEAST_SHARED) * len(of_positives):
        yield "among its events, which several rows share,", holds(lists, feature, candidates)
