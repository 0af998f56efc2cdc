"""Time `prepare` beside reading the same file, beside an earlier release, and on one worker and two.

python -m benchmarks.prepare ids text log workers files loader growth epoch --against 7f13bd4
"""

import os
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from argparse import ArgumentParser
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import duckdb
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from benchmarks.commands import timed
from benchmarks.data import write_log
from benchmarks.shapes import SHAPES, write_job
from dinrec.inputs.loader import Loader, Share
from dinrec.inputs.prepare import prepare
from dinrec.inputs.system.memory import reuse_freed_memory
from dinrec.trainer import load_job

ADS = SHAPES["ads"]
BATCHES = 128
"""Of `ads`: a million rows."""
_READ = """
import sys, time, pyarrow.parquet as pq
began = time.process_time()
if sys.argv[2] == "whole":
    pq.read_table(sys.argv[1], use_threads=False)
else:
    sum(map(len, pq.ParquetFile(sys.argv[1]).iter_batches(16_384, use_threads=False)))
print(time.process_time() - began)
"""


class Cost(NamedTuple):
    wall: float
    cpu: float


class Bench:
    """Commands take turns, each time with an empty cache, and show their medians."""

    def __init__(self, folder: Path, against: str | None, rounds: int) -> None:
        self.folder, self._rounds, self.earlier = folder, rounds, None
        if against:
            self.earlier = folder / "earlier"
            self.earlier.mkdir()
            archive = subprocess.run(["git", "archive", against], capture_output=True, check=True).stdout
            subprocess.run(["tar", "x", "-C", self.earlier], input=archive, check=True)
        self.hashed = write_job(ADS, BATCHES, folder / "ads")
        self.rows = self.hashed.with_name("train.parquet")
        self.job = self.variant("vocabularies", "train.parquet")

    def variant(self, name: str, train: str) -> Path:
        """The job with vocabularies, on other files."""
        lines = self.hashed.read_text().replace("train.parquet", train).splitlines()
        path = self.hashed.with_name(f"{name}.toml")
        path.write_text("\n".join(line.partition(", hash")[0] + " }" if "hash" in line else line for line in lines))
        return path

    def command(self, job: Path, *more: object, cores: str | None = None) -> list[object]:
        pinned = ["taskset", "-c", cores] if cores else []
        return [*pinned, sys.executable, "-m", "dinrec.launch", "prepare", job, *more]

    def race(self, *commands: list[object]) -> list[Cost]:
        turns = [[self._cost(command) for command in commands] for _ in range(self._rounds)]
        return [Cost(*map(statistics.median, zip(*costs, strict=True))) for costs in zip(*turns, strict=True)]

    def beside_earlier(self, name: str, job: Path) -> None:
        assert self.earlier, "this needs --against"
        now, before = self.race(self.command(job), ["env", f"PYTHONPATH={self.earlier}/.typing", *self.command(job)])
        ratios = (
            f"{before.wall / now.wall:.1f}x as fast as the earlier release; {before.cpu / now.cpu:.1f}x in CPU time"
        )
        report(name, now, ratios)

    def clear(self) -> None:
        for path in [*self.folder.glob("*/cache"), *self.folder.glob("*/run")]:
            shutil.rmtree(path)

    def _cost(self, command: list[object]) -> Cost:
        self.clear()
        cpu, began = _children_cpu(), time.perf_counter()
        subprocess.run(list(map(str, command)), check=True, capture_output=True)
        return Cost(time.perf_counter() - began, _children_cpu() - cpu)


def _children_cpu() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def report(name: str, cost: Cost | None, ratio: str) -> None:
    print(f"| {name} | {f'{cost.wall:.1f} | {cost.cpu:.1f}' if cost else '|'} | {ratio} |", flush=True)


def ids(bench: Bench) -> None:
    for name, job in (("with vocabularies", bench.job), ("hashed", bench.hashed)):
        (cost,) = bench.race(bench.command(job, "--nproc", 1))
        ratios = []
        for way in ("whole", "in batches"):
            command = [sys.executable, "-c", _READ, bench.rows, way]
            read = statistics.median(float(subprocess.check_output(command)) for _ in range(3))
            ratios.append(f"{cost.cpu / read:.1f}x the CPU time of reading it {way} ({read:.1f} s)")
        report(f"1M rows of Parquet, {name}", cost, "; ".join(ratios))


