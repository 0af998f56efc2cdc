"""The batches that every contender trains on, and dinrec's job for them."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dinrec.inputs.samples import offsets_of

USERS, CATEGORIES, DIM = 1_000_000, 10_000, 32


class Shape(NamedTuple):
    batch_size: int
    max_length: int
    log_length: float | None
    """History lengths are round(exp(normal(log_length, 1))); if None, all are `max_length`."""
    batches_in_a_file: int
    """Of the Parquet file that dinrec's step and evaluation read."""
    items: int = 2_000_000
    candidates: int = 1
    """How many neighbouring rows have each history."""
    cpu_batch_size: int | None = None
    """In place of `batch_size`, where there is no GPU."""


SHAPES = {
    "ads": Shape(8192, 200, 3, 96),
    "small": Shape(1024, 200, 3, 256),
    "full": Shape(8192, 100, None, 32),
    "long": Shape(2048, 2000, 5.5, 32),
    "slates": Shape(8192, 200, 3, 96, candidates=8, cpu_batch_size=1024),
}


def impressions(shape: Shape, count: int, seed: int) -> pa.Table:
    """Zipf items. Each request has its own user and history, which every one of its rows repeats."""
    random = np.random.default_rng(seed)

    def items(count: int) -> np.ndarray:
        return (shape.items ** random.random(count)).astype(np.int64) * 2654435761 % shape.items

    requests = -(-count // shape.candidates)
    lengths = np.full(requests, shape.max_length)
    if shape.log_length:
        lengths = random.lognormal(shape.log_length, 1, requests).round().clip(1, shape.max_length).astype(int)
    offsets, item = offsets_of(lengths), items(count)
    events, owner = items(offsets[-1]), np.arange(count) // shape.candidates
    return pa.table(
        {
            "user": random.integers(USERS, size=requests)[owner],
            "item": item,
            "category": item % CATEGORIES,
            "items": pa.LargeListArray.from_arrays(offsets, events).take(owner),
            "categories": pa.LargeListArray.from_arrays(offsets, events % CATEGORIES).take(owner),
            "label": random.random(count) < 0.3,
        }
    )


def write_job(shape: Shape, batches: int, folder: Path) -> Path:
    """Hashed ids give dinrec tables as large as the peers', however few rows the file has."""
    folder.mkdir(parents=True, exist_ok=True)
    with pq.ParquetWriter(folder / "train.parquet", impressions(shape, 1, 0).schema) as writer:
        for first in range(0, batches, 32):
            writer.write_table(impressions(shape, min(32, batches - first) * shape.batch_size, first))
    (folder / "job.toml").write_text(f"""\
[data]
train = "train.parquet"
label = "label"
cache = "cache"

[features]
user = {{ kind = "id", hash = {USERS} }}
item = {{ kind = "id", hash = {shape.items} }}
category = {{ kind = "id", hash = {CATEGORIES} }}

[histories.clicks]
columns = {{ items = "item", categories = "category" }}
max_length = {shape.max_length}

[model]
dim = {DIM}

[train]
batch_size = {shape.batch_size}
""")
    return folder / "job.toml"
