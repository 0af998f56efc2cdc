"""Time whole commands from outside, with their peak memory, on a small and a large file.

python -m benchmarks.commands
"""

import subprocess
import sys
import tempfile
import time
from argparse import ArgumentParser
from pathlib import Path

from benchmarks.shapes import SHAPES, write_job

_MEASURE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def timed(*words: object) -> tuple[float, float]:
    """The seconds and the peak GiB of a dinrec command."""
    # Through a small process, because a child's peak memory starts at its parent's.
    command = [sys.executable, "-c", _MEASURE, sys.executable, "-m", "dinrec.launch", *map(str, words)]
    began, done = time.perf_counter(), subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return time.perf_counter() - began, int(done.stdout.split()[-1]) / 2**20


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
