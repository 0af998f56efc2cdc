"""Time whole commands from outside, with their peak memory, on a small and a large file.

python -m benchmarks.commands
"""

import os
import subprocess
import sys
import tempfile
import time
from argparse import ArgumentParser
from pathlib import Path

from benchmarks.shapes import SHAPES, write_job


def timed(*words: object) -> tuple[float, float]:
    """The seconds and the peak GiB of a dinrec command."""
    with tempfile.TemporaryFile("w+") as output:
        began = time.perf_counter()
        process = subprocess.Popen(
            [sys.executable, "-m", "dinrec.launch", *map(str, words)], stdout=output, stderr=output
        )
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            output.seek(0)
            raise RuntimeError(output.read())
    return time.perf_counter() - began, usage.ru_maxrss / 2**20


def show(name: str, *words: object) -> float:
    seconds, peak = timed(*words)
    print(f"| {name} | {seconds:.1f} | {peak:.2f} |", flush=True)
    return seconds


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, nargs="+", default=[10, 900], help="of shape `small`, in each file")
    shape = SHAPES["small"]
    print("| command | seconds | peak GiB |\n|---|---|---|")
    show("`--help`", "--help")
    for batches in parser.parse_args().batches:
        with tempfile.TemporaryDirectory() as name:
            folder, rows = Path(name), f"{batches * shape.batch_size:,} rows"
            job, data, run = write_job(shape, batches, folder), folder / "train.parquet", folder / "run"
            show(f"`prepare`, {rows}", "prepare", job)
            whole = show(f"`train`, one epoch of {rows}", "train", job, "--out", run, "--set", "train.epochs=1")
            if batches > 100:
                short, _ = timed("train", job, "--out", folder / "short", "--set", "train.max_steps=100")
                print(f"| a step: that run minus one of 100 steps | {(whole - short) / (batches - 100):.4f} | |")
            show(f"`evaluate`, {rows}", "evaluate", run, "--data", data)
            show(f"`predict`, {rows}", "predict", run, data, "--out", folder / "scores.parquet")


if __name__ == "__main__":
    main()
