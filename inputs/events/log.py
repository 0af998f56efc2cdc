"""The encoded log. Each user's events are stored once, and a sample's history is a slice of them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa

from dinrec.inputs.config import AGE, Schema
from dinrec.inputs.encoding import Encoding
from dinrec.inputs.errors import UserError
from dinrec.inputs.events.columns import context_features, keyed_columns, keyed_samples, present_keys
from dinrec.inputs.events.histories import Histories, LogFacts
from dinrec.inputs.events.renamed import refuse_renamed_times
from dinrec.inputs.events.timeline import age_rows
from dinrec.inputs.events.times import Times, read_times
from dinrec.inputs.keys import NULL_KEY, locate
from dinrec.inputs.parsing import parse_keyed
from dinrec.inputs.prefetch import ahead
from dinrec.inputs.reading import columns
from dinrec.inputs.reading.chunk import Chunk
from dinrec.inputs.reading.dates import Clock
from dinrec.inputs.reading.files import File, InMemory
from dinrec.inputs.reading.stream import read
from dinrec.inputs.samples import Array, Lists, Samples, offsets_of, ranges
from dinrec.inputs.store import Store

_EVENTS_PER_CHUNK = 1 << 21


class EventLog:
    def __init__(self, schema: Schema, encoding: Encoding) -> None:
        assert schema.events
        self._schema, self._config, self.encoding = schema, schema.events, encoding
        self.facts = facts = LogFacts.of(encoding.folder, timed=bool(schema.events.time))
        self._histories = Histories.open(encoding.folder, facts.has_rests) if facts.has_events else None
        self.catalogue = Store(encoding.folder / "catalogue").samples
        """A sample per item, with the item's key as its group."""
        self._clock = Clock(time, schema.events.day_first, list) if (time := schema.events.time) else None
        self._of_candidates = {AGE: np.zeros(1, np.int32)} if schema.events.ages else {}
        if behaviour := schema.events.behaviour:
            self._of_candidates[behaviour] = encoding.rows(behaviour, np.array([NULL_KEY]))

    @property
    def histories(self) -> Histories:
        if not self._histories:
            raise UserError(
                "this model holds no users' events, so it can't look a history up. Send `history` with a request to "
                "rank, or export the run again with --with-histories (in Python, with_histories=True)."
            )
        return self._histories

    def knows(self, users: Array) -> Array:
        """Which of these keys are of users of the log."""
        return locate(self.histories.users, users)[1]

    def assemble(
        self, context: Samples, items: Samples, spans: dict[str, Array], owner: Array, events: Histories | None = None
    ) -> Samples:
        """Candidates from their context and item. `spans` has each history's `end`, `length` and `time`."""
        schema, length, events = self._schema, spans["length"], events or self.histories
        positions = ranges(spans["end"] - length, length)
        fields = {name: ids.take(positions) for name, ids in events.fields.items()}
        if self._config.ages:
            fields[AGE] = age_rows(np.repeat(spans["time"], length) - events.time.take(positions))
        ids = context.ids | items.ids | {name: row.repeat(len(owner)) for name, row in self._of_candidates.items()}
        of_item = np.tile([name in self._config.item_features for name in schema.named("number")], 2)
        return replace(
            context,
            ids={name: ids[name] for name in schema.named("id")},
            bags={name: (context.bags | items.bags)[name] for name in schema.named("bag")},
            histories={"events": Lists(offsets_of(length), {name: fields[name] for name in schema.fields("events")})},
            numbers=np.where(of_item, items.numbers, context.numbers),
            owner=owner,
            pointers={},
        )

    def candidates(self, files: Sequence[File | InMemory], *, labelled: bool) -> Iterator[Samples]:
        """Rows of a user, an item and any context. Without a time, a row gets its user's newest events.

        An item that the log doesn't know takes its id features from the row, where that has them.
        """
        config, label = self._config, (self._config.label or "label") if labelled else None
        wanted = list(
            dict.fromkeys([config.user, config.item, *context_features(self._schema), *filter(None, [label])])
        )
        optional = [*self.catalogue.ids, *filter(None, [config.time])]
        if self.facts.times:
            for file in files:
                refuse_renamed_times(file, [*wanted, *optional], config, self.facts.times)
        chunks = partial(read, files, wanted, config, optional)
        clock = Clock(config.time, config.day_first, chunks) if config.time else None
        size = max(1, _EVENTS_PER_CHUNK // config.max_length)
        pieces = (chunk.piece(start, size) for chunk in chunks() for start in range(0, len(chunk.rows), size))
        return ahead(partial(self.given, clock=clock, label=label), pieces)

    def after(self, history: Chunk, candidates: Chunk) -> Samples:
        """Candidates whose history is given as rows of events, and not taken from the log.

        With times, the events may be in any order, and each candidate sees those before its own time.
        """
        config, count = self._config, len(history.rows)
        if times := self._times(history, self._clock):
            order = np.lexsort((times.rest, times.value))
        else:
            times, order = Times.coarse(np.full(count, -np.inf)), np.arange(count)
        fields = self._items(history).ids
        if config.behaviour:
            fields[config.behaviour] = self.encoding.rows(
                config.behaviour, columns.ids(history, config.behaviour).each()
            )
        fields = {name: rows[order] for name, rows in fields.items()}
        events = Histories(np.zeros(1, np.uint64), np.array([0, count]), times.value[order], times.rest[order], fields)
        first = np.zeros(len(candidates.rows), np.int64)
        return self._seeing(events, first, first + count, candidates, self._times(candidates, self._clock))

    def given(self, chunk: Chunk, clock: Clock | None = None, label: str | None = None) -> Samples:
        """One chunk of `candidates`."""
        events, users = self.histories, present_keys(chunk, self._config.user)
        user, known = locate(events.users, users)
        first = events.offsets[user]
        end = np.where(known, events.offsets[user + 1], first)
        samples = self._seeing(events, first, end, chunk, self._times(chunk, clock or self._clock))
        return replace(samples, group=users, label=columns.labels(chunk, label) if label else samples.label)

    def _seeing(self, events: Histories, first: Array, end: Array, chunk: Chunk, times: Times | None) -> Samples:
        """The chunk's candidates, each after those of the events `first:end` that came before its time."""
        schema, features = self._schema, context_features(self._schema)
        table = pa.record_batch({"first": first, **keyed_columns(chunk, features, schema)})
        context = self.encoding.encode(parse_keyed(keyed_samples(table, features, schema), schema))
        if times:
            time, end = times.value, events.before(first, end, times)
        else:  # Ages then count from the end of the log, or from a later event.
            time = np.full(len(end), self.facts.times.latest if self.facts.times else 0.0)
            time[end > first] = np.maximum(time[end > first], events.time[end[end > first] - 1])
        # A user's candidates usually follow one another, and then share a history.
        new = (np.diff(end, prepend=-1) != 0) | (np.diff(first, prepend=-1) != 0)
        if self._config.ages:
            new |= np.diff(time, prepend=np.nan) != 0
        spans = {"end": end[new], "length": np.minimum(end - first, self._config.max_length)[new], "time": time[new]}
        if spans["length"].sum() > _EVENTS_PER_CHUNK:
            raise UserError(f"candidates: their different histories are over the limit of {_EVENTS_PER_CHUNK:,} events")
        return self.assemble(context, self._items(chunk), spans, np.cumsum(new) - 1, events)

    def _times(self, chunk: Chunk, clock: Clock | None) -> Times | None:
        """In the log's own unit, if the chunk has any."""
        if not (clock and self.facts.times and clock.column in chunk.rows.column_names):
            return None
        times, possible = self.facts.times.convert(read_times(chunk, clock, self.facts.exact))
        columns.require(chunk, clock.column, possible, f"the model's times are {self.facts.times}")
        return times if self.facts.exact else Times.coarse(times.value)

    def _items(self, chunk: Chunk) -> Samples:
        index, known = locate(self.catalogue.group, present_keys(chunk, self._config.item))
        items, new = self.catalogue.take(index), np.flatnonzero(~known)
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
