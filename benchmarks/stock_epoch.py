"""Stock TorchRec from a Parquet file to a trained model: a thread reads and hashes while the steps run.

python -m benchmarks.stock_epoch FOLDER
"""

import sys
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from torch import Tensor

from benchmarks import stock
from benchmarks.shapes import CATEGORIES, SHAPES, USERS
from dinrec.inputs.system.memory import reuse_freed_memory
from dinrec.trainer.distributed.ranks import Ranks, joined

SHAPE = SHAPES["small"]
_BUCKETS = {"user": USERS, "item": SHAPE.items, "items": SHAPE.items, "category": CATEGORIES, "categories": CATEGORIES}


def hashed_batches(path: Path, ranks: Ranks) -> Iterator[dict[str, Tensor]]:
    """In the file's order, with no shuffle and no counts."""
    rows = pq.ParquetFile(path).iter_batches(SHAPE.batch_size)

    def following() -> dict[str, Tensor] | None:
        if (found := next(rows, None)) is None:
            return None
        batch = stock.on_device(pa.table(found), ranks)
        return batch | {name: batch[name] * 2654435761 % buckets for name, buckets in _BUCKETS.items()}

    with ThreadPoolExecutor(1) as thread:
        pending = thread.submit(following)
        while batch := pending.result():
            pending = thread.submit(following)
            yield batch


if __name__ == "__main__":
    reuse_freed_memory()
    with joined() as ranks:
        batches = (stock.keyed(batch, SHAPE) for batch in hashed_batches(Path(sys.argv[1], "train.parquet"), ranks))
        deque(stock.steps(SHAPE, ranks, padded=False, compiled=False, graphs=False, batches=batches), maxlen=0)
