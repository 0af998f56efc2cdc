"""Small jobs on generated rows."""

import socket
import subprocess
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import torch.distributed.checkpoint as dcp

from dinrec.trainer import load_job, predict

START = 1_700_000_000
JOB = """
[data]
train = "train.parquet"
valid = "valid.parquet"
test = "test.parquet"
label = "label"
group = "user"
weight = "weight"

[features]
item = { kind = "id" }
tags = { kind = "bag" }
category = { kind = "id" }
price = { kind = "number" }
city = { kind = "id", hash = 7 }
words = { kind = "bag", hash = 11 }

[histories.clicks]
columns = { clicked = "item", clicked_category = "category" }
max_length = 12

[histories.purchases]
columns = { bought = "item" }

[model]
dim = 12
attention_layers = [10, 6]
head_layers = [12, 6]

[train]
epochs = 2
batch_size = 50
bf16 = false
strict = true
"""


def rows(count, seed=0, items=60):
    """Few items, so that ids repeat within a history, across features and across ranks."""
    random = np.random.default_rng(seed)

    def lists(longest, ids):
        return [random.integers(ids, size=random.integers(longest + 1)).tolist() for _ in range(count)]

    clicked, item = lists(15, items), random.integers(items, size=count).tolist()
    likes = np.array([any(i % 5 == c % 5 for c in history[-2:]) for i, history in zip(item, clicked, strict=True)])
    ids = pa.list_(pa.int64())
    return pa.table(
        {
            "user": random.integers(max(1, count // 8), size=count),
            "item": pa.array(item, pa.int64()),
            "category": pa.array([f"c{i % 5}" for i in item], pa.string()),
            "city": random.integers(100, size=count),
            "price": random.lognormal(size=count),
            "tags": pa.array(lists(4, 40), ids),
            "words": pa.array(lists(2, 1000), ids),
            "clicked": pa.array(clicked, ids),
            "clicked_category": pa.array([[f"c{i % 5}" for i in h] for h in clicked], pa.list_(pa.string())),
            "bought": pa.array(lists(3, items), ids),
            "weight": random.choice([0.5, 1, 2], count),
            "label": (random.random(count) < 0.15 + 0.7 * likes).astype(np.int8),
        }
    )


def slates(count, seed=0, largest=6, items=60):
    """Rows that come in runs with the same histories."""
    table, sizes = rows(count, seed, items), np.random.default_rng(seed).integers(1, largest + 1, count)
    shared = table.take(np.repeat(np.arange(count), sizes)[:count])
    return changed(table, **{name: shared[name].to_pylist() for name in ("clicked", "clicked_category", "bought")})


def changed(table, **columns):
    for name, values in columns.items():
        table = table.set_column(table.schema.get_field_index(name), name, pa.array(values))
    return table


def write_job(folder, train=None, valid=None, test=None, job=JOB):
    folder.mkdir(parents=True, exist_ok=True)
    for seed, (split, table) in enumerate({"train": train, "valid": valid, "test": test}.items()):
        pq.write_table(rows(80 if seed else 251, seed) if table is None else table, folder / f"{split}.parquet")
    (folder / "job.toml").write_text(job)
    return folder / "job.toml"


def scores(run, table):
    pq.write_table(table, run.parent / "rows.parquet")
    predict(run, run.parent / "rows.parquet", run.parent / "scores.parquet")
    return pq.read_table(run.parent / "scores.parquet")["score"].to_numpy()


def last_checkpoint(run):
    """Every tensor of it, whole."""
    path = max((run / "checkpoints").glob("step-*"))
    entries = dcp.FileSystemReader(path).read_metadata().state_dict_metadata
    state = {name: torch.empty(entry.size, dtype=entry.properties.dtype) for name, entry in entries.items()}
    dcp.load(state, checkpoint_id=path, no_dist=True)
    return state


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != "lock"}


def command(*words, **options):
    return subprocess.run(list(map(str, words)), capture_output=True, text=True, timeout=280, **options)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def log_job(events, folder, more=None, **keys):
    pq.write_table(pa.Table.from_pylist(events) if isinstance(events, list) else events, Path(folder, "log.parquet"))
    config = {
        "path": f"{folder}/log.parquet",
        "user": "user",
        "item": "item",
        "time": "time",
        "cache": f"{folder}/cache",
    }
    return load_job({"events": config | keys} | (more or {}))


def clicks(users=60, seed=0):
    """Each user sticks to one category."""
    random = np.random.default_rng(seed)
    items = [
        (user, user % 4 + 4 * int(random.integers(25))) for user in random.integers(users, size=users * 12).tolist()
    ]
    return [
        {"user": user, "item": item, "category": item % 4, "time": START + i, "kind": "ab"[i % 2], "hour": i % 24}
        for i, (user, item) in enumerate(items)
    ]
