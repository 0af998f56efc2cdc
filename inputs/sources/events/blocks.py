"""The work on a block of whole users that doesn't depend on earlier blocks, and so can be done in any thread."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dinrec.inputs.config import Schema
from dinrec.inputs.reading import columns
from dinrec.inputs.reading.chunk import Chunk
from dinrec.inputs.samples import Array, Lists, Samples
from dinrec.inputs.sources.events.columns import column_of, context_features, keyed_samples
from dinrec.inputs.sources.events.counts import BlockCounter
from dinrec.inputs.sources.events.negatives import touched_items
from dinrec.inputs.sources.events.sorting import SortedLog
from dinrec.inputs.sources.events.timeline import SPLITS, Timeline, lay_out
from dinrec.inputs.system.compiled import take


class Block(NamedTuple):
    events: pa.RecordBatch
    item: Array
    """Each event's place in the catalogue."""
    timeline: Timeline
    wanted: int
    targets: list[Samples]
    """Of each split. They count users and events from the block's first."""
    counter: BlockCounter
    touched: Lists | None


class BlockMaker:
    def __init__(self, schema: Schema, source: SortedLog, item_keys: Array, cuts: Array) -> None:
        """`item_keys` are the catalogue's, and `cuts` the times at which valid and test begin."""
        assert schema.events
        self.schema, self.config, self.source, self.cuts = schema, schema.events, source, cuts
        order = np.argsort(source.item_keys)  # a search for sorted keys is several times as fast
        self.item_of_code = np.empty(len(order), np.int32)
        self.item_of_code[order] = np.searchsorted(item_keys, source.item_keys[order])
        self.behaviours_found = np.zeros(len(self.config.targets or []), bool)

    def make(self, block: pa.RecordBatch) -> Block:
        config, time = self.config, block["time"].to_numpy()
        item = take(self.item_of_code, block["item"].to_numpy())
        label = block["label"].to_numpy() if config.label else None
        rest = block["rest"].to_numpy() if self.source.has_rests else None
        wanted = self._wanted(block)
        timeline = lay_out(block["who"].to_numpy(), time, rest, wanted, label, self.cuts, config)
        pointers = {"item": item, "end": timeline.end, "length": timeline.length.astype(np.int32)}
        context = keyed_samples(block, context_features(self.schema), self.schema)
        context = replace(
            context,
            label=context.label if label is None else label,
            group=timeline.user.astype(np.uint64),
            pointers=pointers | ({"time": time} if config.ages else {}),
        )
        targets = [context.take(np.flatnonzero(timeline.target & (timeline.period == p))) for p in range(len(SPLITS))]
        touched = None if config.label else touched_items(timeline, item, config.splits_by_time)
        return Block(
            block, item, timeline, int(wanted.sum()), targets, BlockCounter(timeline, config.max_length), touched
        )

    def _target_keys(self) -> Array:
        targets = pa.record_batch({"targets": list(map(str, self.config.targets or []))})
        return columns.ids(Chunk(targets, "events", self.config), "targets").each()

    def _wanted(self, block: pa.RecordBatch) -> Array:
        if not (self.config.behaviour and self.config.targets):
            return np.ones(len(block), bool)
        behaviours = block[column_of(self.config.behaviour, self.schema)].to_numpy()
        matches = behaviours == self._target_keys()[:, None]
        self.behaviours_found[matches.any(1)] = True
        return matches.any(0)
