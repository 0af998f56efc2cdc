"""A job on an event log."""

import re
from contextlib import suppress

from dinrec.inputs.errors import UserError
from dinrec.inputs.guess import labels, names, roles
from dinrec.inputs.guess.column import Column
from dinrec.inputs.guess.draft import Draft
from dinrec.inputs.guess.features import Kind, choose_features, kind_of, unreadable, write_features
from dinrec.inputs.guess.hints import Hints
from dinrec.inputs.guess.items import describing_columns, find_item_table
from dinrec.inputs.guess.leaks import leak, named_like_a_reaction
from dinrec.inputs.guess.sample import Sample, undecided, way_out
from dinrec.inputs.reading.dates import Clock
from dinrec.inputs.sources.events.columns import present_keys

_MOST_BEHAVIOURS = 20
_NOT_CHOSEN = r"(?i)imp|impression|expos(e|ed|ure)|show|shown|skip(ped)?|dislike|ignored?|(no|non|not|un).?click(ed)?"
_NO_HISTORY = (
    "dinrec needs a history of each user's earlier items. It builds one from a log's user, item and time, "
    "or reads one from a column of lists (--history LIST=COLUMN). Rows with neither can't be trained on"
)


def write_events_job(draft: Draft, sample: Sample, label: Column | None, user: Column | None, hints: Hints) -> None:
    item = sample.claim(hints.item, "--item")
    time = sample.claim(hints.time, "--time")
    user = user or _find_user(sample)
    item = item or _find_item(sample)
    time = time or sample.take(roles.time_of(sample.rest, item))
    _check_roles(user, item, time)
    if label and labels.always_one(sample, label):
        sample.leave_out(label, "it is 1 in every row, so negatives are sampled instead")
        label = None
    elif not (label or hints.no_label):
        labels.ask_about_flags(sample, user, item)
    draft.set("user", user.name, "who; --user names another column")
    draft.set("item", item.name, "what; --item")
    if time:
        draft.set("time", time.name, "when; --time")
    else:
        draft.note("No column looks like a time, so the file's order counts; --time names one.")
    if label:
        draft.set("label", label.name, "its 1s make up the histories; --label")
    features = _write_item_features(draft, sample, user, item, label, hints)
    if label:
        features |= choose_features(sample, label, user, item)
    else:
        _write_behaviour(draft, sample)
        features |= _user_features(sample, user)
    if label and time:
        draft.set("split", "time", "the newest rows are valid and test, in whole slates; or two dates")
    else:
        draft.set("split", "last", "each user's last event is test, the one before valid; or two dates")
    write_features(draft, features)


def _find_user(sample: Sample) -> Column:
    found = roles.users_among(sample.rest) if sample.has_names else roles.unnamed_user(sample.rest)
    if len(found) != 1:
        candidates = found or [column for column in sample.rest if column.single and not column.binary]
        raise undecided("which column is the user of this event log", "--user", candidates, _NO_HISTORY)
    user = found[0]
    if sample.whole and user.distinct > 0.95 * sample.rows:
        raise UserError(
            f"{sample.path}: nearly every {user.name} has only one row ({user.distinct:,} in {sample.rows:,} rows), so "
            f"there are no histories to learn from. Use more of the log, or name the user with --user. {_NO_HISTORY}"
        )
    sample.take(user)
    return user


def _find_item(sample: Sample) -> Column:
    found = roles.items_among(sample.rest) if sample.has_names else roles.unnamed_item(sample.rest)
    if len(found) != 1:
        candidates = found or [column for column in sample.rest if column.single]
        raise undecided("which column is the item of this event log", "--item", candidates)
    sample.take(found[0])
    return found[0]


def _check_roles(user: Column, item: Column, time: Column | None) -> None:
    """As `prepare` will, so that a job that is printed can be read."""
    for column, flag in ((user, "--user"), (item, "--item")):
        with way_out(f"{flag} names another column"):
            present_keys(column.chunk, column.name)
    if time is None:
        return
    # Whether the day comes first may show only in later rows, so either order will do here.
    with suppress(UserError):
        Clock(time.name, False, list)(time.chunk)
        return
    with way_out(f"Mend the row, name another column with --time, or go by file order with --ignore {time.name!r}"):
        Clock(time.name, None, lambda: [time.chunk])(time.chunk)


def _write_item_features(
    draft: Draft, sample: Sample, user: Column, item: Column, label: Column | None, hints: Hints
) -> dict[str, Kind]:
    """Returns the kinds that the job must state, since an item's features are ids unless it says otherwise."""
    fields = [column for column in sample.rest if _describes_item(column, user, item, label)]
    for column in fields:
        sample.take(column)
    if table := find_item_table(draft, sample, user, item, hints):
        draft.set("items", table.path, "a row per item; --items")
        fields += describing_columns(table.sample, sample, item)
        sample.reasons |= {f"{name} of `items`": reason for name, reason in table.sample.reasons.items()}
    if fields:
        draft.set("item_features", [column.name for column in fields])
    # Genres such as Action|Comedy stay one id, which makes them a field of history events.
    kinds = {column.name: kind_of(column) for column in fields if not (column.listed and column.identifies)}
    return {name: kind for name, kind in kinds.items() if kind.name != "id"}


def _describes_item(column: Column, user: Column, item: Column, label: Column | None) -> bool:
    if unreadable(column) or (label and leak(column, label, item)):
        return False
    if column.follows(user):
        # If it follows both, it would give sampled negatives away as the user's.
        return not label and column.follows(item)
    return column.follows(item) or (column.identifies and column.called(names.OF_ITEMS) and not column.called("user"))


def _write_behaviour(draft: Draft, sample: Sample) -> None:
    for column in sample.rest:
        named = column.called(names.BEHAVIOURS) or (not sample.has_names and column.numbers is None)
        if named and column.single and 1 < column.distinct <= _MOST_BEHAVIOURS:
            sample.take(column)
            chosen = [text for text in column.texts if not re.fullmatch(_NOT_CHOSEN, text)]
            if 0 < len(chosen) < len(column.texts):
                draft.set("behaviour", column.name)
                draft.set("targets", chosen, "the others say that an item was only shown, or was turned down")
            else:
                draft.set("behaviour", column.name, "`targets = [...]` would predict only some of its values")
            return


def _user_features(sample: Sample, user: Column) -> dict[str, Kind]:
    """A sampled negative copies its positive's context, so only what describes the user is sure to fit both."""
    features = {}
    for column in sample.rest:
        if reason := unreadable(column):
            sample.leave_out(column, reason)
        elif column.holds(names.USERS[0]) and column.missing.any():
            sample.leave_out(
                column, f"it is empty in {column.missing.mean():.0%} of these rows, so it can't be the user"
            )
        elif named_like_a_reaction(column):
            sample.leave_out(column, "it is known only after the event, and every event counts as a positive")
        elif column.follows(user) and column.distinct < user.distinct:
            sample.take(column)
            features[column.name] = kind_of(column)
        else:
            sample.leave_out(column, "sampled negatives would copy it; add it to [features] if it fits any item")
    return features
