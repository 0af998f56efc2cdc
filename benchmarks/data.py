"""Time `init` and `prepare` from outside: each format, event logs of two sizes, and a large vocabulary.

python -m benchmarks.data formats events training vocabulary
"""

import tempfile
from argparse import ArgumentParser
from collections.abc import Iterator
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.commands import show
from benchmarks.shapes import SHAPES, write_job
from dinrec import trainer
from dinrec.inputs.prepare import prepare
from dinrec.trainer import load_job

_PIECE = 1_000_000


def write(pieces: Iterator[pa.Table], path: Path) -> None:
    first = next(pieces)
    with pq.ParquetWriter(path, first.schema) as writer:
        writer.write_table(first)
        for piece in pieces:
            writer.write_table(piece)


def formats(folder: Path, batches: int) -> None:
    job, rows = write_job(SHAPES["small"], batches, folder), batches * SHAPES["small"].batch_size
    for name in ("train.csv", "train.csv.gz", "train.jsonl"):
        duckdb.sql(f"COPY (FROM '{folder}/train.parquet') TO '{folder / name}'")
    for name in ("train.parquet", "train.csv", "train.csv.gz", "train.jsonl"):
        show(f"`init`, {name}, {rows:,} rows", "init", folder / name)
        show(f"`prepare`, {name}, {rows:,} rows", "prepare", job, "--set", f"data.train={name}")


def write_log(folder: Path, count: int) -> Path:
    """In order of time, as logs are written: 20 events per user, and a Zipf catalogue a tenth the size of the log."""
    random, items = np.random.default_rng(0), count // 10

    def piece(start: int) -> pa.Table:
        zipf, even = (items ** random.random(_PIECE)).astype(int), random.integers(items, size=_PIECE)
        item = np.where(random.random(_PIECE) < 0.5, zipf, even)
        user, time = random.integers(count // 20, size=_PIECE), 1_700_000_000 + np.arange(start, start + _PIECE) // 10
        return pa.table({"user": user, "item": item, "category": item % 10_000, "time": time})

    write(map(piece, range(0, count, _PIECE)), folder / "log.parquet")
    keys = 'path = "log.parquet"\nuser = "user"\nitem = "item"\ntime = "time"\nitem_features = ["category"]'
    (folder / "job.toml").write_text(f'[events]\n{keys}\ncache = "cache"\n')
    return folder / "job.toml"


def events(folder: Path, count: int) -> None:
    job = write_log(folder, count)
    show(f"`init`, a log of {count:,} events", "init", folder / "log.parquet")
    show(f"`prepare`, a log of {count:,} events", "prepare", job)


def training(folder: Path, count: int) -> None:
    """The rows hold the very samples that the log gives."""
    job = load_job(write_log(folder, count), {"train.max_steps": 150, "train.compile": True, "events.split": "none"})
    samples = prepare(job).splits["train"].take(np.arange(150 * job.train.batch_size)).unshared()
    events = samples.histories["events"]
    lists = {f"{name}s": pa.LargeListArray.from_arrays(events.offsets, ids) for name, ids in events.values.items()}
    rows = {
        "data": {
            "train": pa.table({**samples.ids, **lists, "label": samples.label}),
            "label": "label",
            "cache": str(folder),
        },
        "features": {name: {"kind": "id"} for name in samples.ids},
        "histories": {"events": {"columns": dict(zip(lists, samples.ids, strict=True))}},
        "train": {"max_steps": 150, "compile": True},
    }
    for number, (name, each) in enumerate([("rows", load_job(rows)), ("a log", job)] * 2):
        rate = trainer.train(each, folder / str(number))["train"]["samples_per_second"]
        print(f"| training from {name}: {rate:,.0f} samples/s | | |", flush=True)


def vocabulary(folder: Path, count: int) -> None:
    def piece(start: int) -> pa.Table:
        ids = np.arange(start, start + _PIECE).reshape(-1, 20)
        history = pa.FixedSizeListArray.from_arrays(ids[:, 1:].ravel(), 19)
        return pa.table({"item": ids[:, 0], "items": history, "label": ids[:, 0] % 3 == 0})

    write(map(piece, range(0, count, _PIECE)), folder / "train.parquet")
    data = '[data]\ntrain = "train.parquet"\nlabel = "label"\ncache = "cache"\n'
    (folder / "job.toml").write_text(
        f'{data}[features]\nitem.kind = "id"\n[histories.clicks]\ncolumns.items = "item"\n'
    )
    show(f"`prepare`, {count:,} distinct ids", "prepare", folder / "job.toml")


BENCHMARKS = {
    "formats": (formats, (10, 500)),
    "events": (events, (10_000_000, 100_000_000)),
    "training": (training, (1_000_000,)),
    "vocabulary": (vocabulary, (10_000_000, 100_000_000)),
}


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=BENCHMARKS)
    print("| command | seconds | peak GiB |\n|---|---|---|")
    for benchmark, sizes in map(BENCHMARKS.get, parser.parse_args().names):
        for size in sizes:
            with tempfile.TemporaryDirectory() as folder:
                benchmark(Path(folder), size)


if __name__ == "__main__":
    main()
