"""The encoded log. Each user's events are stored once, and a sample's history is a slice of them."""

from dataclasses import replace

import numpy as np

from dinrec.inputs.config import AGE, Schema
from dinrec.inputs.errors import UserError
from dinrec.inputs.fields.encoding import Encoding
from dinrec.inputs.fields.keys import NULL_KEY
from dinrec.inputs.samples import Array, Lists, Samples, offsets_of, ranges
from dinrec.inputs.sources.events.histories import Histories, LogFacts
from dinrec.inputs.sources.events.timeline import age_rows
from dinrec.inputs.storage.store import Store


class EventLog:
    def __init__(self, schema: Schema, encoding: Encoding) -> None:
        assert schema.events
        self._schema, self._config, self.encoding = schema, schema.events, encoding
        self.facts = facts = LogFacts.of(encoding.folder, timed=bool(schema.events.time))
        self._histories = Histories.open(encoding.folder, facts.has_rests) if facts.has_events else None
        self.catalogue = Store(encoding.folder / "catalogue").samples
        """A sample per item, with the item's key as its group."""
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
