"""Which column is the label. One that might be is never passed over without asking."""

import numpy as np

from dinrec.inputs.errors import UserError
from dinrec.inputs.guess import names
from dinrec.inputs.guess.column import Column
from dinrec.inputs.guess.sample import Sample, undecided, way_out
from dinrec.inputs.reading import columns
from dinrec.inputs.reading.stream import read

_NO_LABEL = "If every row is a positive, pass --no-label"
_AS_LOG = "If this is a log of positives alone, pass --no-label"
_ANSWERS = {"y", "n", "t", "f", "pos", "neg", "positive", "negative", "like", "dislike", "liked", "disliked"}
_MOST_CLASSES = 10
_MOST_SEARCHED = 5_000_000


def named_label(sample: Sample) -> Column | None:
    """The column with the surest of a label's names."""
    for pattern in names.LABELS:
        named = [column for column in sample.rest if _has_name(column, pattern)]
        binary = [column for column in named if column.binary]
        if len(binary) > 1:
            raise undecided("which column is the label", "--label", binary)
        if binary:
            return binary[0]
        for column in named:
            if _two_valued(column) or (not column.qualified and _could_be_classes(column)):
                check_label(column)
    return None


def only_flag(sample: Sample, user: Column | None) -> Column:
    """Impression rows must have a label, so their one column of 0s and 1s is it, unless it describes something."""
    binary = [column for column in sample.rest if column.binary and column.distinct > 1]
    if len(binary) == 1 and not _describes(binary[0], user) and not binary[0].called("is|has"):
        return binary[0]
    candidates = [column for column in sample.rest if _two_valued(column)]
    raise undecided("which column is the label, of 0s and 1s", "--label", candidates, _AS_LOG)


def ask_about_flags(sample: Sample, *owners: Column | None) -> None:
    """In a log without a label every row is a positive, which is wrong if one of these columns says otherwise."""
    if flags := [column for column in sample.rest if _two_valued(column) and not _describes(column, *owners)]:
        raise undecided("whether this log has a label", "--label", flags, _NO_LABEL)


def check_label(label: Column) -> None:
    with way_out(f"Write the label as 0s and 1s, or name another column with --label. {_NO_LABEL}"):
        columns.labels(label.chunk, label.name)


def always_one(sample: Sample, label: Column) -> bool:
    """Whether no row is a negative. Files are often sorted by label, so this looks past the sample."""
    if label.distinct > 1:
        return False
    seen: set[float] = set()
    rows = 0
    for chunk in read(sample.files, list(sample.columns), sample.options):
        seen.update(np.unique(columns.labels(chunk, label.name)).tolist())
        rows += len(chunk.rows)
        if len(seen) > 1 or rows > _MOST_SEARCHED:
            return False
    if seen == {0}:
        raise UserError(f"{sample.path}: the label {label.name!r} is 0 in every row; name another with --label")
    return True


def _has_name(column: Column, pattern: str) -> bool:
    if column.listed or column.called("no|non|not", names.EARLIER):
        return False
    return column.called(pattern) if pattern == "label" and column.binary else column.holds(pattern)


def _could_be_classes(column: Column) -> bool:
    """A column called target or y is as often an item or a coordinate."""
    if column.called("target|y|.*id") or column.missing.all():
        return False
    return column.numbers is not None or column.distinct <= _MOST_CLASSES


def _two_valued(column: Column) -> bool:
    """Yes and no in any spelling: also as -1 and 1, as 1 and blank, or with gaps."""
    if column.distinct < 2 or column.listed:
        return False
    if column.numbers is not None:
        values = set(np.unique(column.numbers).tolist())
        return 1 in values and values <= {-1, 0, 1}
    named = column.distinct == 2 and column.holds(f"outcome|feedback|result|{names.REACTIONS}")
    return named or (bool(column.texts) and {text.lower() for text in column.texts} <= _ANSWERS)


def _describes(column: Column, *owners: Column | None) -> bool:
    return column.called(names.CIRCUMSTANCES) or any(map(column.follows, owners))
