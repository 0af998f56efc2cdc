"""Time a training step of dinrec and of its peers in one run, and write a table and a plot.

python -m benchmarks.step --shapes small --ranks 1 --out results
"""

import json
import resource
import statistics
import tempfile
import time
from argparse import ArgumentParser
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path

import torch

from benchmarks.report import Timing, plot, table
from benchmarks.shapes import SHAPES, Shape, write_job
from dinrec.launch.local import spawn
from dinrec.trainer.ranks import Ranks, joined

OURS = {
    "dinrec": {},
    "dinrec, from Parquet": {},
    "dinrec, compiled": {"train.compile": True},
    "dinrec, uncompiled": {"train.compile": False},
    "dinrec, no MBA": {"embeddings.mba": 0},
    "dinrec, outer": {"model.attention": "outer"},
    "dinrec, DPN": {"model.name": "dpn"},
    "dinrec, DPN pre-training": {"model.name": "dpn"},
}
STOCK = ["stock, jagged", "stock, jagged, compiled", "stock, padded", "stock, padded, compiled"]
PEERS = ["Torch-RecHub", "DeepCTR-Torch"]


def steps_of(name: str, shape: Shape, job_file: Path, ranks: Ranks) -> Iterator[object]:
    from benchmarks import ours, peers, stock

    if name in OURS:
        stage = 0 if "pre-training" in name else -1
        return ours.steps(job_file, ranks, OURS[name], preloaded="Parquet" not in name, stage=stage)
    if name in STOCK:
        return stock.steps(shape, ranks, padded="padded" in name, compiled="compiled" in name)
    return {"Torch-RecHub": peers.rechub, "DeepCTR-Torch": peers.deepctr}[name](shape, ranks)


def time_contender(name: str, shape: Shape, job_file: Path, seconds: float, result: Path) -> None:
    """One rank's part. The figure is the median over rounds of eight steps."""
    from dinrec.trainer.speed import reuse_freed_memory

    def timed_round() -> float:
        began = time.perf_counter()
        list(islice(steps, 8))
        if gpu:
            torch.cuda.synchronize()
        return time.perf_counter() - began

    reuse_freed_memory()  # dinrec's setting for the allocator, which helps everyone
    with joined() as ranks:
        gpu, steps = ranks.device.type == "cuda", steps_of(name, shape, job_file, ranks)
        warm_up, rounds = sum(timed_round() for _ in range(4 if gpu else 1)), []
        while ranks.anywhere(len(rounds) < 3 or sum(rounds) < seconds):
            rounds.append(timed_round())
        peak = torch.cuda.max_memory_reserved() if gpu else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        if ranks.leads:
            result.write_text(json.dumps([statistics.median(rounds) / 8, warm_up, peak]))


def main() -> None:
    everyone = [*OURS, *STOCK, *PEERS]
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", default=["small"], choices=SHAPES)
    parser.add_argument("--contenders", nargs="+", default=everyone, choices=everyone, metavar="NAME")
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--items", type=int, default=10_000_000 if torch.cuda.is_available() else 2_000_000)
    parser.add_argument("--batches", type=int, default=256, help="in dinrec's Parquet file")
    parser.add_argument("--seconds", type=float, default=5, help="of timing per contender")
    parser.add_argument("--passes", type=int, default=2, help="over all contenders; each keeps its best")
    parser.add_argument("--out", type=Path, help="a folder for step.md and step.png")
    options, best = parser.parse_args(), {}
    for shape_name in options.shapes:
        shape = SHAPES[shape_name]._replace(items=options.items)
        with tempfile.TemporaryDirectory() as folder:
            job_file, result = write_job(shape, options.batches, Path(folder)), Path(folder, "result.json")
            for name in options.contenders * options.passes:
                # A process each, so that none inherits another's memory or compiled code.
                if spawn(partial(time_contender, name, shape, job_file, options.seconds, result), options.ranks) == 0:
                    timing = Timing(shape_name, name, shape.batch_size, *json.loads(result.read_text()))
                    best[shape_name, name] = min(timing, best.get((shape_name, name), timing))
                    print(f"{shape_name}, {name}: {timing.seconds * 1e3:.2f} ms", flush=True)
    timings = list(best.values())
    print(table(timings))
    if options.out:
        options.out.mkdir(parents=True, exist_ok=True)
        (options.out / "step.md").write_text(table(timings))
        plot(timings, options.out / "step.png")


if __name__ == "__main__":
    main()
