"""Candidates for a model of an event log: a user and an item, whose history and features are looked up."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from dinrec.inputs.config import Schema
from dinrec.inputs.errors import UserError
from dinrec.inputs.fields.encoding import Encoding
from dinrec.inputs.fields.keys import NULL_KEY, locate
from dinrec.inputs.fields.kinds import Field
from dinrec.inputs.fields.parsing import gather, parse_fields
from dinrec.inputs.reading import columns
from dinrec.inputs.reading.chunk import Chunk
from dinrec.inputs.reading.dates import Clock
from dinrec.inputs.reading.stream import read
from dinrec.inputs.samples import Array, Lists, Samples, offsets_of, run_starts
from dinrec.inputs.sources.events.columns import context_features, present_keys
from dinrec.inputs.sources.events.histories import Histories
from dinrec.inputs.sources.events.log import EventLog
from dinrec.inputs.sources.events.renamed import refuse_renamed_times
from dinrec.inputs.sources.events.spelling import raw_ids_from_log
from dinrec.inputs.sources.events.times import Times, read_times
from dinrec.inputs.sources.request import Request, RequestColumns
from dinrec.inputs.sources.source import Featurizer, Files, RawIds
from dinrec.inputs.system.prefetch import prefetched

_EVENTS_PER_CHUNK = 1 << 21


class EventFeaturizer(Featurizer):
    """Without a time, a candidate sees its user's newest events.

    An item that the log doesn't know takes its id features from its row or request, where that has them.
    """

    def __init__(self, schema: Schema, encoding: Encoding) -> None:
        super().__init__(schema, encoding)
        assert schema.events
        self._config = config = schema.events
        self._log = EventLog(schema, encoding)
        self._context = context_features(schema)
        self._clock = Clock(config.time, config.day_first, list) if config.time else None
        timed = {config.time: "time"} if config.time else {}
        described = {name: "id" for name in config.item_features if name in schema.named("id")}
        history = dict.fromkeys(filter(None, (config.item, config.behaviour)), "id")
        self.columns = RequestColumns(
            required={name: schema.all_features[name].kind for name in (config.item, *self._context)},
            optional={config.user: "id"} | timed | described,
            history=history | timed if config.ages else history,
            needs_history=False,
        )

    def _rows(self, files: Files, labelled: bool) -> Iterator[Samples]:
        config = self._config
        label = (config.label or "label") if labelled else None
        wanted = list(dict.fromkeys([config.user, config.item, *self._context, *filter(None, [label])]))
        optional = [*self._log.catalogue.ids, *filter(None, [config.time])]
        if scale := self._log.facts.times:
            for file in files:
                refuse_renamed_times(file, [*wanted, *optional], config, scale)
        chunks = partial(read, files, wanted, config, optional)
        clock = Clock(config.time, config.day_first, chunks) if config.time else None
        size = max(1, _EVENTS_PER_CHUNK // config.max_length)
        pieces = (chunk.piece(start, size) for chunk in chunks() for start in range(0, len(chunk.rows), size))
        return prefetched(partial(self._encode, clock=clock, label=label), pieces)

    def _encode(self, chunk: Chunk, clock: Clock | None, label: str | None) -> Samples:
        samples = self._after_logged_events(chunk, parse_fields(chunk, self._context, self.schema), clock)
        return replace(samples, label=columns.labels(chunk, label)) if label else samples

    def _request(self, request: Request) -> Samples:
        candidates = request.candidates([self._config.item, *self.columns.optional])
        context = request.fields(self._context)
        if request.has_history:
            return self._after_given_events(candidates, context, request.events(self.columns.history))
        if not request.has(self._config.user):
            raise UserError(f"context.{self._config.user}: this is required where there is no history")
        return self._after_logged_events(candidates, context, self._clock)

    def _after_logged_events(self, candidates: Chunk, context: Mapping[str, Field], clock: Clock | None) -> Samples:
        events, users = self._log.histories, present_keys(candidates, self._config.user)
        user, known = locate(events.users, users)
        first = events.offsets[user]
        end = np.where(known, events.offsets[user + 1], first)
        return replace(self._seeing(events, first, end, candidates, context, clock), group=users)

    def _after_given_events(self, candidates: Chunk, context: Mapping[str, Field], history: Chunk) -> Samples:
        """With times, the events may be in any order."""
        count = len(history.rows)
        if times := self._times(history, self._clock):
            order = np.lexsort((times.rest, times.value))
        else:
            times, order = Times.coarse(np.full(count, -np.inf)), np.arange(count)
        fields = self._items(history).ids
        if behaviour := self._config.behaviour:
            fields[behaviour] = self.encoding.rows(behaviour, columns.ids(history, behaviour).each())
        fields = {name: rows[order] for name, rows in fields.items()}
        events = Histories(np.zeros(1, np.uint64), np.array([0, count]), times.value[order], times.rest[order], fields)
        first = np.zeros(len(candidates.rows), np.int64)
        return self._seeing(events, first, first + count, candidates, context, self._clock)

    def _seeing(
        self,
        events: Histories,
        first: Array,
        end: Array,
        candidates: Chunk,
        context: Mapping[str, Field],
        clock: Clock | None,
    ) -> Samples:
        """The candidates, each after those of the events `first:end` that came before its time."""
        encoded = self.encoding.encode(gather(len(first), context, {}, self.schema))
        if times := self._times(candidates, clock):
            time, end = times.value, events.before(first, end, times)
        else:  # Ages then count from the end of the log, or from a later event.
            scale, has_events = self._log.facts.times, end > first
            time = np.full(len(end), scale.latest if scale else 0.0)
            time[has_events] = np.maximum(time[has_events], events.time[end[has_events] - 1])
        # A user's candidates usually follow one another, and then share a history.
        starts = run_starts(end) | run_starts(first)
        if self._config.ages:
            starts |= run_starts(time)
        lengths = np.minimum(end - first, self._config.max_length)
        spans = {"end": end[starts], "length": lengths[starts], "time": time[starts]}
        if spans["length"].sum() > _EVENTS_PER_CHUNK:
            raise UserError(f"candidates: their different histories are over the limit of {_EVENTS_PER_CHUNK:,} events")
        return self._log.assemble(encoded, self._items(candidates), spans, np.cumsum(starts) - 1, events)

    def _times(self, chunk: Chunk, clock: Clock | None) -> Times | None:
        """In the log's own unit, if the chunk has any."""
        facts = self._log.facts
        if not (clock and facts.times and clock.column in chunk.rows.column_names):
            return None
        times, possible = facts.times.convert(read_times(chunk, clock, facts.exact))
        columns.require(chunk, clock.column, possible, f"the model's times are {facts.times}")
        return times if facts.exact else Times.coarse(times.value)

    def _items(self, chunk: Chunk) -> Samples:
        catalogue = self._log.catalogue
        index, known = locate(catalogue.group, present_keys(chunk, self._config.item))
        items, new = catalogue.take(index), np.flatnonzero(~known)
        for name, rows in items.ids.items():
            given = name in chunk.rows.column_names
            keys = columns.ids(chunk, name).each()[new] if given else np.full(len(new), NULL_KEY)
            rows[new] = self.encoding.rows(name, keys)
        items.numbers[new] = np.repeat([0, 1], items.numbers.shape[1] // 2)  # missing
        bags = {
            name: Lists(offsets_of(bag.lengths * known), {name: bag.values[name][np.repeat(known, bag.lengths)]})
            for name, bag in items.bags.items()
        }
        return replace(items, bags=bags)

    def raw_ids(self, files: Files, samples: dict[int, Samples]) -> list[RawIds]:
        return raw_ids_from_log(list(samples.values()), self.schema, self.encoding)

    def candidate_keys(self, feature: str, files: Files, chunks: Iterable[Samples]) -> Array:
        return np.concatenate([chunk.pointers["item_key"] for chunk in chunks])

    def finish_export(self, folder: Path, with_histories: bool) -> None:
        self._log.facts.model_copy(update={"has_events": with_histories}).save(folder)

    def describe(self) -> dict[str, Any]:
        facts = self._log.facts
        return {"with_histories": facts.has_events, "times": facts.times and asdict(facts.times)}

    def has_unknown_user(self, samples: Samples) -> bool:
        _, known = locate(self._log.histories.users, samples.group)
        return not known.all()
