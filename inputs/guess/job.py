"""Telling impression rows from an event log, and writing what their jobs share."""

from pathlib import PurePosixPath

from dinrec.inputs.errors import UserError
from dinrec.inputs.guess import labels, names, roles, shapes
from dinrec.inputs.guess.column import Column
from dinrec.inputs.guess.draft import Draft
from dinrec.inputs.guess.events import write_events_job
from dinrec.inputs.guess.hints import Hints, naming_flags
from dinrec.inputs.guess.rows import History, pair_histories, write_rows_job
from dinrec.inputs.guess.sample import Sample
from dinrec.inputs.guess.splits import Splits, find_splits
from dinrec.inputs.reading.files import find
from dinrec.inputs.reading.stream import has_columns

_PURPOSES = {"valid": "choose the best checkpoint", "test": "measure it"}


@naming_flags()
def guess_job(path: str, hints: Hints) -> str:
    """A commented job for the file, folder, glob or URL. Its paths are absolute, so it can be saved anywhere."""
    splits = find_splits(path, hints.source)
    sample = Sample(splits.train, hints.source)
    for name in hints.ignore:
        sample.leave_out(sample.named(name, "--ignore"), "--ignore names it")
    shapes.check_cells(sample)
    user = sample.claim(hints.user, "--user")
    label = _told_or_named_label(sample, hints)
    histories = [] if hints.no_label else pair_histories(sample, hints)
    _refuse_dead_ends(sample, label, histories, hints)
    if histories or not _is_log(sample, label, user, hints):
        draft = _rows_job(sample, splits, label, user, histories, hints)
    else:
        draft = _events_job(sample, splits, label, user, hints)
    assert not sample.rest, "every column has a role or a reason"
    if sample.reasons:
        draft.gap()
    for name, reason in sample.reasons.items():
        draft.note(f"{name} is left out: {reason}.")
    return str(draft)


def _told_or_named_label(sample: Sample, hints: Hints) -> Column | None:
    if hints.no_label and hints.label:
        raise UserError("pass either --label or --no-label")
    if label := sample.claim(hints.label, "--label"):
        labels.check_label(label)
        return label
    return None if hints.no_label else sample.take(labels.named_label(sample))


def _refuse_dead_ends(sample: Sample, label: Column | None, histories: list[History], hints: Hints) -> None:
    if not histories:
        shapes.refuse_unread_history(sample)
    if label or hints.histories:
        return
    if not hints.item:
        shapes.refuse_slates(sample)
        shapes.refuse_lookup_table(sample)
    if not (hints.item or roles.items_among(sample.rest)):
        shapes.refuse_nested_events(sample)


def _is_log(sample: Sample, label: Column | None, user: Column | None, hints: Hints) -> bool:
    """For a table in which no history was found. Lists that remain unexplained may yet be one."""
    if hints.item or hints.time or hints.no_label or not any(column.lists for column in sample.rest):
        return True
    if label and any(column.lists and column.called(names.HISTORIES) for column in sample.rest):
        return False
    has_roles = (user or roles.users_among(sample.rest)) and roles.items_among(sample.rest)
    return bool(has_roles and (not label or roles.time_of(sample.rest)))


def _rows_job(
    sample: Sample, splits: Splits, label: Column | None, user: Column | None, histories: list[History], hints: Hints
) -> Draft:
    user = user or sample.take(next(iter(roles.users_among(sample.rest)), None))
    label = label or labels.only_flag(sample, user)
    sample.take(label)
    if labels.always_one(sample, label):
        raise UserError(
            f"{sample.path}: the label {label.name!r} is 1 in every row, and impression rows must bring their own "
            "negatives. Add them, or write an event log of user, item and time, for which dinrec samples them"
        )
    draft = _begin("Impression rows", sample)
    draft.section("data")
    draft.set("train", splits.setting("train"))
    for split, purpose in _PURPOSES.items():
        if split not in splits.paths:
            draft.note(f'{split} = "..."  would {purpose}')
        elif has_columns(find(splits.paths[split])[0], list(sample.columns), sample.options).count(label.name):
            draft.set(split, splits.setting(split))
        else:
            draft.note(f"Not used, for lack of the label: {', '.join(splits.paths[split])}")
    if hints.items:
        draft.note(f"Not used, since only an event log takes a table of items: {hints.items}")
    _write_reading(draft, sample, splits, hints)
    write_rows_job(draft, sample, label, user, histories)
    return draft


def _events_job(sample: Sample, splits: Splits, label: Column | None, user: Column | None, hints: Hints) -> Draft:
    draft = _begin("An event log", sample)
    draft.section("events")
    draft.set("path", splits.setting("train"))
    if held_out := [path for split in _PURPOSES for path in splits.paths.get(split, [])]:
        draft.note(f"Not used, since `split` holds out a part of the log itself: {', '.join(held_out)}")
    _write_reading(draft, sample, splits, hints)
    write_events_job(draft, sample, label, user, hints)
    return draft


def _begin(what: str, sample: Sample) -> Draft:
    rows = f"the first {sample.rows:,} rows of {PurePosixPath(sample.path).name}"
    return Draft(f"{what}, as guessed from {rows}. Check the guesses.")


def _write_reading(draft: Draft, sample: Sample, splits: Splits, hints: Hints) -> None:
    if splits.unused:
        draft.note(f"Not named as part of a split: {', '.join(splits.unused)}")
    if not sample.has_header:
        draft.set("columns", sample.header, "the file has no header; --columns names them")
    separators = {column.separator for column in sample.rest if column.lists} - {None}
    found = {"list_separator": separators.pop()} if len(separators) == 1 else {}
    for key, value in (found | hints.reading).items():
        draft.set(key, value)
