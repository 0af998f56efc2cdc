"""What a sample of each column looks like."""

import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dinrec.inputs.config import Source
from dinrec.inputs.errors import UserError
from dinrec.inputs.keys import NULL_KEY
from dinrec.inputs.reading import columns, spelling
from dinrec.inputs.reading.chunk import Chunk
from dinrec.inputs.reading.dates import parse_times
from dinrec.inputs.reading.files import File
from dinrec.inputs.reading.spelling import Misspelt
from dinrec.inputs.reading.stream import opened, read
from dinrec.inputs.samples import Array

_ROWS = 20_000
_AMOUNTS = "price|amount|cost|value|score|count|cnt|num|quantity|qty|duration|rate|ratio|ctr|age|size|distance|income"


@dataclass(eq=False)
class Column:
    name: str
    chunk: Chunk

    def called(self, *patterns: str) -> bool:
        """Whether one of the name's words matches: userId has the words user and id."""
        return any(re.fullmatch(pattern, word) for pattern in patterns for word in self.words)

    @cached_property
    def words(self) -> list[str]:
        return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", self.name).lower())

    @cached_property
    def values(self) -> pa.Array:
        return columns.plain(self.chunk, self.name)

    @cached_property
    def missing(self) -> Array:
        absent = (
            spelling.is_missing(self.values) if columns.is_text(self.values) else self.values.is_null(nan_is_null=True)
        )
        return absent.to_numpy(zero_copy_only=False)

    @cached_property
    def numbers(self) -> Array | None:
        """The values that are there, if all are numbers."""
        with suppress(UserError):
            return (
                None if pa.types.is_temporal(self.values.type) else columns.floats(self.chunk, self.name)[~self.missing]
            )
        return None

    @cached_property
    def keys(self) -> Array | None:
        """A key per row, if the values can be ids."""
        with suppress(UserError):
            return None if self.fractional else columns.ids(self.chunk, self.name).each()
        return None

    @cached_property
    def distinct(self) -> int:
        return 0 if pa.types.is_nested(self.values.type) else pc.count_distinct(self.values, "all").as_py()

    @cached_property
    def fractional(self) -> bool:
        return self.numbers is not None and bool((self.numbers != self.numbers.round()).any())

    @property
    def binary(self) -> bool:
        return self.numbers is not None and not self.missing.any() and bool(np.isin(self.numbers, (0, 1)).all())

    @property
    def amount(self) -> bool:
        """A number to scale, not an id that happens to be written in digits."""
        by_name = self.called(_AMOUNTS) and not self.called("id|level|code|type|group|class|bucket")
        return self.numbers is not None and (self.fractional or by_name)

    @cached_property
    def dated(self) -> bool:
        """Dates, or numbers that look like times since 1970."""
        if self.numbers is not None and len(self.numbers):
            in_range = (
                ((self.numbers / unit > 8e8) & (self.numbers / unit < 2.2e9)).all() for unit in (1, 1e3, 1e6, 1e9)
            )
            return any(in_range) and not self.called(".*id")
        for day_first in (True, False):
            with suppress(Misspelt):
                return bool(np.isfinite(parse_times(self.values[:1000], None, lambda order=day_first: order)).all())  # type: ignore[misc]
        return False

    @cached_property
    def separator(self) -> str | None:
        """What stands between ids, if this is text that holds lists."""
        if not columns.is_text(self.values) or self.numbers is not None or self.dated:
            return None
        text = spelling.unbracketed(self.values.drop_null())
        if pc.any(pc.match_substring_regex(text, r"\pL,? \pL.*[,;]|[,;].*\pL,? \pL|\pL, \pL")).as_py():
            return "|" if pc.mean(pc.match_substring(text, "|").cast("f4")).as_py() > 0.2 else None  # prose
        with suppress(Misspelt):
            return spelling.list_separator(text) or ("," if pc.any(pc.equal(self.values, "[]")).as_py() else None)
        return None

    @cached_property
    def lists(self) -> tuple[Array, Array] | None:
        """The keys in all lists, and each list's length."""
        if not (self.separator or pa.types.is_nested(self.values.type)):
            return None
        chunk = Chunk(self.chunk.rows, "", Source(list_separator=self.separator), lines=self.chunk.lines)
        with suppress(UserError):
            ids, lengths = columns.id_lists(chunk, self.name)
            return ids.each(), lengths
        return None

    @property
    def identifies(self) -> bool:
        """Whether each cell can be an id. A list, such as genres, then counts as one."""
        return self.keys is not None and not self.amount and not self.dated

    @property
    def single(self) -> bool:
        """Whether it can be a column of ids."""
        return self.identifies and self.lists is None

    def follows(self, other: "Column") -> bool:
        """Whether the same id of `other` always comes with the same value here, and that is no accident."""
        if self.keys is None or other.keys is None or self.distinct < 2:
            return False
        pairs = len(np.unique(np.stack([self.keys, other.keys])[:, other.keys != NULL_KEY], axis=1).T)
        repeats = len(self.keys) - other.distinct
        return repeats >= 5 and pairs - other.distinct <= 0.02 * repeats


def profile(file: File, names: list[str] | None = None) -> tuple[dict[str, Column], bool]:
    """The columns of the file's first rows, and whether the file itself names them."""
    options = Source(columns=names)
    with opened(file, names or [], options) as reader:
        named = reader.names[:1] != ["column_1"] and not names
        names = [name for name in dict.fromkeys([*reader.names, *file.partitions]) if name]
    for chunk in islice(read([file], names, options), 1):
        return {name: Column(name, chunk.piece(0, _ROWS)) for name in names}, named
    raise UserError(f"{file.path} has no rows")
