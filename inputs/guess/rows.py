"""A job on impression rows: which lists are histories, and of which feature."""

import re

import numpy as np

from dinrec.inputs.errors import UserError
from dinrec.inputs.guess.draft import Draft, Hints, named
from dinrec.inputs.guess.features import write_features
from dinrec.inputs.guess.profile import Column

_HISTORY_WORDS = "hist|history|histories|his|seq|sequence|list|clicked|click|clicks|past|last|prev|recent|viewed|bought"


def pair_histories(columns: dict[str, Column], excluded: list[Column], hints: Hints) -> list[dict[str, str]]:
    """Each history's list columns with their features. Lists of equal lengths make one history."""
    ids = [column for column in columns.values() if column.single and column not in excluded]
    groups: dict[bytes, list[Column]] = {}
    for column in columns.values():
        if column.lists is not None:
            groups.setdefault(column.lists[1].tobytes(), []).append(column)
    told = {
        named(columns, a, "--history").name: named(columns, b, "--history").name for a, b in hints.histories.items()
    }
    histories = []
    for group in groups.values():
        pairs = {column.name: told.pop(column.name) for column in group if column.name in told}
        evidence = sorted(((_evidence(many, one), many.name, one.name) for many in group for one in ids), reverse=True)
        for strength, many, one in evidence:
            if strength > 0 and many not in pairs and one not in pairs.values():
                pairs[many] = one
        lists, singles = [c for c in group if c.name not in pairs], [c for c in ids if c.name not in pairs.values()]
        if len(lists) == len(singles) == 1 and (pairs or len(groups) == 1):
            pairs[lists[0].name] = singles[0].name
        histories += [{c.name: pairs[c.name] for c in group if c.name in pairs}] if pairs else []
    return histories + [{many: one} for many, one in told.items()]


def write_rows_job(
    draft: Draft, columns: dict[str, Column], label: Column, user: Column | None, histories: list[dict[str, str]]
) -> None:
    draft.set("label", label.name)
    if user:
        draft.set("group", user.name, "for GAUC; as a feature it would mostly be learnt by heart")
    if not histories:
        lists = [column.name for column in columns.values() if column.lists is not None]
        raise UserError(f"can't tell which ids the lists in {', '.join(lists)} hold; say so with --history LIST=COLUMN")
    needed = [columns[one] for history in histories for one in history.values()]
    rest = [c for c in columns.values() if c not in (label, user) and not any(c.name in h for h in histories)]
    write_features(draft, [*rest, user] if user in needed else rest, needed)
    for number, history in enumerate(histories):
        draft.section(f"histories.history_{number + 1}" if len(histories) > 1 else "histories.history")
        draft.set("columns", history, "oldest event first; --history LIST=COLUMN pairs them otherwise")
        longest = max((int(found[1].max()) for name in history if (found := columns[name].lists)), default=0)
        draft.set("max_length", min(max(longest, 50), 200), f"the newest are kept; the longest seen has {longest}")


def _evidence(many: Column, one: Column) -> float:
    """That the list `many` holds ids of `one`: from their names, and from the ids that they share."""
    assert many.lists is not None
    assert one.keys is not None
    listed, single = np.unique(many.lists[0]), np.unique(one.keys)
    shared = len(np.intersect1d(listed, single, assume_unique=True))
    similarity = shared / max(1, len(listed) + len(single) - shared)
    if _stem(many) == _stem(one) != "":
        return 2 + similarity
    # Small integers overlap by chance, so a list without a history's name must show more.
    sequential = many.called(_HISTORY_WORDS, "column")
    return similarity if shared >= 2 and (sequential or similarity > 0.5) and not many.called("tags?|genres?") else 0


def _stem(column: Column) -> str:
    words = [word for word in column.words if not re.fullmatch(f"{_HISTORY_WORDS}|ids?|target|candidate", word)]
    return re.sub(r"(ids?|ies|y|s)$", "", "".join(words))
