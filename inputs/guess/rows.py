"""A job on impression rows: which lists are histories, and of which feature."""

import re

import numpy as np
import pyarrow.compute as pc

from dinrec.inputs.errors import UserError
from dinrec.inputs.guess import names, roles
from dinrec.inputs.guess.column import Column
from dinrec.inputs.guess.draft import Draft
from dinrec.inputs.guess.features import Kind, choose_features, split_names, write_features
from dinrec.inputs.guess.hints import Hints
from dinrec.inputs.guess.leaks import separates
from dinrec.inputs.guess.sample import Sample, listing
from dinrec.inputs.reading.dates import parse_times

History = dict[Column, Column]
"""Lists of equal lengths, each with the feature whose ids it holds."""

_USUAL_LENGTHS = 50, 200


def pair_histories(sample: Sample, hints: Hints) -> list[History]:
    told = {sample.named(a, "--history"): sample.named(b, "--history") for a, b in hints.histories.items()}
    if complaint := next((many.complaint for many in told if many.complaint), None):
        raise complaint
    users = roles.users_among(sample.rest)[:1]
    ids = [column for column in sample.rest if column.single and not column.binary and column not in users]
    groups: dict[bytes, list[Column]] = {}
    for column in sample.rest:
        if column.lists is not None:
            groups.setdefault(column.lists[1].tobytes(), []).append(column)
    histories = []
    for group in groups.values():
        pairs = {column: told.pop(column) for column in group if column in told}
        evidence = {(many, one): _evidence(many, one) for many in group for one in ids}
        for many, one in sorted(evidence, key=evidence.__getitem__, reverse=True):
            if evidence[many, one] > 0 and many not in pairs and one not in pairs.values():
                pairs[many] = one
        lists, singles = [c for c in group if c not in pairs], [c for c in ids if c not in pairs.values()]
        if len(lists) == len(singles) == 1 and (pairs or len(groups) == 1) and _may_hold(lists[0], singles[0]):
            pairs[lists[0]] = singles[0]
        histories += [{column: pairs[column] for column in group if column in pairs}] if pairs else []
    return histories + [{many: one} for many, one in told.items()]


def write_rows_job(draft: Draft, sample: Sample, label: Column, user: Column | None, histories: list[History]) -> None:
    _refuse_mixed_splits(sample)
    for history in histories:
        if reason := _not_of_the_past(history, label):
            for many in history:
                sample.leave_out(many, reason)
    histories = [history for history in histories if sample.reasons.keys().isdisjoint(many.name for many in history)]
    if not histories:
        raise _no_history(sample)
    draft.set("label", label.name, "--label names another column")
    if user:
        draft.set("group", user.name, "for GAUC; as a feature it would mostly be learnt by heart")
    reversed_by = [_falling_times(sample, history) for history in histories]
    candidates = [one for history in histories for one in history.values()]
    for column in [*candidates, *(many for history in histories for many in history)]:
        sample.take(column)
    features = choose_features(sample, label, user, *candidates) | {one.name: Kind("id") for one in candidates}
    write_features(draft, {name: features[name] for name in sample.columns if name in features})
    for number, (history, times) in enumerate(zip(histories, reversed_by, strict=True), 1):
        draft.section(f"histories.history_{number}" if len(histories) > 1 else "histories.history")
        _write_history(draft, history, times)


def _write_history(draft: Draft, history: History, falling_times: Column | None) -> None:
    longest = max((int(many.lists[1].max()) for many in history if many.lists), default=0)
    kept = int(np.clip(longest, *_USUAL_LENGTHS))
    order = "oldest event first"
    if falling_times:
        order = f"{falling_times.name} shows that these lists are newest first"
        if longest > kept:
            raise UserError(
                f"{order}: {listing(list(history))}. dinrec keeps the last {kept} events of a list, which would be the "
                f"oldest. Reverse the lists, or pass --ignore {falling_times.name!r} if those are not their times"
            )
        order += ". Reverse them before you train DPN or lower max_length, which take the last event for the newest"
    pairs = {many.name: one.name for many, one in history.items()}
    draft.set("columns", pairs, f"{order}; --history LIST=COLUMN pairs them otherwise")
    draft.set("max_length", kept, f"the last ones are kept; the longest seen has {longest}")


