"""Histories that were padded to one length, so that the padding would count as events."""

from collections.abc import Iterator

import numpy as np

from dinrec.inputs.checks.findings import Finding
from dinrec.inputs.config import Schema
from dinrec.inputs.fields.encoding import Encoding
from dinrec.inputs.fields.parsing import Parsed
from dinrec.inputs.samples import Array, Lists

_LISTS_LOOKED_AT, _IDS_LOOKED_AT = 500, 4000
_LEAST_RUNS, _LEAST_NEIGHBOURS = 12, 4
_TIMES_AS_OFTEN = 20
_LEAST_BLANK_LISTS, _SHORTEST_BLANK_LIST = 30, 8


def padded_histories(parsed: Parsed, schema: Schema, place: str, encoding: Encoding | None = None) -> Iterator[Finding]:
    """For one chunk of rows. Those that aren't trained on come with the `encoding` of those that are."""
    for name, history in schema.histories.items():
        # A coarse field, such as an event's type or age, has long runs by nature. The finest one has none.
        column, feature = max(
            history.columns.items(), key=lambda pair: _variety(parsed.samples.histories[name], pair[1])
        )
        lists, candidates = parsed.samples.histories[name], parsed.samples.ids[feature]
        evidence = _runs(lists, feature, candidates, "end") or _runs(lists, feature, candidates, "begin")
        if not evidence and (blank := _blank_lists(lists, feature, candidates, history.max_length)):
            code, count = blank
            # Rows to score may all be of one user, who repeats a real item.
            if not (encoding and encoding.knows(feature, parsed.keys[feature][[code]]).all()):
                evidence = f"in {count:,} of {len(candidates):,} rows the newest {history.max_length} ids are one id"
        if evidence:
            remedy = "Padding would count as events; write each list with its real events alone."
            yield Finding("padding", column, f"{place}: the history {column!r} is padded: {evidence}. {remedy}")


def _variety(lists: Lists, feature: str) -> int:
    ids = lists.values[feature]
    return len(np.unique(ids[:: 1 + len(ids) // _IDS_LOOKED_AT]))


def _runs(lists: Lists, feature: str, candidates: Array, side: str) -> str | None:
    """Padding is an id that repeats at one side of many different lists, and hardly ever elsewhere."""
    ids, lengths = lists.values[feature], lists.lengths
    rows = np.flatnonzero(lengths >= 3)
    edge, step = (lists.offsets[rows + 1] - 1, -1) if side == "end" else (lists.offsets[rows], 1)
    doubled = ids[edge] == ids[edge + step]
    counts = np.bincount(ids[edge[doubled]], minlength=1)
    pad = counts.argmax()
    if counts[pad] < _LEAST_RUNS:
        return None
    one_length = np.mean(lengths[rows] == lengths.max()) >= 0.95
    if not one_length and (candidates == pad).any():
        return None

    suspects = lists.take(_thinned(rows[doubled & (ids[edge] == pad)]))
    run, neighbour = _edge_runs(suspects, feature, pad, side)
    # One user's rows show the same run again and again, so only different ones count.
    different = np.unique((run << 32 | neighbour)[run < suspects.lengths])
    if len(different) < _LEAST_RUNS or len(np.unique(different & 0xFFFFFFFF)) < _LEAST_NEIGHBOURS:
        return None

    sample = lists.take(_thinned(rows))
    run, _ = _edge_runs(sample, feature, pad, side)
    is_pad = sample.values[feature] == pad
    pairs = is_pad[1:] & is_pad[:-1]
    pairs[sample.offsets[1:-1] - 1] = False
    inner_pairs = pairs.sum() - (run - 1).clip(0).sum()
    inner_rate = inner_pairs / max((sample.lengths - run - 1).clip(0).sum(), 1)
    if inner_rate * _TIMES_AS_OFTEN > counts[pad] / len(rows):
        return None
    evidence = f"{counts[pad]:,} of {len(lengths):,} lists {side} with a run of one id, which hardly repeats elsewhere"
    return evidence + f", and the lists have one length, {lengths.max()}" * bool(one_length)


def _edge_runs(lists: Lists, feature: str, pad: np.integer, side: str) -> tuple[Array, Array]:
    """How many times each list has `pad` at this side, and the id next to those."""
    ids, starts, ends = lists.values[feature], lists.offsets[:-1], lists.offsets[1:]
    others = np.concatenate([[-1], np.flatnonzero(ids != pad), [len(ids)]])
    if side == "end":
        next_to = others[np.searchsorted(others, ends) - 1]
        run = ends - 1 - next_to
    else:
        next_to = others[np.searchsorted(others, starts)]
        run = next_to - starts
    return np.minimum(run, lists.lengths), ids.take(next_to, mode="clip")


def _blank_lists(lists: Lists, feature: str, candidates: Array, max_length: int) -> tuple[int, int] | None:
    """Where lists are padded far beyond `max_length`, most keep nothing else. Gives that id, and how many."""
    ids, rows = lists.values[feature], np.flatnonzero(lists.lengths == max_length)
    least = max(_LEAST_BLANK_LISTS, len(candidates) / 2)
    rows = rows[ids[lists.offsets[rows]] == ids[lists.offsets[rows + 1] - 1]]
    if len(rows) < least or max_length < _SHORTEST_BLANK_LIST:
        return None
    full = lists.take(rows).values[feature].reshape(-1, max_length)
    pad = int(np.bincount(full[:, 0]).argmax())
    count = int((full == pad).all(1).sum())
    return (pad, count) if count >= least and np.mean(candidates == pad) < 0.1 else None


def _thinned(rows: Array) -> Array:
    return rows[:: 1 + len(rows) // _LISTS_LOOKED_AT]
