"""Which column is the label, the user, the item and the time."""

import numpy as np

from dinrec.inputs.guess.draft import undecided
from dinrec.inputs.guess.profile import Column

_LABELS = ("label", "clicked|click|clk|isclick", "target|y|converted|conversion|response|purchased|bought")
_USERS = (
    "user(id)?|uid",
    "(customer|visitor|member|reviewer|household|client|account)(id)?",
    "(session|device|cookie)(id)?",
)
_ITEMS = (
    "(item|product|movie|article|song|track|video|book|news|goods|content)(id)?|iid|sku|asin|isbn",
    "(ad|adgroup|creative|offer|listing|business|game|app|artist)(id)?",
)
_TIMES = "time.*|.*stamp|ts|date.*|.*date|created|when|day"
_NOT_AN_ID = "age|gender|name|type|category|cat|cate|level|count|city|country|title|price|brand|segment"


def label_of(columns: list[Column], *, required: bool) -> Column | None:
    """A column of 0s and 1s needs a label's name, unless it is the only one and there must be a label."""
    binary = [column for column in columns if column.binary]
    for pattern in _LABELS:
        if len(named := [column for column in binary if column.called(pattern)]) == 1:
            return named[0]
        if named:
            raise undecided("which column is the label", "--label", named)
    if required and len(binary) != 1:
        raise undecided("which column is the label, of 0s and 1s", "--label", binary)
    return binary[0] if required else None


def user_of(columns: list[Column]) -> Column | None:
    return _by_name([column for column in columns if column.missing.mean() < 0.01], _USERS)


def item_of(columns: list[Column]) -> Column | None:
    return _by_name(columns, _ITEMS)


def time_of(columns: list[Column]) -> Column | None:
    """Of several, the finest: events of one day would otherwise have no order."""
    times = [c for c in columns if not c.missing.any() and (c.dated or (c.numbers is not None and c.called(_TIMES)))]
    times = [c for c in times if c.dated or not c.called("dwell|watch|play|spent|duration|stay|read")]
    return max(times, key=lambda c: (c.dated and c.distinct > len(c.missing) / 20, c.distinct), default=None)


def unnamed_user(columns: list[Column]) -> Column | None:
    """Logs are often kept in order of user, which shows as long runs."""

    def runs(column: Column) -> int:
        assert column.keys is not None
        return 1 + int(np.count_nonzero(np.diff(column.keys)))

    grouped = [c for c in columns if c.single and runs(c) == c.distinct and 1 < c.distinct < len(c.missing) / 2]
    return grouped[0] if len(grouped) == 1 else None


def unnamed_item(columns: list[Column]) -> Column | None:
    return max((column for column in columns if column.single), key=lambda column: column.distinct, default=None)


def _by_name(columns: list[Column], patterns: tuple[str, ...]) -> Column | None:
    ids = [c for c in columns if c.keys is not None and c.lists is None and not c.called(_NOT_AN_ID)]
    for pattern in patterns:
        if named := [column for column in ids if column.called(pattern)]:
            return max(named, key=lambda column: column.distinct)
    return None
