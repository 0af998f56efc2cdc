"""What a sample of one column looks like."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dinrec.inputs.errors import UserError
from dinrec.inputs.fields.keys import NULL_KEY
from dinrec.inputs.guess import names
from dinrec.inputs.reading import columns, spelling, tables
from dinrec.inputs.reading.chunk import Chunk
from dinrec.inputs.reading.dates import parse_times
from dinrec.inputs.reading.spelling import Misspelt
from dinrec.inputs.samples import Array

_PROSE = r"\pL,? \pL.*[,;]|[,;].*\pL,? \pL|\pL, \pL"
_INTERVAL = r"^(\[[^\]]*\)|\([^\[]*\])$"


@dataclass(eq=False)
class Column:
    name: str
    chunk: Chunk

    def called(self, *patterns: str) -> bool:
        """Whether any of the name's words matches."""
        return any(re.fullmatch(pattern, word) for pattern in patterns for word in self.words)

    def holds(self, pattern: str) -> bool:
        """Whether the name's main word matches: target_item_id holds items, and user_feature_2 holds no users."""
        return any(re.fullmatch(f"({pattern})(id)?", word) for word in names.essence(self.words)[-1:])

    @property
    def qualified(self) -> bool:
        """Whether the name says more than what the column holds, as parent_asin does."""
        return len(names.essence(self.words)) > 1

    @cached_property
    def words(self) -> list[str]:
        return names.words_of(self.name)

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
    def texts(self) -> list[str]:
        """The distinct values, if they are text."""
        if not columns.is_text(self.values):
            return []
        return pc.unique(pc.utf8_trim_whitespace(self.values.filter(~self.missing))).to_pylist()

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
    def codes(self) -> Array | None:
        """A number per row that is equal where the values are."""
        if self.keys is not None:
            return self.keys
        if not pa.types.is_nested(self.values.type):
            return pc.dictionary_encode(self.values, "encode").indices.to_numpy()
        if self.lists is None:
            return None
        keys, lengths = self.lists
        sums = np.concatenate([np.zeros(1, keys.dtype), keys.cumsum()])
        return np.diff(sums[np.append(0, lengths.cumsum())])

    @cached_property
    def distinct(self) -> int:
        return 0 if self.codes is None else len(np.unique(self.codes))

    @property
    def unique(self) -> bool:
        return self.distinct == len(self.values)

    @cached_property
    def fractional(self) -> bool:
        return self.numbers is not None and bool((self.numbers != self.numbers.round()).any())

    @property
    def binary(self) -> bool:
        return self.numbers is not None and not self.missing.any() and bool(np.isin(self.numbers, (0, 1)).all())

    @property
    def amount_by_name(self) -> bool:
        return self.called(names.AMOUNTS) and not self.called("id|level|code|type|group|class|bucket|range")

    @property
    def amount(self) -> bool:
        """A number to scale, not an id that happens to be written in digits."""
        return self.numbers is not None and (self.fractional or self.amount_by_name)

    @cached_property
    def dated(self) -> bool:
        """Dates, or numbers that look like times since 1970."""
        if self.missing.all():
            return False
        if self.numbers is not None:
            in_range = (
                ((self.numbers / unit > 8e8) & (self.numbers / unit < 2.2e9)).all() for unit in (1, 1e3, 1e6, 1e9)
            )
            as_digits = self.holds(names.TIMES) and ((self.numbers > 1900_0000) & (self.numbers < 2100_0000)).all()
            return bool(as_digits) or (any(in_range) and not self.called(".*id"))
        present = self.values.filter(~self.missing)[:1000]
        for day_first in (True, False):
            with suppress(Misspelt):
                return bool(np.isfinite(parse_times(present, None, lambda order=day_first: order)).all())  # type: ignore[misc]
        return False

    @cached_property
    def separator(self) -> str | None:
        """What stands between ids, if this is text that holds lists."""
        if not columns.is_text(self.values) or self.numbers is not None or self.dated:
            return None
        if pc.any(pc.match_substring_regex(self.values, _INTERVAL)).as_py():
            return None
        text = spelling.unbracketed(self.values.drop_null())
        if (told := self.chunk.options.list_separator) and spelling.contains(text, told):
            return told
        if pc.any(pc.match_substring_regex(text, _PROSE)).as_py():
            return "|" if pc.mean(pc.match_substring(text, "|").cast("f4")).as_py() > 0.2 else None
        with suppress(Misspelt):
            return spelling.list_separator(text)
        return None

    @cached_property
    def listed(self) -> bool:
        """Whether the cells hold lists, of ids or of anything else."""
        if not columns.is_text(self.values):
            return pa.types.is_nested(self.values.type)
        bracketed = pc.match_substring_regex(self.values.filter(~self.missing), r"(?s)^\s*\[.*\]\s*$")
        return bool(self.separator or pc.all(bracketed).as_py())

    @cached_property
    def lists(self) -> tuple[Array, Array] | None:
        """The keys in all lists, and each list's length, if they are lists of ids."""
        if not self.listed or self.measurements:
            return None
        with suppress(UserError):
            ids, lengths = columns.id_lists(self._as_lists, self.name)
            return ids.each(), lengths
        return None

    @cached_property
    def listed_keys(self) -> Array:
        """The distinct keys in its lists."""
        assert self.lists is not None
        return np.unique(self.lists[0])

    @cached_property
    def cells(self) -> pa.Array | None:
        """Each row's list, whatever it holds."""
        with suppress(UserError):
            return columns.split(self._as_lists, self.name)[0] if self.listed else None
        return None

    @cached_property
    def entries(self) -> "Column | None":
        """The entries of all lists, as one column."""
        if self.cells is None:
            return None
        rows = pa.record_batch({self.name: self.cells.flatten()})
        return Column(self.name, Chunk(rows, self.chunk.path, self.chunk.options))

    @property
    def measurements(self) -> bool:
        """Whether its lists hold times or amounts."""
        entries = self.entries
        if entries is None or entries.missing.all():
            return False
        timed = entries.holds("times?|timestamps?|ts|dates?")
        # Long numeric ids can look like times, and a history may be called clicks or views.
        dated = entries.dated and (timed or entries.numbers is None or not self.called(names.CODES, "items"))
        priced = entries.holds("prices?|amounts?|durations?|scores?|counts?|weights?|embedding|emb|vector|vec|mask")
        return dated or entries.fractional or (entries.numbers is not None and (timed or priced))

    @property
    def records(self) -> bool:
        """Whether each cell is a list of records."""
        return tables.is_list(self.values) and pa.types.is_struct(self.values.type.value_type)

    @cached_property
    def complaint(self) -> UserError | None:
        """Why the readers would refuse it as a list, or else as an id."""
        try:
            if self.listed:
                columns.id_lists(self._as_lists, self.name)
            elif self.numbers is None:
                columns.ids(self.chunk, self.name)
        except UserError as error:
            return error
        return None

    @property
    def identifies(self) -> bool:
        """Whether each cell can be an id. A list, such as genres, then counts as one."""
        return self.keys is not None and not self.amount and not self.dated

    @property
    def single(self) -> bool:
        """Whether it can be a column of ids."""
        return self.identifies and not self.listed

    def follows(self, other: "Column | None") -> bool:
        """Whether the same id of `other` always comes with the same value here, and that is no accident."""
        if other is None or self.codes is None or other.keys is None:
            return False
        order = np.argsort(other.keys, kind="stable")
        owners, codes = other.keys[order], self.codes[order]
        repeats = (owners[1:] == owners[:-1]) & (owners[1:] != NULL_KEY)
        changes = np.count_nonzero(repeats & (codes[1:] != codes[:-1]))
        shares = np.unique(codes, return_counts=True)[1] / len(codes)
        by_chance = repeats.sum() * (1 - (shares**2).sum())
        return bool(by_chance >= 4 and changes <= 0.02 * by_chance)

    @cached_property
    def _as_lists(self) -> Chunk:
        return replace(self.chunk, options=self.chunk.options.model_copy(update={"list_separator": self.separator}))
