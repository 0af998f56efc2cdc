"""Preparing an event log: one pass over the sorted events, then counts, negatives and encoding."""

import logging
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from dinrec.inputs.checks.findings import Finding
from dinrec.inputs.checks.suites import check_events
from dinrec.inputs.config import AGE, AGE_ROWS, Schema
from dinrec.inputs.errors import UserError
from dinrec.inputs.fields.encoding import Encoding
from dinrec.inputs.fields.fitting import Fitting, unseen_holders
from dinrec.inputs.fields.keys import NULL_KEY, locate
from dinrec.inputs.fields.parsing import Parsed
from dinrec.inputs.reading.files import File
from dinrec.inputs.samples import Array, Samples
from dinrec.inputs.sources.events.blocks import Block, BlockMaker
from dinrec.inputs.sources.events.carrying import Carrier, Moved
from dinrec.inputs.sources.events.columns import item_features, keyed_samples, parse_keyed
from dinrec.inputs.sources.events.counts import BlockCounter, FieldCounts
from dinrec.inputs.sources.events.histories import Histories, HistoriesWriter, LogFacts
from dinrec.inputs.sources.events.log import EventLog
from dinrec.inputs.sources.events.negatives import negatives_folder, write_negatives
from dinrec.inputs.sources.events.sorting import BLOCK_EVENTS, SortedLog
from dinrec.inputs.sources.events.split import open_splits
from dinrec.inputs.sources.events.timeline import SPLITS, Timeline, cut_times, cuts_by_share
from dinrec.inputs.sources.events.times import UNITS, Times, TimeScale, units_of
from dinrec.inputs.storage.arrays import Arrays, ArraysWriter
from dinrec.inputs.storage.drafts import Draft
from dinrec.inputs.storage.split import Split
from dinrec.inputs.storage.store import Store, StoreWriter, write_store
from dinrec.inputs.system.compiled import take
from dinrec.inputs.system.prefetch import in_background, prefetched

log = logging.getLogger("dinrec")

_ROWS_FOR_UNSEEN = 100_000


def build_events(schema: Schema, files: dict[str, list[File]], fitting: Fitting, draft: Draft) -> list[Finding]:
    """It doesn't go on from an earlier start."""
    draft.clear()
    folder, scratch = draft.folder, draft.scratch
    earlier = EventLog(schema, fitting.earlier) if fitting.earlier else None
    exact = earlier.facts.exact if earlier and fitting.final else True
    builder = _Builder(schema, SortedLog(schema, files, scratch, exact), fitting, earlier, folder)
    encoding, events = builder.run(), builder.wanted_events
    del builder  # it holds the catalogue in memory
    splits = open_splits(folder, schema, encoding)
    fitting.record_unseen(encoding, _estimate_unseen(splits["train"], encoding))
    return list(check_events({name: Store(folder / name) for name in splits}, schema, files["path"][0], events))


def _estimate_unseen(train: Split, encoding: Encoding) -> dict[str, float]:
    holders, rows = Counter[str](), 0
    for samples in train.sampled(_ROWS_FOR_UNSEEN):
        holders += unseen_holders(samples, rows, encoding)
        rows += len(samples)
    return {name: count * (len(train) / rows) for name, count in holders.items()}


