"""Numbers, ids and lists as people write them in text."""

import unicodedata
from collections.abc import Iterable
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

MISSING = pa.array(["", "na", "n/a", "#n/a", "nan", "null", "none", "\\n", "<na>"])
TWO_WAYS = r"^\s*[-+\x{2212}]?[1-9]\d{0,2}[.,]\d{3}\s*$"
"""A number such as 1.250, whose mark may be the decimal one or may set off thousands."""
_CAPITALS = ["True", "TRUE", "False", "FALSE"]
_NULL_IDS = ["", "\\N", "NULL", "NaN", "nan", "<NA>", "#N/A"]
"""What tools write for null. Words such as NA and None are real ids too often."""
_TRUE, _FALSE = pa.array(["true", "yes"]), pa.array(["false", "no"])
_NUMBER = r"^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf(inity)?)$"
_GROUPED = r"^[-+]?[1-9]\d{0,2}(\%s\d{3})+(\%s\d*)?$"
_THOUSANDS = r"[ \x{a0}\x{202f}\x{2019}']"
_SMALLEST_BY_DIGITS = np.array([0, 0, *(10**power for power in range(1, 18))])
_LIST_SEPARATORS = "^|;,\x02"


class Misspelt(Exception):
    """`args` are the index of the value, and what is wrong with it."""


def first(flags: pa.Array) -> int | None:
    at = pc.index(flags, True).as_py()
    return at if at >= 0 else None


def is_missing(text: pa.Array) -> pa.Array:
    return pc.is_in(pc.utf8_lower(pc.utf8_trim_whitespace(text.fill_null(""))), MISSING)


def nulled(text: pa.Array, flags: pa.Array) -> pa.Array:
    """Null where a flag is set. Usually none is, and nothing is copied."""
    return pc.if_else(flags, None, text) if flags.true_count else text


def contains(text: pa.Array, *pieces: str) -> bool:
    """Whether any value has any of the pieces."""
    return any(pc.match_substring(text, piece).true_count for piece in _somewhere_in(text, pieces))


def _somewhere_in(text: pa.Array, pieces: Iterable[str]) -> list[str]:
    """Those in the array's bytes, which may be more than its values. That search is many times as fast as Arrow's."""
    data = text.buffers()[2]
    content = data.to_pybytes() if data else b""
    return [piece for piece in pieces if piece.encode() in content]


def as_plain_integers(text: pa.Array) -> pa.Array | None:
    """The numbers, if all are written as a program would: up to 18 digits, with no sign and no leading zero."""
    if not (pc.all(pc.ascii_is_decimal(text[:100])).as_py() and pc.all(pc.ascii_is_decimal(text)).as_py()):
        return None
    digits = pc.binary_length(text).fill_null(1).to_numpy()
    if digits.max() > 18:
        return None
    numbers = text.cast(pa.int64())
    return numbers if (numbers.fill_null(0).to_numpy() >= _SMALLEST_BY_DIGITS.take(digits)).all() else None


def parse_numbers(text: pa.Array, decimal: str | None) -> pa.Array:
    """Float64, with null for what is missing. True and yes are 1, and false and no are 0."""
    if decimal != ",":
        with suppress(pa.ArrowInvalid):
            return text.cast(pa.float64())
    plain = pc.utf8_lower(pc.utf8_trim_whitespace(text))
    spaced = pc.match_substring_regex(plain, rf"^.?\d{{1,3}}({_THOUSANDS}\d{{3}})+([.,]\d*)?$")
    plain = pc.if_else(spaced, pc.replace_substring_regex(plain, _THOUSANDS, ""), plain)
    plain = pc.if_else(is_missing(text), None, pc.replace_substring(plain, "\u2212", "-"))
    plain = pc.if_else(pc.is_in(plain, _TRUE), "1", pc.if_else(pc.is_in(plain, _FALSE), "0", plain))
    readings, unread = {}, {}
    for mark in decimal or ".,":
        other = ",."[mark == ","]
        grouped = pc.match_substring_regex(plain, _GROUPED % (other, mark))
        reading = pc.if_else(grouped, pc.replace_substring(plain, other, ""), pc.replace_substring(plain, other, "?"))
        reading = pc.replace_substring(reading, mark, ".")
        unread[mark] = pc.invert(pc.match_substring_regex(reading, _NUMBER))
        if first(unread[mark]) is None:
            readings[mark] = reading.cast(pa.float64())
    if not readings:
        at = first(min(unread.values(), key=lambda flags: flags.true_count))
        raise Misspelt(at, f"expected a number, found {text[at].as_py()!r}")
    if len(readings) > 1 and (at := first(pc.match_substring(plain, ","))) is not None:
        raise Misspelt(at, f'{text[at].as_py()!r} could be thousands or a fraction; set decimal = "." or ","')
    return next(iter(readings.values()))


