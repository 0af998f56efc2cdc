"""The encoded log. Each user's events are stored once, and a sample's history is a slice of them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa

from dinrec.inputs.config import AGE, Schema
from dinrec.inputs.encoding import Encoding
from dinrec.inputs.events.columns import context_features, keyed_columns, keyed_samples, present_keys
from dinrec.inputs.events.negatives import search_within
from dinrec.inputs.events.timeline import age_rows
from dinrec.inputs.keys import NULL_KEY, locate
from dinrec.inputs.mapped import Arrays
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
        self._schema, self._config, self._encoding = schema, schema.events, encoding
        arrays = Arrays(encoding.folder / "log")
        self._users, self._offsets, self._time = (arrays[name,] for name in ("users", "offsets", "time"))
        self.fields, self.release = arrays.under("fields"), arrays.release
        self.catalogue = Store(encoding.folder / "catalogue").samples
        """A sample per item, with the item's key as its group."""
        self._clock = Clock(time, schema.events.day_first, list) if (time := schema.events.time) else None
        self._of_candidates = {AGE: np.zeros(1, np.int32)} if schema.events.ages else {}
        if behaviour := schema.events.behaviour:
            self._of_candidates[behaviour] = encoding.rows(behaviour, np.array([NULL_KEY]))

    def assemble(self, context: Samples, items: Samples, spans: dict[str, Array], owner: Array) -> Samples:
        """Candidates from their context and item. `spans` has each history's `end`, `length` and `time`."""
        schema, length = self._schema, spans["length"]
        positions = ranges(spans["end"] - length, length)
        fields = {name: ids.take(positions) for name, ids in self.fields.items()}
        if self._config.ages:
            fields[AGE] = age_rows(np.repeat(spans["time"], length) - self._time.take(positions))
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
        chunks = partial(read, files, wanted, config, optional)
        clock = Clock(config.time, config.day_first, chunks) if config.time else None
        size = max(1, _EVENTS_PER_CHUNK // config.max_length)
        pieces = (chunk.piece(start, size) for chunk in chunks() for start in range(0, len(chunk.rows), size))
        return ahead(partial(self.given, clock=clock, label=label), pieces)

    def after(self, history: Chunk, candidates: Chunk) -> Samples:
        """Candidates that share a history which is given as rows of events, and not taken from the log."""
        config, samples = self._config, self.given(candidates)
        history = history.piece(max(0, len(history.rows) - config.max_length), config.max_length)
        fields = self._items(history).ids
        if config.behaviour:
            fields[config.behaviour] = self._encoding.rows(
                config.behaviour, columns.ids(history, config.behaviour).each()
            )
        if config.ages and self._clock:
            fields[AGE] = age_rows((self._clock(candidates)[0] - self._clock(history)).clip(0))
        events = Lists(np.array([0, len(history.rows)]), {name: fields[name] for name in self._schema.fields("events")})
        return replace(samples, histories={"events": events}, owner=np.zeros(len(samples), np.int64))

    def given(self, chunk: Chunk, clock: Clock | None = None, label: str | None = None) -> Samples:
        """One chunk of `candidates`."""
        schema, config, clock = self._schema, self._config, clock or self._clock
        users, features = present_keys(chunk, config.user), context_features(schema)
        table = pa.record_batch({"who": users, **keyed_columns(chunk, features, schema)})
        targets = self._encoding.encode(parse_keyed(keyed_samples(table, features, schema), schema))
        user, known = locate(self._users, users)
        first = self._offsets[user]
        end = np.where(known, self._offsets[user + 1], first)
        if clock and clock.column in chunk.rows.column_names:
            time = clock(chunk)
            end = search_within(self._time, first, end, time, inclusive=False)
        elif config.ages:
            raise chunk.error(config.time or "", "is missing, and the events' ages are counted from it")
        else:
            time = np.zeros(len(users))
        pointers = {"end": end, "length": np.minimum(end - first, config.max_length), "time": time}
        # A user's candidates usually follow one another, and then share a history.
        new = (np.diff(end, prepend=-1) != 0) | (np.diff(first, prepend=-1) != 0) | (np.diff(time, prepend=np.nan) != 0)
        labels = columns.labels(chunk, label) if label else targets.label
        spans = {name: values[new] for name, values in pointers.items()}
        return self.assemble(replace(targets, group=users, label=labels), self._items(chunk), spans, np.cumsum(new) - 1)

    def _items(self, chunk: Chunk) -> Samples:
        index, known = locate(self.catalogue.group, present_keys(chunk, self._config.item))
        items, new = self.catalogue.take(index), np.flatnonzero(~known)
        for name, rows in items.ids.items():
            given = name in chunk.rows.column_names
            keys = columns.ids(chunk, name).each()[new] if given else np.full(len(new), NULL_KEY)
            rows[new] = self._encoding.rows(name, keys)
        items.numbers[new] = np.repeat([0, 1], items.numbers.shape[1] // 2)  # missing
        bags = {
            name: Lists(offsets_of(bag.lengths * known), {name: bag.values[name][np.repeat(known, bag.lengths)]})
            for name, bag in items.bags.items()
        }
        return replace(items, bags=bags)
