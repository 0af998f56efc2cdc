"""Time whole commands and Python calls from outside, with their peak memory, on a small and a large file.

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


def timed(*words: object, program: tuple[str, str] = ("-m", "dinrec.launch")) -> tuple[float, float]:
    """The seconds and the peak GiB of a dinrec command."""
    # Through a small process, because a child's peak memory starts at its parent's.
    command = [sys.executable, "-c", _MEASURE, sys.executable, *program, *map(str, words)]
    began, done = time.perf_counter(), subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return time.perf_counter() - began, int(done.stdout.split()[-1]) / 2**20


def show(name: str, *words: object) -> None:
    seconds, peak = timed(*words)
    print(f"| {name} | {seconds:.1f} | {peak:.2f} |", flush=True)


def on_a_file(batches: int, folder: Path) -> dict[str, tuple[float, float]]:
    """Every command and Python call that has an input."""
    job, data, run = write_job(SHAPES["small"], batches, folder), folder / "train.parquet", folder / "run"
    model, scores = folder / "model", folder / "scores.parquet"
    commands = {
        "init": ("init", data, "--label", "label"),
        "prepare": ("prepare", job),
        "plan": ("plan", job, "-j", "4x8"),
        "train, one epoch": ("train", job, "--out", run, "--set", "train.epochs=1"),
        "train, 100 steps at most": (
            "train",
            job,
            "--out",
            folder / "short",
            "--set",
            "train.epochs=1",
            "train.max_steps=100",
        ),
        "evaluate": ("evaluate", run, "--data", data),
        "predict RUN": ("predict", run, data, "--out", scores),
        "explain, the last row": ("explain", run, data, "--row", batches * SHAPES["small"].batch_size - 1),
        "report": ("report", run),
        "export": ("export", run, "--out", model),
        "predict MODEL": ("predict", model, data, "--out", scores),
    }
    calls = {
        "load_job(table)": f"trainer.load_job({str(job)!r}, {{'data.train': table, 'data.cache': {str(folder)!r}}})",
        "evaluate(table)": f"trainer.evaluate({str(run)!r}, table)",
        "predict(table)": f"trainer.predict({str(run)!r}, table)",
        "Scorer.score(table)": f"from dinrec.serving import Scorer; Scorer({str(model)!r}).score(table)",
    }
    start = f"import pyarrow.parquet as pq; from dinrec import trainer; table = pq.read_table({str(data)!r}); "
    found = {name: timed(*words) for name, words in commands.items()}
    return found | {name: timed(program=("-c", start + call)) for name, call in calls.items()}


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, nargs="+", default=[10, 900], help="of shape `small`, in each file")
    columns = {}
    for batches in parser.parse_args().batches:
        with tempfile.TemporaryDirectory() as folder:
            columns[f"{batches * SHAPES['small'].batch_size:,} rows"] = on_a_file(batches, Path(folder))
    print(f"| seconds, peak GiB | {' | '.join(columns)} |\n{'|---' * (1 + len(columns))}|")
    for name in next(iter(columns.values())):
        print(f"| {name} |", *("{:.1f}, {:.2f} |".format(*column[name]) for column in columns.values()))
    show("--help", "--help")


if __name__ == "__main__":
    main()