def clean_ids(text: pa.Array) -> pa.Array:
    """One spelling for each id: no spaces around it, 7 for 7.0, true for True, and null for an empty one."""
    if pc.all(pc.ascii_is_decimal(text[:100])).as_py() and pc.all(pc.ascii_is_decimal(text)).as_py():
        return text
    text = _composed(pc.utf8_trim_whitespace(text))
    if contains(text, "."):
        refuse_rounded(text)
        # Beside an id such as 1.250, 1.000 is a thousand and not one.
        grouped = pc.and_not(pc.match_substring_regex(text, TWO_WAYS), pc.ends_with(text, "000")).true_count
        zeros = "(0{0,2}|0{4,})" if grouped else "0*"
        text = pc.replace_substring_regex(text, rf"^(0|-?[1-9]\d*)\.{zeros}$", r"\1")
    if not pc.is_in(text, pa.array(_CAPITALS + _NULL_IDS)).true_count:
        return text
    text = pc.if_else(pc.is_in(text, pa.array(_CAPITALS)), pc.ascii_lower(text), text)
    return nulled(text, pc.is_in(text, pa.array(_NULL_IDS)))


def _composed(text: pa.Array) -> pa.Array:
    """Unicode's NFC. macOS often saves a letter and its accent as two characters, and Korean as its parts."""
    if pc.all(pc.string_is_ascii(text), min_count=0).as_py():
        return text
    apart = pc.match_substring_regex(text, r"[\pM\x{1100}-\x{11ff}]").fill_null(False)
    joined = [unicodedata.normalize("NFC", word) for word in text.filter(apart).to_pylist()]
    return pc.replace_with_mask(text, apart, pa.array(joined, text.type))


def refuse_rounded(ids: pa.Array) -> None:
    if (at := first(pc.match_substring_regex(ids, r"^\d\.\d+[eE]\+\d+$"))) is not None:
        raise Misspelt(at, f"the id {ids[at].as_py()!r} has lost digits, as spreadsheets round long numbers")


def unbracketed(text: pa.Array) -> pa.Array:
    """The inside of lists such as [1, 2] or ['a' 'b'], as JSON, Python and NumPy print them."""
    text = pc.utf8_trim_whitespace(text)
    bracketed = pc.and_(pc.starts_with(text, "["), pc.ends_with(text, "]"))
    if pc.any(bracketed).as_py():
        inside = pc.replace_substring_regex(pc.utf8_slice_codeunits(text, 1, -1), r"""['"]\s+['"]""", ",")
        inside = pc.utf8_trim_whitespace(
            pc.replace_substring_regex(inside, r"""\s*['"]?\s*,\s*['"]?|^['"]|['"]$""", ",")
        )
        text = pc.if_else(bracketed, pc.utf8_trim(inside, ","), text)
    return text


def list_separator(text: pa.Array) -> str | None:
    """What separates the ids in `unbracketed` lists, or None if no list has several."""
    marks = _somewhere_in(text, _LIST_SEPARATORS)
    found = {mark: at for mark in marks if (at := first(pc.match_substring(text, mark))) is not None}
    if len(found) > 1:
        raise Misspelt(max(found.values()), f"lists could be separated by any of {list(found)}; set list_separator")
    if found or first(spaced := pc.match_substring_regex(text, r"\s")) is None:
        return next(iter(found), None)
    if (at := first(pc.and_(spaced, pc.match_substring_regex(text, r"(^|\s)[^\s\d]+(\s|$)")))) is not None:
        raise Misspelt(at, f"{text[at].as_py()!r} could be one id or several; set list_separator")
    return " "


def split(text: pa.Array, separator: str) -> pa.Array:
    """An empty cell is a null list."""
    text = nulled(text, pc.equal(text, ""))
    return pc.utf8_split_whitespace(text) if separator == " " else pc.split_pattern(text, separator)
