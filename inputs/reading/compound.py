"""Values that hold more than an id. Read as ids, nearly all would be different, and none would match a candidate."""

from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from dinrec.inputs.reading.spelling import contains

_SAMPLE = 500
_BETWEEN = r"[\s,;|^\x02]+"
_FRACTION = r"[-+]?\d*\.\d+(e[-+]?\d+)?"
_SHOWN = r"[^\s,;|^]+[-:][01]"
_WEIGHTED = rf"""[^:,;|^]+(:\s?|\x03){_FRACTION}"""


class _Kind(NamedTuple):
    signs: tuple[str, ...]
    """Text that such values have. It is quicker to look for than a pattern."""
    item: str
    """What an item of a list looks like."""
    cell: str
    """What a whole cell looks like, where a job takes it for one id."""
    evidence: int
    """How many different values must look so. A few fractions may be ratings, for example."""
    problem: str


_PACKED = r"\w+:[^:#&]+([#&;|,]\w+:[^:#&]+)+"
_SEVERAL = r"[^\s][,;|^\x02\x03][^\s]"
_TWO_LEVELS = r"^\S*[^\s,](,\S*[;|^]|[;|^]\S*,)\S+$"
_THOUSANDS = r"^[1-9]\d{0,2}([,. '\x{a0}\x{202f}]\d{3})+$"
_KINDS = (
    _Kind((":",), _PACKED, _PACKED, 1, "packs several fields into one value; give each field a column of its own"),
    _Kind(
        (".",),
        _WEIGHTED,
        rf"{_WEIGHTED}({_BETWEEN}{_WEIGHTED})+",
        1,
        "pairs ids with weights, which a bag doesn't take; keep the ids alone",
    ),
    _Kind(
        ("-0", ":0"),
        _SHOWN,
        rf"{_SHOWN}({_BETWEEN}{_SHOWN})+",
        10,
        "looks like a slate of items with their labels; give each shown item a row of its own",
    ),
    _Kind(
        (".",),
        _FRACTION,
        rf"[\[({{]?\s*{_FRACTION}({_BETWEEN}{_FRACTION}){{2,}}\s*[\])}}]?",
        21,
        'looks like part of a vector of numbers; give each number a column with kind = "number"',
    ),
)


def compound_value(distinct: pa.Array, *, listed: bool, bare: bool) -> tuple[int, str] | None:
    """The index of an example and its problem, if most of the ids are compound. `bare` lists have no brackets."""
    sample = distinct[:_SAMPLE]
    if not listed and (at := _with_thousands(distinct)) is not None:
        return at, "looks like a number with thousands marks, which no list or request would match; save it without"
    for kind in _KINDS:
        if not contains(sample, *kind.signs):
            continue
        alike = pc.match_substring_regex(sample, f"^({kind.item if listed else kind.cell})$")
        # Some items of real lists may end like a slate's, but not all.
        share = 1.0 if listed and kind.item == _SHOWN else 0.6
        if alike.true_count >= max(kind.evidence, share * (len(sample) - sample.null_count)):
            return pc.index(alike, True).as_py(), kind.problem
    if bare or (not listed and contains(sample, ",")):
        several = pc.match_substring_regex(sample, _SEVERAL if listed else _TWO_LEVELS)
        if several.true_count > len(sample) / 2:
            return pc.index(several, True).as_py(), "holds several values for an event, where each needs one id"
    return None


def _with_thousands(distinct: pa.Array) -> int | None:
    """A spreadsheet saves a column as it shows it: 999, and then 1,000."""
    if not pc.all(pc.ascii_is_decimal(pc.utf8_slice_codeunits(distinct[:20], 0, 1))).as_py():
        return None
    if not pc.all(pc.match_substring_regex(distinct[:20], rf"^\d{{1,3}}$|{_THOUSANDS}")).as_py():
        return None
    grouped = pc.match_substring_regex(distinct, _THOUSANDS)
    others = pc.and_not(pc.invert(grouped), pc.match_substring_regex(distinct, r"^\d{1,3}$"))
    return pc.index(grouped, True).as_py() if grouped.true_count >= 3 and not others.true_count else None
