"""Time a training step of dinrec and of its peers in one run, and write a table and a plot.

python -m benchmarks.step --shapes small --ranks 1 --out results
"""

import pickle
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
    "dinrec, uncompiled": {"train.compile": False},
    "dinrec, no CUDA graph": {"train.cuda_graph": False},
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
        # As in a job of real length, which repays compiling.
        settings, stage = {"train.epochs": 1000} | OURS[name], 0 if "pre-training" in name else -1
        return ours.steps(job_file, ranks, settings, preloaded="Parquet" not in name, stage=stage)
    if name in STOCK:
        return stock.steps(shape, ranks, padded="padded" in name, compiled="compiled" in name)
    return {"Torch-RecHub": peers.rechub, "DeepCTR-Torch": peers.deepctr}[name](shape, ranks)


def time_contenders(names: list[str], shape_name: str, shape: Shape, job_file: Path, rounds: int) -> list[Timing]:
    """One rank's part. The contenders take turns, so that a machine whose speed drifts treats them alike."""
    from dinrec.trainer.speed import reuse_freed_memory

    def seconds(name: str, count: int) -> float:
        began = time.perf_counter()
        list(islice(steps[name], count))
        if gpu:
            torch.cuda.synchronize()
        return time.perf_counter() - began

    reuse_freed_memory()  # dinrec's setting for the allocator, which helps everyone
    with joined() as ranks:
        gpu, steps, warm_up, peak = ranks.device.type == "cuda", {}, {}, dict.fromkeys(names, 0)
        for name in names:
            steps[name] = steps_of(name, shape, job_file, ranks)
            if gpu:
                torch.cuda.reset_peak_memory_stats()
            warm_up[name] = seconds(name, 32 if gpu else 3)
            if gpu:  # what stays between steps is the tables, their optimizer state and the batches
                peak[name] = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
        turn = {name: 64 if gpu else 1 if name in PEERS or "padded" in name else 8 for name in names}
        times = [{name: seconds(name, turn[name]) / turn[name] for name in names} for _ in range(rounds)]
    medians = {name: statistics.median(each[name] for each in times) for name in names}
    return [Timing(shape_name, name, shape.batch_size, medians[name], warm_up[name], peak[name]) for name in names]


def _into(result: Path, *arguments: object) -> None:
    timings = time_contenders(*arguments)
    if torch.distributed.get_rank() == 0:
        result.write_bytes(pickle.dumps(timings))


def main() -> None:
    everyone, gpu = [*OURS, *STOCK, *PEERS], torch.cuda.is_available()
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", default=["small"], choices=SHAPES)
    parser.add_argument("--contenders", nargs="+", choices=everyone, metavar="NAME", help="all if unset")
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--items", type=int, default=10_000_000 if gpu else 2_000_000)
    parser.add_argument("--batches", type=int, default=256, help="in dinrec's Parquet file")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--out", type=Path, help="a folder for step.md and step.png")
    options, timings = parser.parse_args(), []
    names = options.contenders or [
        name for name in everyone if (gpu or "CUDA" not in name) and (options.ranks == 1 or name not in PEERS)
    ]
    for shape_name in options.shapes:
        shape = SHAPES[shape_name]._replace(items=options.items)
        with tempfile.TemporaryDirectory() as folder:
            job_file, result = write_job(shape, options.batches, Path(folder)), Path(folder, "result")
            if code := spawn(partial(_into, result, names, shape_name, shape, job_file, options.rounds), options.ranks):
                raise SystemExit(code)
            timings += pickle.loads(result.read_bytes())
    print(table(timings))
    if options.out:
        options.out.mkdir(parents=True, exist_ok=True)
        (options.out / "step.md").write_text(table(timings))
        plot(timings, options.out / "step.png")


if __name__ == "__main__":
    main()