def _no_history(sample: Sample) -> UserError:
    if lists := [column for column in sample.rest if column.lists is not None]:
        return UserError(f"can't tell which ids the lists in {listing(lists)} hold; say so with --history LIST=COLUMN")
    reasons = "".join(f" {name} is left out: {reason}." for name, reason in sample.reasons.items())
    return UserError(f"{sample.path}: no column can be the history.{reasons} Add a list of each user's earlier items")


def _refuse_mixed_splits(sample: Sample) -> None:
    for column in sample.rest:
        if len(split_names(column)) > 1:
            raise UserError(
                f"{sample.path}: the column {column.name!r} marks some rows as held out. Write each split to a file of "
                f"its own, or pass --ignore {column.name!r} to train on all rows"
            )


def _not_of_the_past(history: History, label: Column) -> str | None:
    """Why these lists are no history. A slate has each row's candidate, and a list of clicks each clicked one."""
    many, one = max(history.items(), key=lambda pair: pair[1].distinct)
    if many.lists is None or one.keys is None:
        return None
    keys, lengths = many.lists
    rows = np.repeat(np.arange(len(lengths)), lengths)
    inside = np.bincount(rows[keys == one.keys[rows]], minlength=len(lengths)) > 0
    if inside.all() and many.called(names.SLATES):
        return f"{many.name} lists the items that were shown together"
    if separates(inside, np.asarray(label.numbers) == 1):
        return f"{many.name} holds the row's own {one.name} just where {label.name} is 1"
    return None


def _falling_times(sample: Sample, history: History) -> Column | None:
    """A list of the events' times, if it shows that the newest comes first."""
    lists = next(iter(history)).lists
    for column in sample.rest:
        if lists is None or column.cells is None or not (column.entries and column.entries.dated):
            continue
        if not np.array_equal(pc.list_value_length(column.cells).fill_null(0).to_numpy(), lists[1]):
            continue
        rows = np.repeat(np.arange(sample.rows), lists[1])
        steps = np.diff(parse_times(column.entries.values, None, lambda: True))[np.diff(rows) == 0]
        if (steps < 0).sum() > 9 * (steps > 0).sum():
            return column
    return None


def _may_hold(many: Column, one: Column) -> bool:
    """Enough for the last list and the last column of ids to belong together."""
    return not many.called(names.TAGS) and (many.called(names.HISTORIES, "column") or _shared(many, one) > 0)


def _evidence(many: Column, one: Column) -> float:
    """That the list `many` holds ids of `one`: from their names, and from the ids that they share."""
    shared = _shared(many, one)
    similarity = shared / (len(many.listed_keys) + one.distinct - shared)
    if _stem(many) == _stem(one) != "":
        return 2 + similarity
    if shared and _stem(one) and _stem(one) in map(_singular, many.words):  # as liked_video names video_id
        return 1 + similarity
    # Small integers overlap by chance, so a list without a history's name must show more.
    sequential = many.called(names.HISTORIES, "column")
    return similarity if shared >= 2 and (sequential or similarity > 0.5) and not many.called(names.TAGS) else 0


def _shared(many: Column, one: Column) -> int:
    assert one.keys is not None
    return len(np.intersect1d(many.listed_keys, one.keys))


def _stem(column: Column) -> str:
    words = [word for word in column.words if not re.fullmatch(f"{names.HISTORIES}|ids?|target|candidate", word)]
    return _singular("".join(words))


def _singular(word: str) -> str:
    return re.sub(r"(ids?|ies|y|s)$", "", word)
