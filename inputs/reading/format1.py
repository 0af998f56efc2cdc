"""Ids and lists as dinrec 0.2 read them. Its vocabularies hold the keys of these spellings, so its models need them."""

import pyarrow as pa
import pyarrow.compute as pc

from dinrec.inputs.reading import spelling


def clean_ids(text: pa.Array) -> pa.Array:
    """Only for ids from a text file, or from a list written as text."""
    text = pc.utf8_trim_whitespace(text)
    spelling.refuse_rounded(text)
    text = pc.replace_substring_regex(text, r"^(0|-?[1-9]\d*)\.0$", r"\1")
    return pc.if_else(pc.equal(text, ""), None, text)


def split_lists(text: pa.Array, separator: str | None) -> pa.Array:
    text = spelling.unbracketed(text)
    return spelling.split(text, separator or spelling.list_separator(text) or ",")