def text(bench: Bench) -> None:
    table = pq.read_table(bench.rows)
    for name in ("user", "item", "category", "items", "categories"):
        column = table[name].combine_chunks()
        listed = name in ("items", "categories")
        words = pc.binary_join_element_wise(f"{name[0]}-", (column.values if listed else column).cast("str"), "")
        column = pa.LargeListArray.from_arrays(column.offsets, words) if listed else words
        table = table.set_column(table.column_names.index(name), name, column)
    pq.write_table(table, bench.rows.with_name("strings.parquet"), row_group_size=1 << 18)
    bench.beside_earlier("1M rows with string ids", bench.variant("strings", "strings.parquet"))
    lists = "array_to_string(items, '^') AS items, array_to_string(categories, '^') AS categories"
    query = f"SELECT * REPLACE ({lists}) FROM '{bench.rows}'"
    duckdb.sql(f"COPY ({query}) TO '{bench.rows.with_name('train.csv')}'")
    bench.beside_earlier("1M rows of CSV with text lists", bench.variant("csv", "train.csv"))


def log(bench: Bench) -> None:
    (bench.folder / "log").mkdir()
    bench.beside_earlier("a log of 20M events", write_log(bench.folder / "log", 20_000_000))


def workers(bench: Bench) -> None:
    """By Amdahl's law, a speed-up s on two workers means a serial part of 2 / s - 1."""
    first, second, *_ = sorted(os.sched_getaffinity(0))
    for batches in (BATCHES, 4 * BATCHES):
        job = write_job(ADS, batches, bench.folder / "workers")
        one, two = bench.race(
            bench.command(job, "--nproc", 1, cores=f"{first}"),
            bench.command(job, "--nproc", 2, cores=f"{first},{second}"),
        )
        gain = one.wall / two.wall
        report(f"{batches // BATCHES}M rows, two workers", two, f"{gain:.2f}x one; serial part {2 / gain - 1:.0%}")


def files(bench: Bench) -> None:
    table, parts = pq.read_table(bench.rows), bench.rows.with_name("parts")
    parts.mkdir()
    size = -(-len(table) // 2000)
    for number, start in enumerate(range(0, len(table), size)):
        pq.write_table(table.slice(start, size), parts / f"part-{number}.parquet")
    many, one = bench.race(bench.command(bench.variant("parts", "parts")), bench.command(bench.job))
    report("1M rows in 2,000 files", many, f"{many.wall / one.wall:.1f}x the time of one file")


def loader(bench: Bench) -> None:
    reuse_freed_memory()  # as training does
    batches, count = Loader(prepare(load_job(bench.job)), ADS.batch_size, 0, Share()), 0
    began = time.process_time()
    for step in range(batches.steps_per_epoch):
        samples = batches.batch(step).samples
        count += sum(len(ids) for name in samples.ids for ids, _ in samples.lookups(name))
    report("the loader alone", None, f"{count / (time.process_time() - began) / 1e6:.0f}M ids a CPU second")


def growth(bench: Bench) -> None:
    for batches in (BATCHES, 10 * BATCHES):
        job = write_job(ADS, batches, bench.folder / "growth")
        bench.clear()
        seconds, memory = timed("prepare", job, "--nproc", 1)
        bench.clear()
        largest = 0
        with subprocess.Popen(list(map(str, bench.command(job))), stdout=subprocess.DEVNULL) as process:
            while process.poll() is None:
                largest = max(largest, _disk(job.with_name("cache")))
                time.sleep(0.05)
        disk = f"the disk at most {largest / _disk(job.with_name('cache')):.2f}x the result"
        report(f"{batches // BATCHES}M rows", None, f"{seconds:.1f} s on one worker, {memory:.2f} GiB; {disk}")


def _disk(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):
                total += 512 * Path(parent, name).stat().st_blocks
    return total


def epoch(bench: Bench) -> None:
    job = write_job(SHAPES["small"], 512, bench.folder / "epoch")
    train = ["-m", "dinrec.launch", "train", job, "--out", job.with_name("run"), "--set", "train.epochs=1"]
    ours, stock = bench.race([sys.executable, *train], [sys.executable, "-m", "benchmarks.stock_epoch", job.parent])
    report("a cold epoch of 524,288 rows at `small`", ours, f"{stock.wall / ours.wall:.1f}x as fast as stock TorchRec")


BENCHMARKS = {each.__name__: each for each in (ids, text, log, workers, files, loader, growth, epoch)}


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=BENCHMARKS)
    parser.add_argument("--against", metavar="COMMIT", help="the earlier release, for `text` and `log`")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print("| input | seconds | CPU seconds | ratio |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder), options.against, options.rounds)
        for name in options.names:
            BENCHMARKS[name](bench)


if __name__ == "__main__":
    main()
