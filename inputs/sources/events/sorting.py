"""Sorting the log and joining its items, in an embedded DuckDB that spills to disk."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dinrec.inputs.config import Schema
from dinrec.inputs.errors import UserError
from dinrec.inputs.reading import columns
from dinrec.inputs.reading.chunk import Chunk
from dinrec.inputs.reading.dates import Clock
from dinrec.inputs.reading.files import File
from dinrec.inputs.reading.stream import has_columns, read
from dinrec.inputs.samples import Array
from dinrec.inputs.sources.events.columns import column_of, context_features, item_features, keyed_columns, present_keys
from dinrec.inputs.sources.events.items import LoggedItems
from dinrec.inputs.sources.events.times import read_times
from dinrec.inputs.system.limits import cpu_count, memory_limit
from dinrec.inputs.system.prefetch import in_background, prefetched

log = logging.getLogger("dinrec")

BLOCK_EVENTS = 1 << 19
_MEMORY_PER_THREAD_MB = 256
_TIMES_SAMPLED = 200_000


def _resources() -> tuple[int, int]:
    """DuckDB's threads and MB of memory. It gets at most half the memory: the rest is for what reads its output."""
    allowed = memory_limit() // 2 // 10**6
    threads = max(1, min(pa.cpu_count(), cpu_count(), 16, allowed // _MEMORY_PER_THREAD_MB))
    return threads, min(allowed, _MEMORY_PER_THREAD_MB * max(threads, 3))


class SortedLog:
    def __init__(self, schema: Schema, files: dict[str, list[File]], scratch: Path, exact: bool) -> None:
        assert schema.events
        self.exact = exact
        self.has_rests = False
        """Whether some time is finer than a float64. The blocks then have a column `rest`."""
        self._schema, self._events, self._side = schema, schema.events, files.get("items")
        described = item_features(schema)
        in_side = has_columns(self._side[0], described, schema.events) if self._side else []
        self._from_side = [name for name in described[1:] if name in in_side]
        self._from_log = [name for name in described[1:] if name not in self._from_side]
        threads, megabytes = _resources()
        self._db = duckdb.connect(
            config={
                "threads": threads,
                "memory_limit": f"{megabytes}MB",
                "temp_directory": str(scratch / "spill"),
                "autoinstall_known_extensions": False,
            }
        )
        self._db.execute("SET enable_progress_bar = false")
        self._items = LoggedItems()
        self._firsts: list[pa.RecordBatch] = []
        """The items' own columns, of events that were their item's earliest when they were read."""
        self._time_range = np.inf, -np.inf
        self.rows = self._load("log", self._log_rows(files["path"]), scratch)
        if not self.rows:
            raise UserError(f"events.path: {files['path'][0].path} has no rows")
        self._firsts = self._first_events().to_batches()
        self.item_keys = self._items.finish()
        """For each code in the blocks' column `item`."""
        if self._side and not self._load("side", self._side_rows(self._side), scratch):
            raise UserError(f"events.items: {self._side[0].path} has no rows")

    def time_range(self) -> tuple[float, float]:
        return self._time_range

    def sampled_times(self) -> Array:
        """Those of evenly spaced rows, the same at every start."""
        step = 1 + self.rows // _TIMES_SAMPLED
        times = self._db.execute("SELECT time FROM log WHERE file_row_number % ? = 0", [step]).fetchnumpy()["time"]
        return np.asarray(times)

    def catalogue(self) -> pa.RecordBatch:
        """Every item, in key order. What the log says of an item is taken from its first event, never a later one."""
        from_side, from_log = (
            "".join(f", {column_of(n, self._schema)}" for n in names) for names in (self._from_side, self._from_log)
        )
        self._db.register("logged", pa.Table.from_batches(self._firsts))
        listed = f"SELECT DISTINCT item {from_side} FROM side" if self._side else "SELECT item FROM logged LIMIT 0"
        table = self._db.sql(f"""
            SELECT item AS {column_of(self._events.item, self._schema)} {from_side} {from_log},
                   listed.item IS NOT NULL AS listed
            FROM logged FULL JOIN ({listed}) AS listed USING (item) ORDER BY item
        """).to_arrow_table()
        self._db.unregister("logged")
        self._firsts = []
        (catalogue,) = table.combine_chunks().to_batches()
        keys = catalogue[0].to_numpy()
        if len(twice := keys[1:][keys[1:] == keys[:-1]]):
            self._blame(twice[0])
        return catalogue

    def blocks(self) -> Iterator[pa.RecordBatch]:
        """The events by user, time and file order, in blocks that hold whole users."""
        unwanted = ["file_row_number"]
        if self._events.time and not self.has_rests:
            unwanted.append("rest")
        order = "who, time, rest" if self.has_rests else "who, time"
        query = f"SELECT * EXCLUDE ({', '.join(unwanted)}) FROM log ORDER BY {order}, file_row_number"
        pending: list[pa.RecordBatch] = []
        for batch in self._db.sql(query).to_arrow_reader(BLOCK_EVENTS):
            users = batch["who"].to_numpy()
            if last_begins := int(np.searchsorted(users, users[-1])):
                yield pa.concat_batches([*pending, batch[:last_begins]])
                pending = []
            pending.append(batch[last_begins:])
        yield pa.concat_batches(pending)
        self._db.close()

    def _load(self, name: str, batches: Iterable[pa.RecordBatch], scratch: Path) -> int:
        path, writer, rows = scratch / f"{name}.parquet", None, 0
        for batch in in_background(batches):
            writer = writer or pq.ParquetWriter(
                path, batch.schema, compression="none", use_dictionary=False, write_statistics=False
            )
            writer.write_batch(batch, row_group_size=1 << 17)
            rows += len(batch)
        if writer:
            writer.close()
            self._db.read_parquet(str(path), file_row_number=True).create_view(name)
        return rows

    def _log_rows(self, files: Sequence[File]) -> Iterator[pa.RecordBatch]:
        events = self._events
        features = [*self._from_log, *context_features(self._schema), *filter(None, [events.behaviour])]
        wanted = [events.user, events.item, *filter(None, (events.time, events.label)), *features]
        clock = events.time and Clock(events.time, events.day_first, partial(read, files, wanted, events))

        def convert(chunk: Chunk) -> dict[str, object]:
            times = read_times(chunk, clock, self.exact) if clock else None
            if times and times.rest.any():
                self.has_rests = True
            return {
                "who": present_keys(chunk, events.user),
                "item": present_keys(chunk, events.item),
                **({"time": times.value, "rest": times.rest} if times else {}),
                **({"label": columns.labels(chunk, events.label)} if events.label else {}),
                **keyed_columns(chunk, features, self._schema),
            }

        rows, chunks = 0, in_background(read(files, list(dict.fromkeys(wanted)), events))
        for batch in map(pa.record_batch, prefetched(convert, chunks)):
            if not clock:
                batch = batch.append_column("time", np.arange(rows, rows + len(batch), dtype=float))
            yield self._with_item_codes(batch)
            rows += len(batch)
        log.info("Sorting %s events", f"{rows:,}")

    def _with_item_codes(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """The items' own columns are set aside, and so need no sorting."""
        time, own = batch["time"].to_numpy(), [column_of(name, self._schema) for name in self._from_log]
        self._time_range = float(time.min(initial=self._time_range[0])), float(time.max(initial=self._time_range[1]))
        codes, is_earliest = self._items.add(batch["item"].to_numpy(), time)
        batch = batch.append_column("code", codes)
        self._firsts.append(batch.select(["item", "code", *own]).filter(is_earliest))
        if sum(map(len, self._firsts)) > 2 * len(self._items.keys) + BLOCK_EVENTS:
            self._firsts = self._first_events().to_batches()
        return batch.drop_columns(["item", *own]).rename_columns({"code": "item"})

    def _first_events(self) -> pa.Table:
        """A row for each item. Of its rows in `_firsts`, the last is the earliest event."""
        table, last = pa.Table.from_batches(self._firsts), np.zeros(len(self._items.keys), np.int64)
        np.maximum.at(last, table["code"].to_numpy(), np.arange(len(table)))
        return table.take(last)

    def _side_rows(self, files: Sequence[File]) -> Iterator[pa.RecordBatch]:
        item = self._events.item
        for chunk in read(files, [item, *self._from_side], self._events):
            yield pa.record_batch(
                {"item": present_keys(chunk, item), **keyed_columns(chunk, self._from_side, self._schema)}
            )

    def _blame(self, key: np.uint64) -> None:
        item = self._events.item
        for chunk in read(self._side or [], [item], self._events):
            rule = "an item is in this table again, with other features"
            columns.require(chunk, item, columns.ids(chunk, item).each() != key, rule)
