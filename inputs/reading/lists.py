"""Lists written as text: bare, as in 1^2, or in brackets, as programming languages and databases print them."""

import json
import re

import pyarrow as pa
import pyarrow.compute as pc

from dinrec.inputs.reading import spelling
from dinrec.inputs.reading.spelling import Misspelt, first

_CALL = r"(?:array|tensor|list|set|frozenset|c|List|Vector|WrappedArray|ArraySeq|ArrayBuffer|integer|character)"
_ENCLOSED = rf"(?s)^(?:(?:ARRAY)?\[.*\]|\{{.*\}}|\((?:.*,.*)?\)|{_CALL}\(.*\))$"
_OPENING = rf"^(?:{_CALL}\([\[{{]?|(?:ARRAY)?\[|[{{(])"
_CLOSING = r"(?:[\]}](?:,\s*\w+=.*)?\)|,?\)|[\]}])$"
_SCALAR = r"(?:np\.\w+|numpy\.\w+|Decimal|UUID|tensor)"
_STRING = r"""u?(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
_ITEM = rf"""(?:{_SCALAR}\({_STRING}\)|{_STRING}|[^\s,'"]+)"""
_QUOTED_LIST = rf"^(?:{_ITEM}(?:(?:\s*,\s*{_ITEM})*|(?:\s+{_ITEM})*))?$"
_COMMAS_SUFFICE = r"""^(?:(?:'[^',\\]*'|"[^",\\]*"|[^\s,'"]+)(?:,\s*|$))*$"""
_SPACED = r"^((-?\d[\d.e+-]*|True|False|None|nan|\.\.\.)(\s+|$))*$"
"""NumPy puts only spaces between numbers, booleans and nulls."""
_NULL_ITEMS = pa.array(["None", "null", "NA"])
_LONGEST_NULL = max(map(len, spelling.MISSING.to_pylist()))
_MARK = "\x1f"
_ESCAPE = re.compile(r"(?:\\u[0-9a-fA-F]{4})+|\\x[0-9a-fA-F]{2}|\\.")


def split_lists(text: pa.Array, separator: str | None, candidates: pa.Array | None = None) -> tuple[pa.Array, bool]:
    """Each cell's list, and whether the lists were bare. A history's `candidates` show which words are real ids."""
    text = pc.utf8_trim_whitespace(text)
    text = spelling.nulled(text, _is_null(text, candidates))
    inside = _inside_brackets(text)
    if inside is None:
        return spelling.split(text, separator or spelling.list_separator(text) or ","), True
    lists = _split_printed(inside, separator)
    items = pc.dictionary_encode(lists.values)
    try:
        values = _unquoted(items.dictionary)
    except Misspelt as error:
        position = first(pc.equal(items.indices, error.args[0]))
        raise Misspelt(pc.list_parent_indices(lists)[position].as_py(), error.args[1]) from None
    return pa.ListArray.from_arrays(lists.offsets, pa.DictionaryArray.from_arrays(items.indices, values)), False


def _is_null(text: pa.Array, candidates: pa.Array | None) -> pa.Array:
    """Cells such as null, None or \\N. R's NA may also be a real id, such as Namibia's code."""
    short = pc.less_equal(pc.binary_length(text), _LONGEST_NULL).fill_null(False)
    null = pc.replace_with_mask(short, short, spelling.is_missing(text.filter(short)))
    named_na = pc.equal(text, "NA").fill_null(False)
    if not named_na.true_count:
        return null
    if candidates is None:
        real = pc.any(pc.match_substring_regex(text.filter(pc.invert(null)), r"^\pL[^(]*$")).as_py()
    else:
        real = pa.types.is_string(candidates.type) or pa.types.is_large_string(candidates.type)
        real = real and pc.any(pc.equal(candidates, "NA")).as_py()
    return pc.and_not(null, named_na) if real else null


def _inside_brackets(text: pa.Array) -> pa.Array | None:
    """None for bare lists. Other brackets than square ones may belong to an id, unless every cell has them."""
    opened = pc.starts_with(text, "[")
    _refuse_shortened(pc.and_(opened, pc.ends_with(text, "...")))
    square = pc.and_(opened, pc.ends_with(text, "]"))
    if square.true_count and not square.false_count:
        return pc.utf8_trim_whitespace(pc.utf8_slice_codeunits(text, 1, -1))
    if not any(pc.ends_with(text, bracket).true_count for bracket in "])}"):
        return None
    if pc.all(pc.match_substring_regex(text, _ENCLOSED)).as_py():
        text = pc.replace_substring_regex(text, r"^(integer|character)\(0\)$", "()")  # R's empty vectors
        text = pc.replace_substring_regex(text, _OPENING, "", max_replacements=1)
        return pc.utf8_trim_whitespace(pc.replace_substring_regex(text, _CLOSING, ""))
    # R prints a vector of one value without its c().
    listed = pc.or_(square, pc.match_substring_regex(text, r"^(c\(.*,.*|(integer|character)\(0)\)$"))
    if not listed.true_count:
        return None
    return pc.if_else(listed, _inside_brackets(pc.if_else(listed, text, None)), text)


def _split_printed(inside: pa.Array, separator: str | None) -> pa.Array:
    """The items keep their quotes. A job's `list_separator` may be meant for its other columns."""
    quoted = spelling.contains(inside, "'", '"')
    if quoted and pc.all(pc.match_substring_regex(inside, _COMMAS_SUFFICE)).as_py():
        return spelling.split(inside, ",")
    if quoted and pc.all(pc.match_substring_regex(inside, _QUOTED_LIST)).as_py():
        marked = pc.replace_substring_regex(inside, rf"({_ITEM})\s*,?\s*", rf"\1{_MARK}")
        return spelling.split(pc.utf8_rtrim(marked, _MARK), _MARK)
    if separator == " " and spelling.contains(inside, ","):
        separator = ","
    if separator and separator not in (",", " ") and not spelling.contains(inside, separator):
        separator = None
    if separator in (None, ",") and pc.all(pc.match_substring_regex(inside, _SPACED)).as_py():
        separator = " "
    return spelling.split(inside, separator or spelling.list_separator(inside) or ",")


def _unquoted(items: pa.Array) -> pa.Array:
    """What distinct items such as 'a', np.int64(3) and None stand for."""
    items = pc.utf8_trim_whitespace(items)
    if pc.all(pc.ascii_is_decimal(items)).as_py():
        return items
    _refuse_shortened(pc.starts_with(items, "..."))
    if (at := first(pc.match_substring_regex(items, rf"^([\[{{]|\([^)]*$|{_CALL}\([\[{{])"))) is not None:
        raise Misspelt(at, "a list holds lists or records, but each of its items must be one id")
    items = pc.replace_substring_regex(items, rf"^(?:{_SCALAR}\((.*)\)|np\.(True|False)_)$", r"\1\2")
    items = pc.if_else(pc.is_in(items, _NULL_ITEMS), None, items)
    quoted = pc.match_substring_regex(items, f"^{_STRING}$").fill_null(False)
    items = pc.if_else(quoted, pc.utf8_slice_codeunits(pc.utf8_ltrim(items, "u"), 1, -1), items)
    escaped = pc.and_(quoted, pc.match_substring(items, "\\").fill_null(False))
    plain = [_ESCAPE.sub(_unescaped, item).encode(errors="replace") for item in items.filter(escaped).to_pylist()]
    return pc.replace_with_mask(items, escaped, pa.array(plain, items.type))


def _unescaped(match: re.Match[str]) -> str:
    escape = match[0]
    if len(escape) > 2:
        return json.loads('"' + escape.replace("\\x", "\\u00") + '"')
    return {"n": "\n", "r": "\r", "t": "\t"}.get(escape[1], escape[1])


def _refuse_shortened(shortened: pa.Array) -> None:
    if (at := first(shortened)) is not None:
        raise Misspelt(at, 'the list was shortened with "..." when it was printed; save it whole, as Parquet does')
