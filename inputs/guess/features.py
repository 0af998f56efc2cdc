"""Whether a column can be a feature, and of which kind."""

from typing import NamedTuple

import numpy as np

from dinrec.inputs.guess import names, roles
from dinrec.inputs.guess.column import Column
from dinrec.inputs.guess.draft import Draft
from dinrec.inputs.guess.leaks import leak
from dinrec.inputs.guess.sample import Sample
from dinrec.inputs.guess.splits import SPLIT_WORDS

_ENOUGH_ROWS = 1000
_FEW_VALUES = 20


class Kind(NamedTuple):
    name: str
    doubt: str = ""


def kind_of(column: Column) -> Kind:
    if column.lists is not None:
        return Kind("bag")
    if column.amount or column.keys is None:
        return Kind("number")
    if column.numbers is None or column.distinct <= _FEW_VALUES or _named_like_a_code(column):
        return Kind("id")
    if _spread_like_amounts(column):
        return Kind("number", 'whole numbers that look like amounts; "id" if they are codes')
    return Kind("id", 'whole numbers that look like codes; "number" if they are amounts')


def choose_features(sample: Sample, label: Column, *owners: Column | None) -> dict[str, Kind]:
    """Each column that has no role becomes a feature, or is left out."""
    features = {}
    for column in sample.rest:
        if reason := unreadable(column) or leak(column, label, *owners) or _never_repeats(column):
            sample.leave_out(column, reason)
        else:
            sample.take(column)
            features[column.name] = kind_of(column)
    return features


def write_features(draft: Draft, features: dict[str, Kind]) -> None:
    if features:
        draft.section("features")
    for name, kind in features.items():
        draft.set(name, {"kind": kind.name}, kind.doubt)


def unreadable(column: Column) -> str | None:
    """Why no kind of feature fits the column."""
    if column.missing.all():
        return "it is empty in these rows"
    if column.dated:
        return "a point in time tells nothing about later ones"
    if column.measurements:
        if column.entries and column.entries.dated:
            return "its lists hold times, and a list must hold ids"
        return "its lists hold numbers, and a list must hold ids; a vector needs a column for each number"
    if column.complaint:
        return str(column.complaint).removeprefix(f"{column.chunk.path}: column {column.name!r}").lstrip(",: ")
    if column.numbers is not None and np.isinf(column.numbers).any() and kind_of(column).name == "number":
        return "some of its numbers are infinite"
    if split_names(column):
        return "it names each row's split"
    return None


def split_names(column: Column) -> set[str]:
    """The splits that the column's values name, if that is all they do."""
    splits = {word: split for split, words in SPLIT_WORDS.items() for word in words}
    found = {splits.get(text.lower(), "") for text in column.texts}
    return found if "train" in found and "" not in found else set()


def _never_repeats(column: Column) -> str | None:
    if column.listed or column.amount:
        return None
    many = len(column.missing) >= _ENOUGH_ROWS and kind_of(column).name == "id"
    if roles.is_counter(column) or (column.unique and (many or column.called(names.REQUESTS))):
        return "it differs in every row"
    if column.holds(names.REQUESTS) and column.distinct > _FEW_VALUES and not column.called("index"):
        return "it names a request or a session, which later rows won't share"
    return None


def _named_like_a_code(column: Column) -> bool:
    return column.holds(names.CODES) or column.called("id") or column.holds(r"c\d+")


def _spread_like_amounts(column: Column) -> bool:
    """Neighbouring amounts are about as common as each other, and large ones are rare. Codes have no such order."""
    assert column.numbers is not None
    values, counts = np.unique(column.numbers, return_counts=True)
    if values[0] < -1 or column.holds(r"i\d+"):  # Criteo's counts are I1 to I13
        return True
    # For counts that differ only by chance, this is 1 at most. The smallest amounts, such as 0, may well stand out.
    counts = counts[3:]
    roughness = np.mean(np.diff(counts) ** 2 / (counts[1:] + counts[:-1]))
    low, middle, high = np.quantile(column.numbers, [0.01, 0.5, 0.99])
    long_tailed = high - middle > 3 * (middle - low)
    bell_shaped = np.subtract(*np.quantile(column.numbers, [0.75, 0.25])) < 0.35 * (high - low)
    seldom_repeated = len(values) > len(column.numbers) / 2 and values[-1] < 1e6
    return bool(roughness < 1.5 and (long_tailed or bell_shaped or seldom_repeated))
