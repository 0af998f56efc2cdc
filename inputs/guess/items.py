"""The table with a row per item, which --items names or which lies beside the log."""

from pathlib import PurePosixPath
from typing import NamedTuple

import numpy as np

from dinrec.inputs.errors import UserError
from dinrec.inputs.guess import names
from dinrec.inputs.guess.column import Column
from dinrec.inputs.guess.draft import Draft
from dinrec.inputs.guess.features import unreadable
from dinrec.inputs.guess.hints import Hints
from dinrec.inputs.guess.sample import Sample
from dinrec.inputs.guess.splits import address
from dinrec.inputs.reading.chunk import simplified
from dinrec.inputs.reading.files import File, find, full_name

_SUFFIXES = {".csv", ".tsv", ".parquet", ".jsonl", ".item"}
_MOST_NEIGHBOURS = 20


class ItemTable(NamedTuple):
    path: str
    sample: Sample


def find_item_table(draft: Draft, log: Sample, user: Column, item: Column, hints: Hints) -> ItemTable | None:
    options = log.options.model_copy(update={"columns": None})
    if hints.items:
        table = Sample(find([hints.items]), options)
        if not _column(table, item):
            raise UserError(
                f"--items: {table.path} needs a header with the log's column {item.name!r}; "
                f"it has {', '.join(table.columns)}"
            )
        return ItemTable(full_name(hints.items), table)
    found = []
    for file in _neighbours(log):
        try:
            table = Sample([file], options)
        except UserError as error:
            draft.note(f"A file beside the log can't be read. If it describes the items, use --items. {error}")
            continue
        if _has_a_row_per_item(table, user, item):
            found.append(ItemTable(address(file), table))
    if len(found) > 1:
        draft.note(f"Several files describe the items; choose with --items: {', '.join(each.path for each in found)}")
    return found[0] if len(found) == 1 else None


def describing_columns(table: Sample, log: Sample, item: Column) -> list[Column]:
    """The table's columns that can be features. The others are left out."""
    table.take(_column(table, item))
    in_log = set(map(simplified, log.columns))
    for column in table.rest:
        if simplified(column.name) in in_log:
            table.leave_out(column, "the log has a column of that name")
        elif reason := _unfit(column, table.rows):
            table.leave_out(column, reason)
    return table.rest


def _unfit(column: Column, items: int) -> str | None:
    if reason := unreadable(column):
        return reason
    if column.distinct == 1:
        return "it is the same for every item"
    if column.numbers is not None and column.called(names.REACTIONS, "ctr|clicks|views|pageviews|shows?|sales"):
        return "it may sum up the very events that are to be predicted"
    if column.holds("name|title|description|url"):
        return "it is free text"
    if column.identifies and not column.listed and column.distinct > 0.8 * items:
        return "it differs for nearly every item, so it adds nothing to the item's id"
    return None


def _neighbours(log: Sample) -> list[File]:
    first, own = log.files[0], {file.path for file in log.files}
    if first.member or "http" in first.system.protocol:
        return []
    paths = sorted(first.system.ls(str(PurePosixPath(first.path).parent), detail=False))
    suffixes = _SUFFIXES | {PurePosixPath(first.path).suffix}
    paths = [path for path in paths if path not in own and suffixes.intersection(PurePosixPath(path).suffixes)]
    return [File(first.system, path) for path in paths] if len(paths) <= _MOST_NEIGHBOURS else []


def _column(table: Sample, like: Column) -> Column | None:
    return next((c for name, c in table.columns.items() if simplified(name) == simplified(like.name)), None)


def _has_a_row_per_item(table: Sample, user: Column, item: Column) -> bool:
    key = _column(table, item)
    if key is None or key.keys is None or item.keys is None or _column(table, user):
        return False
    return key.unique and len(np.intersect1d(key.keys, item.keys)) > 0
