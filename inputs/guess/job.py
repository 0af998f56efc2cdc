"""Telling impression rows from an event log."""

import re
from pathlib import PurePosixPath

from dinrec.inputs.guess import roles
from dinrec.inputs.guess.draft import Draft, Hints, chosen
from dinrec.inputs.guess.events import write_events_job
from dinrec.inputs.guess.profile import Column, profile
from dinrec.inputs.guess.rows import pair_histories, write_rows_job
from dinrec.inputs.reading.files import File, find, full_name

_HELD_OUT = {"valid": ("valid", "val", "validation", "dev"), "test": ("test",)}


def guess_job(path: str, hints: Hints) -> str:
    """A commented job for the file, folder, glob or URL. Its paths are absolute, so it can be saved anywhere."""
    file = find([path])[0]
    columns, named = profile(file, hints.columns)
    everything = list(columns.values())
    label = chosen(columns, hints.label, "--label") or roles.label_of(everything, required=False)
    user = chosen(columns, hints.user, "--group") or roles.user_of(everything)
    histories = pair_histories(columns, [c for c in everything if c in (label, user) or c.binary], hints)
    lists = [column for column in everything if column.lists is not None]
    as_log = (
        hints.item or hints.time or (user and roles.item_of(everything) and (not label or roles.time_of(everything)))
    )
    is_log = not histories and (not lists or as_log)
    sample = f"the first {len(everything[0].missing):,} rows of {PurePosixPath(file.path).name}"
    draft = Draft(f"{'An event log' if is_log else 'Impression rows'}, as guessed from {sample}. Check the guesses.")
    draft.section("events" if is_log else "data")
    draft.set("path" if is_log else "train", full_name(path))
    if not is_log:
        _write_held_out(draft, file, path)
    if not named:
        draft.set("columns", list(columns), "the file has no header; --columns names them")
    if not is_log or label:
        _write_list_separator(draft, lists)
    if is_log:
        write_events_job(draft, file, columns, label, named or bool(hints.columns), hints)
    else:
        label = label or roles.label_of(everything, required=True)
        assert label
        write_rows_job(draft, columns, label, user, histories)
    return str(draft)


def _write_held_out(draft: Draft, file: File, path: str) -> None:
    """Files named like the training file, such as test.csv beside train.csv."""
    folder, _, name = full_name(path).rpartition("/")
    for split, words in _HELD_OUT.items():
        names = [f"{folder}/{re.sub('train(ing)?', word, name)}" for word in words if "train" in name]
        if found := [name for name in names if file.system.exists(name)]:
            draft.set(split, found[0])
        else:
            draft.note(f'{split} = "..."  would {"choose the best checkpoint" if split == "valid" else "measure it"}')


def _write_list_separator(draft: Draft, lists: list[Column]) -> None:
    separators = {column.separator for column in lists} - {None}
    if len(separators) == 1:
        draft.set("list_separator", separators.pop())