class _Builder:
    def __init__(
        self, schema: Schema, source: SortedLog, fitting: Fitting, earlier: EventLog | None, folder: Path
    ) -> None:
        assert schema.events
        self.schema, self.config, self.source, self.folder = schema, schema.events, source, folder
        self.earlier, self.time_range = earlier, source.time_range()
        if self.config.split == "time":
            self.cuts = cuts_by_share(source.sampled_times(), source.rows, self.config)
        else:
            self.cuts = cut_times(self.config, *self.time_range) if self.config.cuts else np.empty(0)
        table = source.catalogue()
        self.item_keys, self.present = table[0].to_numpy(), np.ones(len(table), bool)
        if earlier:
            # Items that only the earlier run knew borrow a row until the log is written, and count for nothing.
            self.item_keys = np.union1d(self.item_keys, earlier.catalogue.group)
            index, self.present = locate(table[0].to_numpy(), self.item_keys)
            table = table.take(index)
        self.blocks = BlockMaker(schema, source, self.item_keys, self.cuts)
        self.listed = table["listed"].to_numpy(zero_copy_only=False) & self.present
        self.catalogue = parse_keyed(keyed_samples(table, item_features(schema), schema), schema)
        self.fitting = fitting
        self.events, self.touched = (ArraysWriter(folder / "scratch" / name) for name in ("events", "touched"))
        self.targets = {name: StoreWriter(folder / "scratch" / name) for name in SPLITS}
        self.users = self.remembered = self.wanted_events = 0
        self.draws: list[Array] = []
        self.trained_on, self.popularity, self.positives = self.listed.copy(), *np.zeros((2, len(table)))
        self.field_counts = {name: FieldCounts(len(self.catalogue.keys[name])) for name in self.catalogue.samples.ids}
        self.ages = np.zeros(AGE_ROWS)

    def run(self) -> Encoding:
        for block in prefetched(self.blocks.make, in_background(self.source.blocks())):
            self._add(block)
        log.info("Encoding the events")
        pa.default_memory_pool().release_unused()
        return self._finish()

    def _add(self, block: Block) -> None:
        timeline = block.timeline
        self.wanted_events += block.wanted
        self._append_events(block)
        for name, targets in zip(SPLITS, block.targets, strict=True):
            pointers = targets.pointers | {"end": targets.pointers["end"] + self.remembered}
            targets = replace(targets, group=targets.group + np.uint64(self.users), pointers=pointers)
            self.targets[name].append(targets)
            if name == "train":
                self._fit_context(parse_keyed(targets, self.schema))
        self._count(block.events, timeline, block.item, block.counter)
        if touched := block.touched:
            self.touched.append_offsets(("offsets",), touched.offsets)
            for name, values in touched.values.items():
                self.touched.append((name,), values)
        self.users, self.remembered = self.users + len(timeline.firsts), self.remembered + int(timeline.offsets[-1])

    def _append_events(self, block: Block) -> None:
        timeline, time = block.timeline, block.events["time"].to_numpy()
        rest = block.events["rest"].to_numpy() if self.source.has_rests else np.zeros(len(time), np.int16)
        self.events.append(("users",), block.events["who"].to_numpy()[timeline.firsts])
        self.events.append_offsets(("offsets",), timeline.offsets)
        self.events.append(("time",), time[timeline.remembered])
        self.events.append(("item",), block.item[timeline.remembered])
        if self.source.has_rests:
            self.events.append(("rest",), rest[timeline.remembered])
        if self.earlier:
            self.events.append(("began", "time"), time[timeline.firsts])
            self.events.append(("began", "rest"), rest[timeline.firsts])

    def _fit_context(self, targets: Parsed) -> None:
        """A target's negatives have its context too."""
        counts = {name: targets.samples.containing(name, len(keys)) for name, keys in targets.keys.items()}
        self.fitting.add(targets, {name: n * self.config.samples_per_target for name, n in counts.items()})

    def _finish(self) -> Encoding:
        config, stores = self.config, {name: writer.finish() for name, writer in self.targets.items()}
        if not self.blocks.behaviours_found.all():
            absent = (config.targets or [])[self.blocks.behaviours_found.argmin()]
            raise UserError(f"events.targets: no event has {absent!r} in the column {config.behaviour!r}")
        if not len(stores["train"]):
            raise UserError(
                "events: no event is left to train on. A target needs an earlier event of its user, and "
                'split = "last" holds out each user\'s last two slates. Check `user` and `time`, or choose another '
                "`split`."
            )
        self._fit_catalogue(np.zeros(len(self.item_keys)) if config.label else self._write_negatives())
        if config.ages:
            ages = Parsed(self.catalogue.samples.take(np.arange(0)), {AGE: np.arange(AGE_ROWS, dtype=np.uint64)}, {})
            self.fitting.add(ages, {AGE: self.ages * config.samples_per_target})
        encoding = self.fitting.finish()
        with ThreadPoolExecutor(1) as thread:
            writing_log = thread.submit(self._write_log, self.events.finish(), encoding)
            self._write_targets(stores, encoding, writing_log.result() if self.earlier else None)
            writing_log.result()
        return encoding

    def _write_targets(self, stores: dict[str, Store], encoding: Encoding, moved: Moved | None) -> None:
        for name, store in stores.items():
            if len(store):
                chunks = store.shuffled() if name == "train" else store.in_order()
                if moved:
                    chunks = (moved.repoint(chunk, self.config.max_length) for chunk in chunks)
                encoded = (encoding.encode(parse_keyed(keyed, self.schema)) for keyed in in_background(chunks))
                write_store(in_background(encoded), self.folder / name)

    def _count(self, block: pa.RecordBatch, timeline: Timeline, item: Array, counter: BlockCounter) -> None:
        config = self.config
        self.trained_on[item[timeline.period == 0]] = True
        np.add.at(self.popularity, item[(timeline.period == 0) & timeline.remembered], 1.0)
        np.add.at(self.positives, item[counter.targets], 1.0)
        for name, codes in self.catalogue.samples.ids.items():
            counter.add_field(take(codes, item), self.field_counts[name])
        if config.ages:
            counter.add_ages(block["time"].to_numpy(), self.ages)
        if kind := config.behaviour:
            keyed = keyed_samples(block, [kind], self.schema)
            self.events.append(("behaviour",), keyed.ids[kind][timeline.remembered])
            # A candidate has no behaviour yet. It gets the null id, which is appended here to have a code.
            parsed = parse_keyed(replace(keyed, ids={kind: np.append(keyed.ids[kind], NULL_KEY)}), self.schema)
            codes, field = parsed.samples.ids[kind], FieldCounts(len(parsed.keys[kind]))
            counter.add_field(codes[:-1], field)
            counts = field.in_history
            counts[codes[-1]] = len(counter.targets)
            self.fitting.add(parsed, {kind: counts * config.samples_per_target})
        draws = np.bincount(timeline.user[counter.targets], minlength=len(timeline.firsts))
        self.draws.append(draws * (config.samples_per_target - 1))

    def _write_negatives(self) -> Array:
        """Training draws from the items known by then, and the others from all. Returns what training expects."""
        touched, draws = self.touched.finish(), np.concatenate(self.draws)
        weights = self.present + self.popularity.astype(np.int64) * (self.config.sampling == "popularity")

        def write(period: int) -> Array:
            folder = self.folder / negatives_folder(SPLITS[period], self.config)
            if period == 0:
                return write_negatives(touched, period, weights * self.trained_on, draws, folder)
            return write_negatives(touched, period, weights, None, folder)

        expected, *_ = prefetched(write, range(len(SPLITS) if self.config.splits_by_time else 2))
        return expected

    def _fit_catalogue(self, negatives: Array) -> None:
        """Count the items' features, given how often each item is expected as a negative."""
        samples, keys, _ = self.catalogue
        each, counts = self.config.samples_per_target, dict[str, Array]()
        for name, codes in samples.ids.items():
            field, drawn = self.field_counts[name], np.bincount(codes, negatives, len(keys[name]))
            # A negative is never an item of its history, but it may well share a category with one.
            shared = 0 if name == self.config.item else drawn / max(negatives.sum(), 1) * (each - 1)
            counts[name] = field.in_history * (each - shared) + field.as_candidate + drawn
        for name, bag in samples.bags.items():
            pairs = np.unique(np.repeat(np.arange(len(samples)), bag.lengths) << 32 | bag.values[name])
            counts[name] = np.bincount(pairs & 0xFFFFFFFF, (self.positives + negatives)[pairs >> 32], len(keys[name]))
        self.fitting.add(
            self.catalogue._replace(samples=replace(samples, numbers=samples.numbers[self.trained_on])), counts
        )

    def _write_log(self, events: Arrays, encoding: Encoding) -> Moved | None:
        """Beside the encoding, since scoring needs the log too."""
        config, earlier = self.config, self.earlier
        has_rests = self.source.has_rests or bool(earlier and earlier.facts.has_rests)
        LogFacts(times=self._time_scale(events), exact=self.source.exact, has_rests=has_rests).save(encoding.folder)
        catalogue = replace(encoding.encode(self.catalogue), group=self.item_keys)
        if not earlier:
            write_store([catalogue], encoding.folder / "catalogue")
            self._write_events(events, catalogue, encoding, encoding.folder)
            return None
        carrier = Carrier(earlier.encoding, encoding)
        catalogue = carrier.catalogue(earlier.catalogue, catalogue, ~(self.listed if config.items else self.present))
        write_store([catalogue], encoding.folder / "catalogue")
        new = self._write_events(events, catalogue, encoding, self.folder / "scratch")
        # Without times nothing tells which of a returning user's events the new log repeats, so none is kept.
        began = Times(events["began", "time"], events["began", "rest"])
        began = began if config.time else Times.coarse(np.full(self.users, -np.inf))
        writer = HistoriesWriter(encoding.folder, has_rests)
        moved = carrier.histories(earlier.histories, new, began, config.max_length, writer)
        writer.finish()
        return moved

    def _write_events(self, events: Arrays, catalogue: Samples, encoding: Encoding, folder: Path) -> Histories:
        writer = HistoriesWriter(folder, self.source.has_rests)
        for start in range(0, max(self.users + 1, self.remembered), BLOCK_EVENTS):
            piece = {name: array[start : start + BLOCK_EVENTS] for name, array in events.under().items()}
            fields = {name: take(rows, piece["item"]) for name, rows in catalogue.ids.items()}
            if self.config.behaviour:
                fields[self.config.behaviour] = encoding.rows(self.config.behaviour, piece["behaviour"])
            writer.append(piece, fields)
            events.release()
        return writer.finish()

    def _time_scale(self, events: Arrays) -> TimeScale | None:
        scale = None
        if self.config.time:
            scale = TimeScale.of(events["time",] if self.remembered else np.array(self.time_range))
            scale = scale.including(*self.time_range)
            events.release()
        if self.earlier and self.fitting.final:
            return self.earlier.facts.times
        first, last = units_of(np.array(self.time_range)).tolist()
        if scale and 0 < first < last and self.time_range[1] / last < 3 * self.time_range[0] / first:
            raise UserError(
                f"events.time: the column {self.config.time!r} mixes {UNITS[first]} ({scale.earliest:.19g}) with "
                f"{UNITS[last]} ({scale.latest:.19g}); write all times in one unit"
            )
        if not self.earlier:
            return scale
        before = self.earlier.facts.times
        old, new = (each.unit if each else "missing" for each in (before, scale))
        if old != new:
            raise UserError(f"train.warm_start: that run's times are {old}, and this log's are {new}; write them alike")
        return scale.including(before.earliest, before.latest) if scale and before else None
