"""Time dinrec's step on all of torchrun's ranks, with a shape's batch on each. Run it on clusters of several sizes.

torchrun ... -m benchmarks.scaling SHARED_FOLDER --shape ads
"""

import statistics
from argparse import ArgumentParser
from pathlib import Path

from benchmarks.contenders import Contender
from benchmarks.shapes import SHAPES, write_job
from dinrec.trainer.distributed.process import run_rank
from dinrec.trainer.distributed.ranks import joined, launcher_store


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="an empty folder that all nodes see")
    parser.add_argument("--shape", default="ads", choices=SHAPES)
    parser.add_argument("--items", type=int, default=10_000_000)
    options = parser.parse_args()
    with joined() as ranks:
        shape = SHAPES[options.shape]
        shape = shape._replace(batch_size=shape.batch_size * ranks.size, items=options.items)
        job_file = ranks.from_leader(lambda: write_job(shape, 8, options.folder))
        contender = Contender("dinrec, from Parquet", shape, job_file, 8, ranks)
        seconds = statistics.median(contender.turn() for _ in range(9))
        if ranks.leads:
            print(f"{ranks.size} ranks: {seconds * 1e3:.2f} ms a step, {shape.batch_size / seconds:,.0f} samples/s")


if __name__ == "__main__":
    run_rank(main, *launcher_store())
