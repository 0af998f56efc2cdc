"""Time training and prediction through Python, on shapes that nothing was tuned to.

python -m benchmarks.wide
"""

import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from benchmarks.shapes import SHAPES, impressions
from dinrec.inputs.prepare import prepare
from dinrec.trainer import load_job, predict, train

ROWS = 65_536
HISTORY = {"columns": {"items": "item", "categories": "category"}, "max_length": 200}
EXTRAS = {f"extra_{i}": {"kind": ("id", "id", "number")[i % 3]} for i in range(27)}
CASES: dict[str, dict[str, Any]] = {
    "as `small`": {},
    "12 floats, attention 36": {"model.dim": 12, "model.attention_layers": [36]},
    "96 floats, attention 256-128": {"model.dim": 96, "model.attention_layers": [256, 128]},
    "30 features": {f"features.{name}": feature for name, feature in EXTRAS.items()},
    "three histories": {"histories.second": HISTORY, "histories.third": HISTORY},
    "string ids": {},
    "a batch of 65,536": {"train.batch_size": 65_536, "train.epochs": 2},
    "DPN": {"model.name": "dpn", "model.dpn.pretrain_epochs": 1},
}


def rows_for(case: str) -> pa.Table:
    table, random = impressions(SHAPES["small"], ROWS, 0), np.random.default_rng(0)
    for name in EXTRAS:
        table = table.append_column(name, pa.array(random.integers(1000, size=ROWS)))
    if "string" in case:
        items = table["items"].combine_chunks()
        skus = [
            pa.compute.binary_join_element_wise("sku-", ids.cast("str"), "") for ids in (table["item"], items.values)
        ]
        table = table.drop_columns(["item", "items"]).append_column("item", skus[0])
        table = table.append_column("items", pa.LargeListArray.from_arrays(items.offsets, skus[1]))
    return table


def rate(call: Any, *arguments: Any) -> str:
    began = time.perf_counter()
    call(*arguments)
    return f"{ROWS / (time.perf_counter() - began):,.0f}"


def main() -> None:
    print("| shape | prepare, rows/s | train, samples/s | predict, rows/s |\n|---|---|---|---|")
    for case, settings in CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            table, run = rows_for(case), Path(folder, "run")
            job = {
                "data": {"train": table, "label": "label", "cache": folder},
                "features": {name: {"kind": "id"} for name in ("user", "item", "category")},
                "histories": {"first": HISTORY},
                "train": {"epochs": 1},
            }
            job = load_job(job, settings)
            prepared, trained = rate(prepare, job), train(job, run)["train"]["samples_per_second"]
            print(f"| {case} | {prepared} | {trained:,.0f} | {rate(predict, run, table)} |", flush=True)


if __name__ == "__main__":
    main()
