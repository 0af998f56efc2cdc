"""A request to rank: one history, its candidates, and the context that they share."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from dinrec.inputs.config import SourceConfig
from dinrec.inputs.errors import UserError
from dinrec.inputs.fields.kinds import KINDS, Field
from dinrec.inputs.reading.chunk import Chunk
from dinrec.inputs.reading.tables import as_array, as_list, as_table, is_null, is_table
from dinrec.inputs.samples import Array


class RequestColumns(NamedTuple):
    """The columns that a model's requests have, each with its kind."""

    required: dict[str, str]
    optional: dict[str, str]
    history: dict[str, str]
    needs_history: bool


class Request:
    """Its keys are checked on arrival. A value is parsed once, however many candidates share it."""

    def __init__(
        self, history: Any, candidates: Any, context: Any, columns: RequestColumns, options: SourceConfig
    ) -> None:
        self._kinds = columns.required | columns.optional
        self._candidates = candidate_rows(candidates)
        self._context = _mapping(context, "context")
        self._in_candidates = dict.fromkeys(key for candidate in self._candidates for key in candidate)
        _refuse_unknown("context", self._context, self._kinds)
        _refuse_unknown("candidates", self._in_candidates, self._kinds)
        for name in columns.required:
            self._require(name)
        self.has_history = history is not None or columns.needs_history
        self._events = _history_columns(history, columns.history) if self.has_history else {}
        # One request is too little evidence that ids which training took are slates or vectors.
        self._options = options.model_copy(update={"plain_ids": [*self._kinds, *columns.history]})

    def __len__(self) -> int:
        return len(self._candidates)

    def has(self, name: str) -> bool:
        return name in self._context or name in self._in_candidates

    def fields(self, features: Iterable[str]) -> dict[str, Field]:
        """These features, for each candidate."""
        fields = {}
        for name in features:
            values, choice = self._values(name)
            parsed = KINDS[self._kinds[name]].parse(self._chunk("request", {name: values}), name)
            fields[name] = parsed.take(choice)
        return fields

    def candidates(self, names: Iterable[str]) -> Chunk:
        """Those of these columns that the request has, unparsed."""
        columns = {}
        for name in filter(self.has, names):
            values, choice = self._values(name)
            columns[name] = values.take(choice)
        return self._chunk("request", columns)

    def events(self, names: Iterable[str]) -> Chunk:
        """These columns of the history, with a row for each event."""
        columns = {name: self._events[name] for name in names}
        if len({len(values) for values in columns.values()}) > 1:
            lengths = ", ".join(f"{name} has {len(values):,}" for name, values in columns.items())
            raise UserError(f"history: {', '.join(columns)} must be equally long, but {lengths}")
        return self._chunk("history", columns)

    def _require(self, name: str) -> None:
        if name in self._context:
            return
        for number, candidate in enumerate(self._candidates):
            if name not in candidate:
                raise UserError(f"candidates.{number}.{name}: this is required, here or in context")

    def _values(self, name: str) -> tuple[pa.Array, Array]:
        """A column's values, and which of them each candidate has. The context's comes last."""
        if name not in self._in_candidates:
            return _array([self._context[name]], self._kinds[name]), np.zeros(len(self), np.int64)
        values = [candidate.get(name) for candidate in self._candidates]
        choice = np.arange(len(self))
        if name in self._context:
            values.append(self._context[name])
            choice[[name not in candidate for candidate in self._candidates]] = len(self)
        return _array(values, self._kinds[name]), choice

    def _chunk(self, place: str, columns: dict[str, pa.Array]) -> Chunk:
        return Chunk(pa.record_batch(columns), place, self._options)


def candidate_rows(candidates: Any) -> list[Mapping[str, Any]]:
    """Candidates come as a list of mappings, or as a table or a frame with a row for each."""
    if is_table(candidates):
        return as_table(candidates).to_pylist()
    rows = as_list(candidates, "candidates")
    return [row if isinstance(row, dict) else _mapping(row, f"candidates.{i}") for i, row in enumerate(rows)]


def _history_columns(history: Any, kinds: Mapping[str, str]) -> dict[str, pa.Array]:
    given = {} if history is None else _mapping(history, "history")
    _refuse_unknown("history", given, kinds)
    columns = {}
    for name, kind in kinds.items():
        if name not in given:
            raise UserError(f"history.{name}: this is required")
        events = [] if is_null(given[name]) else as_list(given[name], f"history.{name}")  # as in a file
        columns[name] = _array(events, kind)
    return columns


def _refuse_unknown(place: str, given: Iterable[str], known: Mapping[str, str]) -> None:
    if unknown := [name for name in given if name not in known]:
        raise UserError(f"{place}.{unknown[0]}: unknown; the model takes {', '.join(known)}")


def _mapping(given: Any, place: str) -> Mapping[str, Any]:
    if hasattr(given, "columns") and is_table(given):
        return as_table(given).to_pydict()
    if not hasattr(given, "items"):
        raise UserError(f"{place}: expected a mapping of columns to values, found {given!r:.100}")
    return dict(given.items())


def _array(values: Sequence[Any], kind: str) -> pa.Array:
    if kind == "number":
        with suppress(pa.ArrowException, OverflowError):
            return pa.array(values, pa.float64())
    return as_array(values)
