"""Columns that are known only after the click. A sample can miss a rare reaction, so names count as well."""

import numpy as np

from dinrec.inputs.guess import names
from dinrec.inputs.guess.column import Column
from dinrec.inputs.samples import Array

_SEPARATING_AUC = 0.95
_FEWEST_OF_A_CLASS = 10
_SURPRISE = 8.0
"""The negative logarithm of the chance below which a pattern is no accident."""


def leak(column: Column, label: Column, *owners: Column | None) -> str | None:
    """Why the column can't be a feature. What is fixed for each of the `owners`, the user or the item, can be."""
    assert label.numbers is not None
    clicked = label.numbers == 1
    if column.binary and label.distinct > 1:
        if np.array_equal(column.numbers, clicked):  # type: ignore[arg-type]
            return f"it is a copy of {label.name}"
        if np.array_equal(column.numbers, ~clicked):  # type: ignore[arg-type]
            return f"it is the opposite of {label.name}"
    if any(map(column.follows, owners)):
        return None
    if column.codes is not None and label.distinct > 1:
        if _only_with(column.codes, clicked, 0.05):
            return f"it is filled in only where {label.name} is 1, so it is known only after the click"
        if _only_with(column.codes, ~clicked, 0):
            return f"it is filled in only where {label.name} is 0, so it is known only afterwards"
        if any(separates(scores, clicked) for scores in _scores(column, clicked)):
            return f"it alone gives {label.name} away"
    if named_like_a_reaction(column):
        return "its name suggests another label, or something known only after the click"
    return None


def named_like_a_reaction(column: Column) -> bool:
    if column.listed or column.called(names.EARLIER):
        return False
    if column.words[:1] == ["next"] or (column.binary and column.holds(r"(target|y|response|positive)\d*")):
        return True
    if not column.called(names.REACTIONS) or column.called("id"):
        return False
    if column.binary:
        return True
    return column.numbers is not None and (column.holds(names.REACTIONS) or column.holds(names.MEASURES))


def _only_with(codes: Array, chosen: Array, exceptions: float) -> bool:
    """Whether the other rows have one value, and only `chosen` rows depart from it, but for a share of exceptions."""
    values, counts = np.unique(codes[~chosen], return_counts=True)
    departs = codes != values[counts.argmax()]
    if counts.sum() < _FEWEST_OF_A_CLASS or departs[~chosen].mean() > exceptions * departs[chosen].mean():
        return False
    share, usual = chosen[departs].mean() if departs.any() else 0, chosen.mean()
    # The divergence of the two shares bounds the chance of an accident.
    divergence = sum(p * np.log(p / q) for p, q in ((share, usual), (1 - share, 1 - usual)) if p)
    return bool(departs.sum() * divergence > _SURPRISE)


def _scores(column: Column, clicked: Array) -> list[Array]:
    """What a model could make of the column alone: its size, and each value's click rate in the other half."""
    assert column.codes is not None
    codes = np.unique(column.codes, return_inverse=True)[1]
    half = np.random.default_rng(0).random(len(codes)) < 0.5
    rates = np.zeros(len(codes))
    for part in (half, ~half):
        clicks, shown = (np.bincount(codes[~part], weights[~part], len(codes)) for weights in (clicked, clicked >= 0))
        rates[part] = ((clicks + clicked.mean()) / (shown + 1))[codes[part]]
    if column.numbers is None:
        return [rates]
    sizes = np.full(len(codes), -np.inf)
    sizes[~column.missing] = column.numbers
    return [rates, sizes, -sizes]


def separates(scores: Array, clicked: Array) -> bool:
    positives, negatives = scores[clicked], np.sort(scores[~clicked])
    if min(len(positives), len(negatives)) < _FEWEST_OF_A_CLASS:
        return False
    beaten = (np.searchsorted(negatives, positives, "left") + np.searchsorted(negatives, positives, "right")) / 2
    return bool(beaten.mean() / len(negatives) >= _SEPARATING_AUC)
