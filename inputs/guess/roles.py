"""Which column is the user, the item and the time."""

from collections.abc import Sequence

import numpy as np

from dinrec.inputs.guess import names
from dinrec.inputs.guess.column import Column
from dinrec.inputs.guess.leaks import named_like_a_reaction


def users_among(columns: Sequence[Column]) -> list[Column]:
    return _by_name([column for column in columns if column.missing.mean() < 0.01], names.USERS)


def items_among(columns: Sequence[Column]) -> list[Column]:
    return _by_name(columns, names.ITEMS)


def time_of(columns: Sequence[Column], item: Column | None = None) -> Column | None:
    """Of several, the finest: events of one day would otherwise have no order. Gaps don't rule a column out."""

    def merit(column: Column) -> tuple[bool, ...]:
        readable = column.dated or column.numbers is not None
        fine = column.dated and column.distinct > len(column.missing) / 20
        return readable, bool(column.missing.mean() < 0.05), fine

    times = [column for column in columns if _could_be_time(column) and not (column.qualified and column.follows(item))]
    return max(times, key=lambda column: (merit(column), column.distinct), default=None)


def unnamed_user(columns: Sequence[Column]) -> list[Column]:
    """Logs are often kept in order of user, which shows as long runs."""

    def runs(column: Column) -> int:
        assert column.keys is not None
        return 1 + int(np.count_nonzero(np.diff(column.keys)))

    return [
        column
        for column in columns
        if column.single and not column.binary and 1 < runs(column) == column.distinct < len(column.missing) / 2
    ]


def unnamed_item(columns: Sequence[Column]) -> list[Column]:
    """The finest ids, and those that rival them without describing them."""
    ids = [column for column in columns if column.single and not column.binary and not is_counter(column)]
    ids.sort(key=lambda column: -column.distinct)
    return [c for c in ids if c is ids[0] or (c.distinct > ids[0].distinct / 2 and not c.follows(ids[0]))]


def is_counter(column: Column) -> bool:
    """Whether it numbers the rows."""
    return column.unique and column.numbers is not None and bool((np.diff(column.numbers) == 1).all())


def _could_be_time(column: Column) -> bool:
    if column.listed or column.missing.all() or column.called("birth.*|dob|signup|register.*|release.*|publish.*"):
        return False
    if column.dated:
        return True
    if not column.holds(names.TIMES) or (named_like_a_reaction(column) and not column.called("click")):
        return False
    # A stray word among the times is an error to report, and no reason to fall back on the file's order.
    with_digits = sum(any(map(str.isdigit, text)) for text in column.texts)
    return column.numbers is not None or with_digits > len(column.texts) / 2


def _by_name(columns: Sequence[Column], patterns: tuple[str, ...]) -> list[Column]:
    """Those with the surest name, finest first. More than one means that the names don't settle it."""
    ids = [c for c in columns if c.keys is not None and not c.listed and not (c.qualified and _is_attribute(c))]
    for rank, pattern in enumerate(patterns):
        named = [column for column in ids if column.holds(pattern) and not (rank and _has_placeholder(column))]
        named = [column for column in named if not column.qualified] or named
        named.sort(key=lambda column: -column.distinct)
        if named:
            return [named[0], *(column for column in named[1:] if not column.follows(named[0]))]
    return []


def _is_attribute(column: Column) -> bool:
    return column.binary or column.amount or column.called("is|has|per")


def _has_placeholder(column: Column) -> bool:
    """One of many ids fills half the rows, as where unknown devices share an id. Or there are only a few kinds."""
    assert column.keys is not None
    counts = np.unique(column.keys, return_counts=True)[1]
    kinds = len(counts) <= 10 and not column.called(".*id")
    return kinds or (len(counts) > 10 and counts.max() > counts.sum() / 2)
