"""A job on an event log, with the side table that lies beside it."""

from contextlib import suppress
from pathlib import PurePosixPath

import numpy as np

from dinrec.inputs.errors import UserError
from dinrec.inputs.guess import roles
from dinrec.inputs.guess.draft import Draft, Hints, chosen, undecided
from dinrec.inputs.guess.features import write_features
from dinrec.inputs.guess.profile import Column, profile
from dinrec.inputs.reading.chunk import simplified
from dinrec.inputs.reading.files import File, find, full_name

_OF_ITEMS = "(category|cate|cat|brand|genres?|department|author|seller|shop)(id)?"
_BEHAVIOURS = "behaviou?r|action|event|btag|interaction"
_DATA_SUFFIXES = {".csv", ".tsv", ".parquet", ".jsonl"}
_MOST_FIELDS = 3
_MOST_NEIGHBOURS = 20


def write_events_job(
    draft: Draft, file: File, columns: dict[str, Column], label: Column | None, named: bool, hints: Hints
) -> None:
    rest = [column for column in columns.values() if column is not label]

    def take(column: Column | None) -> Column | None:
        rest[:] = [other for other in rest if other is not column]
        return column

    user, item, time = (take(chosen(columns, getattr(hints, role), f"--{role}")) for role in ("user", "item", "time"))
    user = user or take(roles.user_of(rest) or (None if named else roles.unnamed_user(rest)))
    item = item or take(roles.item_of(rest) or (None if named or not user else roles.unnamed_item(rest)))
    time = time or take(roles.time_of(rest))
    if not (user and item):
        role = "item" if user else "user"
        raise undecided(f"which column is the {role} of this event log", f"--{role}", [c for c in rest if c.single])
    draft.set("user", user.name, "who; --user names another column")
    draft.set("item", item.name, "what; --item")
    if time:
        draft.set("time", time.name, "when; --time")
    else:
        draft.note("No column looks like a time, so the file's order counts; --time names one.")
    if label:
        draft.set("label", label.name, "its 1s make up the histories; --label")
    fields = [c for c in rest if c.identifies and (c.follows(item) or c.called(_OF_ITEMS)) and not c.follows(user)]
    rest = [column for column in rest if column not in fields]
    if side := _side_table(file, user, item, hints):
        draft.set("items", side[0], "a row per item; --items")
        fields += [column for column in side[1] if column.name not in columns]
    if fields:
        finest = sorted(fields, key=lambda column: -column.distinct)[:_MOST_FIELDS]
        draft.set("item_features", [column.name for column in fields if column in finest])
    kinds = [
        c
        for c in rest
        if c.single and 1 < c.distinct <= 20 and (c.called(_BEHAVIOURS) or (not named and c.numbers is None))
    ]
    if kinds and not label:
        draft.set("behaviour", take(kinds[0]).name, "`targets = [...]` would predict only some of its values")  # type: ignore[union-attr]
    draft.set("split", "last", "each user's last event is test, the one before valid; or two dates")
    if label:
        write_features(draft, rest, [])
    elif rest:
        # What the log says beside a positive, such as its price, would not fit the negatives, and give them away.
        draft.note(
            f"Not used: {', '.join(c.name for c in rest)}. [features] takes those that don't depend on the item."
        )


def _side_table(file: File, user: Column, item: Column, hints: Hints) -> tuple[str, list[Column]] | None:
    """The table named by --items, or else the one file in the log's folder that has a row per item."""
    if hints.items:
        return full_name(hints.items), _item_columns(find([hints.items])[0], user, item) or []
    paths = [p for p in file.system.ls(str(PurePosixPath(file.path).parent), detail=False) if p != file.path]
    paths = [path for path in sorted(paths) if _DATA_SUFFIXES.intersection(PurePosixPath(path).suffixes)]
    found = []
    for path in paths if len(paths) <= _MOST_NEIGHBOURS else []:
        with suppress(UserError):
            if described := _item_columns(File(file.system, path), user, item):
                found.append((full_name(file.system.unstrip_protocol(path)), described))
    return found[0] if len(found) == 1 else None


def _item_columns(file: File, user: Column, item: Column) -> list[Column] | None:
    columns = {simplified(name): column for name, column in profile(file)[0].items()}
    key = columns.pop(simplified(item.name), None)
    if key is None or key.keys is None or simplified(user.name) in columns or key.distinct < len(key.keys):
        return None
    if not len(np.intersect1d(key.keys, item.keys)):  # type: ignore[arg-type]
        return None
    shared = [c for c in columns.values() if c.identifies]
    return [
        column
        for column in shared
        if 1 < column.distinct <= 0.8 * len(key.keys) and not column.called("size|name|title")
    ]
