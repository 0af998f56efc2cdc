"""One split of an event log: each target, followed by its negatives."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from dinrec.inputs.config import EventsConfig, Schema
from dinrec.inputs.fields.encoding import Encoding
from dinrec.inputs.fields.keys import scramble
from dinrec.inputs.samples import Array, Samples, run_starts
from dinrec.inputs.sources.events.log import EventLog
from dinrec.inputs.sources.events.negatives import Negatives, negatives_folder
from dinrec.inputs.sources.events.timeline import SPLITS
from dinrec.inputs.storage.split import Split
from dinrec.inputs.storage.store import Store


class EventSplit(Split):
    """A user who has touched every item has no negatives. Their rows get weight 0, which makes them filler."""

    def __init__(self, folder: Path, log: EventLog, config: EventsConfig) -> None:
        unit = config.samples_per_target
        self._targets, self._log, self.unit = Store(folder), log, unit
        self._negatives = Negatives(folder.with_name(negatives_folder(folder.name, config))) if unit > 1 else None
        self._held_out = folder.name != "train"
        self._salt = SPLITS.index(folder.name) << 56
        self.digest, self.shares_histories = self._targets.digest, unit > 1

    def __len__(self) -> int:
        return len(self._targets) * self.unit

    def take(self, rows: Array, draw: int = 0) -> Samples:
        target, slot = np.divmod(rows, self.unit)
        new = run_starts(target)
        targets, owner, weight = self._targets.take(target[new]), np.cumsum(new) - 1, self.weights(rows)
        items, drawn = targets.pointers["item"][owner], np.flatnonzero((slot > 0) & (weight > 0))
        if self._negatives:
            dice = scramble(scramble(rows[drawn] + self._salt) + np.uint64(draw))
            items[drawn] = self._negatives.draw(targets.group[owner[drawn]].astype(np.int64), dice)
        samples = self._log.assemble(targets.take(owner), self._log.catalogue.take(items), targets.pointers, owner)
        # Keys say which rows two runs were measured on, whatever their vocabularies.
        keys = {"item_key": self._log.catalogue.group[items]} if self._held_out else {}
        return replace(samples, label=samples.label * (slot == 0), weight=weight, pointers=keys)

    def weights(self, rows: Array) -> Array:
        if self._negatives is None:
            return np.ones(len(rows), np.float32)
        users = self._targets.samples.group[rows // self.unit]
        return ((rows % self.unit == 0) | (self._negatives.free[users] > 0)).astype(np.float32)

    def release(self) -> None:
        self._log.histories.release()
        if self._negatives:
            self._negatives.release()

    def labels(self, rows: Array) -> Array:
        return self._targets.labels(rows // self.unit) * (rows % self.unit == 0)

    def requests(self, rows: Array) -> Array:
        return rows // self.unit

    def spans(self, history: str, rows: Array) -> tuple[Array, Array]:
        end, length = (self._targets.samples.pointers[name][rows // self.unit] for name in ("end", "length"))
        return end - length, length

    def events(self, history: str) -> dict[str, Array]:
        return self._log.histories.fields


def open_splits(folder: Path, schema: Schema, encoding: Encoding) -> dict[str, Split]:
    assert schema.events
    log = EventLog(schema, encoding)
    return {name: EventSplit(folder / name, log, schema.events) for name in SPLITS if (folder / name).exists()}
