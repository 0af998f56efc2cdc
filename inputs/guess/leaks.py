"""Columns that are known only after the click. A sample can miss a rare reaction, so names count as well."""

import numpy as np

from dinrec.inputs.checks.evidence import auc_alone, surprise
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
        if any(separates(values, clicked) for values in _views(column)):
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
    return surprise(chosen[departs].sum(), departs.sum(), chosen.mean()) > _SURPRISE


def _views(column: Column) -> list[Array]:
    """The column as ids, and as numbers if it can be."""
    assert column.codes is not None
    ids = np.unique(column.codes, return_inverse=True)[1]
    if column.numbers is None:
        return [ids]
    sizes = np.full(len(ids), -np.inf)
    sizes[~column.missing] = column.numbers
    return [ids, sizes]


def separates(values: Array, clicked: Array) -> bool:
    enough = min(clicked.sum(), (~clicked).sum()) >= _FEWEST_OF_A_CLASS
    return bool(enough) and auc_alone(values, clicked) >= _SEPARATING_AUC
