"""Time saving and loading a table of 32 floats a row, and measure each rank's memory.

python -m benchmarks.checkpoints --rows 2000000 20000000 --ranks 2
"""

import resource
import tempfile
import time
from argparse import ArgumentParser
from functools import partial
from pathlib import Path

from benchmarks.shapes import SHAPES, write_job
from dinrec.launch.local import spawn


def peak_gib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def measure(job_file: Path, rows: int) -> None:
    from dinrec.trainer import load_job
    from dinrec.trainer.distributed.ranks import joined
    from dinrec.trainer.distributed.watchdog import Watchdog
    from dinrec.trainer.run.folder import Run, prepare_job
    from dinrec.trainer.training.loop import Training

    job = load_job(job_file, {"embeddings.sharding": "row_wise", "features.user.hash": 1000, "train.compile": False})
    with joined() as ranks:
        data = prepare_job(job)
        baseline = peak_gib()
        training = Training(job, data, Run(job_file.parent / "run"), ranks, Watchdog(job.train.timeout))
        training.start()
        pauses, saves = [], []
        for step in range(1, 4):
            training.progress.steps["train"], began = step, time.perf_counter()
            training.save("train")
            pauses.append(time.perf_counter() - began)
            training.checkpoints.wait()
            saves.append(time.perf_counter() - began)
        began = time.perf_counter()
        training.start()
        load, share = time.perf_counter() - began, training.model.main_tables.plan.needs()[ranks.rank].device / 2**30
        if ranks.leads:
            pause, save = sorted(pauses)[1], sorted(saves)[1]
            figures = (
                f"{pause:.2f} | {pause / 60:.1%} | {save:.1f} | {load:.1f} | {share:.2f} | {peak_gib() - baseline:.2f}"
            )
            print(f"| {rows:,} | {figures} |")


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[2_000_000, 20_000_000])
    parser.add_argument("--ranks", type=int, default=2)
    options = parser.parse_args()
    print("| rows | pause, s | of a minute | save, s | check and load, s | rank's share, GiB | its peak, GiB |")
    print("|---" * 7 + "|", flush=True)
    for rows in options.rows:
        with tempfile.TemporaryDirectory() as folder:
            spawn(
                partial(measure, write_job(SHAPES["small"]._replace(items=rows), 1, Path(folder)), rows), options.ranks
            )


if __name__ == "__main__":
    main()
