"""Tables for which no choice of roles gives a job. Each gets a message that says what to do instead."""

import re

import numpy as np

from dinrec.inputs.errors import UserError
from dinrec.inputs.guess import names, roles
from dinrec.inputs.guess.column import Column
from dinrec.inputs.guess.sample import Sample, listing, way_out
from dinrec.inputs.reading import columns
from dinrec.inputs.samples import Array

_ONE_NUMBER = r"[-+$€£¥]?\s?(\d{1,3}([.,]\d{3})+|\d+)([.,]\d+)?\s?[%$€£¥]?"


def check_cells(sample: Sample) -> None:
    """That the columns were told apart, and that no numbers are about to be taken for ids or lists."""
    if len(sample.header) == 1 and not sample.rest[0].records:
        raise UserError(
            f"{sample.path}: only one column was found. If there are more, say what stands between them, "
            "as in --separator ' '"
        )
    for column in sample.rest:
        if (
            column.numbers is None
            and column.amount_by_name
            and not column.called(names.HISTORIES, "views|likes")
            and _mostly_numbers(column)
        ):
            with way_out(f"To go on without the column, pass --ignore {column.name!r}"):
                columns.floats(column.chunk, column.name)


def refuse_slates(sample: Sample) -> None:
    """For a table with no label. Its labels may be within its lists."""
    lists = [column for column in sample.rest if column.listed]
    shown = [column for column in lists if "like a slate" in str(column.complaint) or column.called(names.SLATES)]
    shown += [a for a in lists for b in lists if a is not b and (_picks_from(b, a) or _labels_each(b, a))]
    if shown:
        raise UserError(
            f"{sample.path}: {shown[0].name!r} looks like a slate, the items that were shown together. Give each shown "
            "item a row of its own, with a label of 0 or 1, as `explode` does in pandas, Polars and Spark. "
            "If the rows do have a label, name it with --label"
        )


def refuse_nested_events(sample: Sample) -> None:
    """For a table with neither a label nor an item."""
    nested = [column for column in sample.rest if column.listed and not column.called(names.TAGS)]
    may_be_labelled = any(column.binary and column.distinct > 1 for column in sample.rest)
    if any(column.records for column in nested) or (nested and not may_be_labelled):
        raise UserError(
            f"{sample.path}: has lists in {listing(nested)}, but no label of 0s and 1s, and no item. If they are each "
            "user's events, give every event a row of its own, with its user, item and time, as `explode` does in "
            "pandas, Polars and Spark. Otherwise name a column with --label or --item"
        )


def refuse_lookup_table(sample: Sample) -> None:
    """For a table with no label, whose user and item no flag names."""
    users, items = roles.users_among(sample.rest), roles.items_among(sample.rest)
    if items and items[0].unique and not (users and (users[0].holds(names.USERS[0]) or roles.time_of(sample.rest))):
        raise UserError(
            f"{sample.path}: has a row per {items[0].name}, so it seems to describe items. Run `init` on the log, "
            "and pass this file as --items. If it is the log, name its columns with --user and --item"
        )
    if users and users[0].unique and not items and not any(column.listed for column in sample.rest):
        raise UserError(
            f"{sample.path}: has a row per {users[0].name}, so it seems to describe users. Join it to the log, and "
            "run `init` on that. If it is the log, name its columns with --user and --item"
        )


def refuse_unread_history(sample: Sample) -> None:
    """For a table with no history that can be read. The reader's complaint about one is then the cause."""
    for column in sample.rest:
        if column.called(names.HISTORIES) and column.texts and not column.dated and column.numbers is None:
            with way_out(f"To go on without the column, pass --ignore {column.name!r}"):
                if column.complaint:
                    raise column.complaint
                columns.id_lists(column.chunk, column.name)


def _mostly_numbers(column: Column) -> bool:
    """Such as prices with a currency sign, with a stray word, or with a comma that could mean either."""
    alike = sum(bool(re.fullmatch(_ONE_NUMBER, text)) for text in column.texts)
    return alike > 0.8 * len(column.texts) and (column.distinct > 20 or column.listed)


def _picks_from(picked: Column, shown: Column) -> bool:
    """Whether nearly every row has a few ids in `picked`, all of them from its list in `shown`."""
    if picked.lists is None or shown.lists is None or shown.called(names.HISTORIES):
        return False
    few, many = picked.lists[1], shown.lists[1]
    if (few > 0).mean() < 0.9 or few.sum() > many.sum() / 2:
        return False
    return bool(np.isin(_by_row(*picked.lists), _by_row(*shown.lists)).all())


def _labels_each(labels: Column, shown: Column) -> bool:
    if labels.lists is None or shown.lists is None or not labels.called("labels?", *names.LABELS, "clicks"):
        return False
    return bool(labels.entries and labels.entries.binary) and np.array_equal(labels.lists[1], shown.lists[1])


def _by_row(keys: Array, lengths: Array) -> Array:
    """A number for each pair of a row and an id."""
    rows = np.repeat(np.arange(len(lengths), dtype=np.uint64), lengths)
    return keys * np.uint64(2 * len(lengths) + 1) + rows
