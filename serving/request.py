"""One history with many candidates, through the encoding that training used."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from dinrec.inputs.config import Schema
from dinrec.inputs.encoding import Encoding
from dinrec.inputs.errors import UserError
from dinrec.inputs.events.columns import context_features
from dinrec.inputs.events.log import EventLog
from dinrec.inputs.parsing import parse_chunk
from dinrec.inputs.reading.chunk import Chunk
from dinrec.inputs.reading.tables import as_array, as_list, as_table, is_null, is_table
from dinrec.inputs.samples import Samples


class Requests:
    """The three mappings say which columns a request may have, each with its kind."""

    def __init__(self, schema: Schema, encoding: Encoding) -> None:
        self._schema, self._encoding = schema, encoding
        self._log = EventLog(schema, encoding) if schema.events else None
        kinds: dict[str, str] = {name: feature.kind for name, feature in schema.all_features.items()}
        if events := schema.events:
            timed = {events.time: "time"} if events.time else {}
            described = {name: "id" for name in events.item_features if kinds[name] == "id"}
            self.required = {name: kinds[name] for name in (events.item, *context_features(schema))}
            self.optional = {events.user: "id"} | timed | described
            self.history = dict.fromkeys(filter(None, (events.item, events.behaviour)), "id")
            self.history |= timed if events.ages else {}
        else:
            self.required, self.optional = kinds, {}
            self.history = {column: "id" for history in schema.histories.values() for column in history.columns}
        # One request is too little evidence that ids which training took are slates or vectors.
        self._options = schema.source.model_copy(update={"plain_ids": [*kinds, *self.optional, *self.history]})

    def encode(
        self,
        history: Mapping[str, Sequence[Any]] | None,
        candidates: Sequence[Mapping[str, Any]],
        context: Mapping[str, Any],
    ) -> Samples:
        """Without a history, a model of an event log takes its user's from that log."""
        candidates = candidate_rows(candidates)
        columns = self._columns(candidates, _mapping(context, "context"))
        events = {} if history is None else _mapping(history, "history")
        if history is not None or not self._log:
            _require_keys("history", events, self.history, self.history)
        lists = {name: _array(_events(values, name), self.history[name]) for name, values in events.items()}
        if self._log:
            return self._from_log(self._log, columns, None if history is None else lists)
        for name, values in lists.items():  # the first row alone has it
            columns[name] = pa.ListArray.from_arrays(
                np.minimum(np.arange(len(candidates) + 1), 1) * len(values), values
            )
        samples = self._encoding.encode(parse_chunk(self._schema, False, self._chunk("request", columns)))
        histories = {name: lists.take(np.arange(1)) for name, lists in samples.histories.items()}
        return replace(samples, histories=histories, owner=np.zeros(len(samples), np.int64))

    def _columns(self, candidates: Sequence[Mapping[str, Any]], context: Mapping[str, Any]) -> dict[str, pa.Array]:
        known, columns = self.required | self.optional, {}
        _require_keys("context", context, known, {})
        _require_keys("candidates", dict.fromkeys(key for candidate in candidates for key in candidate), known, {})
        for name, kind in known.items():
            lacking = [] if name in context else [i for i, candidate in enumerate(candidates) if name not in candidate]
            if lacking and name in self.required:
                raise UserError(f"candidates.{lacking[0]}.{name}: this is required, here or in context")
            if len(lacking) < len(candidates):
                columns[name] = _array([candidate.get(name, context.get(name)) for candidate in candidates], kind)
        return columns

    def _from_log(self, log: EventLog, columns: dict[str, pa.Array], history: dict[str, pa.Array] | None) -> Samples:
        events = self._schema.events
        assert events
        if history is None:
            if events.user not in columns:
                raise UserError(f"context.{events.user}: this is required where there is no history")
            return log.given(self._chunk("request", columns))
        if len({len(values) for values in history.values()}) > 1:
            raise UserError(f"history: {', '.join(history)} must be equally long")
        columns.setdefault(events.user, pa.array([""] * len(columns[events.item])))
        return log.after(self._chunk("history", history), self._chunk("request", columns))

    def _chunk(self, name: str, columns: dict[str, pa.Array]) -> Chunk:
        return Chunk(pa.record_batch(columns), name, self._options)


def _require_keys(place: str, given: Mapping[str, Any], known: Mapping[str, str], required: Mapping[str, str]) -> None:
    if unknown := [name for name in given if name not in known]:
        raise UserError(f"{place}.{unknown[0]}: unknown; the model takes {', '.join(known)}")
    if missing := [name for name in required if name not in given]:
        raise UserError(f"{place}.{missing[0]}: this is required")


def candidate_rows(candidates: Any) -> list[Mapping[str, Any]]:
    """Candidates come as a list of mappings, or as a table or a frame with a row for each."""
    if is_table(candidates):
        return as_table(candidates).to_pylist()
    rows = as_list(candidates, "candidates")
    return [row if isinstance(row, dict) else _mapping(row, f"candidates.{i}") for i, row in enumerate(rows)]


def _mapping(given: Any, place: str) -> Mapping[str, Any]:
    if hasattr(given, "columns") and is_table(given):
        return as_table(given).to_pydict()
    if not hasattr(given, "items"):
        raise UserError(f"{place}: expected a mapping of columns to values, found {given!r:.100}")
    return dict(given.items())


def _events(values: Any, column: str) -> list[Any]:
    """A null list is empty, as in a file."""
    return [] if is_null(values) else as_list(values, f"history.{column}")


def _array(values: Sequence[Any], kind: str) -> pa.Array:
    if kind == "number":
        with suppress(pa.ArrowException, OverflowError):
            return pa.array(values, pa.float64())
    return as_array(values)
