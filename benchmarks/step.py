"""Time a training step of dinrec and of its peers in one run, and write a table and a plot.

python -m benchmarks.step --shapes small --ranks 1 --out results
"""

from argparse import ArgumentParser
from pathlib import Path

import torch

from benchmarks.contenders import OURS, PEERS, STOCK
from benchmarks.race import Race
from benchmarks.report import plot, profiles, table
from benchmarks.shapes import SHAPES


def main() -> None:
    everyone, gpu = [*OURS, *STOCK, *PEERS], torch.cuda.is_available()
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", default=["small"], choices=SHAPES)
    parser.add_argument("--contenders", nargs="+", choices=everyone, metavar="NAME", help="all if unset")
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--items", type=int, help="10M on a GPU and 2M on a CPU, if unset")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--kernels", type=int, default=10, help="on a GPU, how many of each contender's to list")
    parser.add_argument("--out", type=Path, help="a folder for step.md and step.png")
    options = parser.parse_args()
    names = options.contenders or [
        name for name in everyone if (gpu or "CUDA" not in name) and (options.ranks == 1 or name not in PEERS)
    ]
    with Race(options.shapes, names, options.ranks, options.items) as race:
        timings = race.run(options.rounds)
    print(table(timings))
    if options.out:
        options.out.mkdir(parents=True, exist_ok=True)
        (options.out / "step.md").write_text(f"{table(timings)}\n{profiles(timings, options.kernels)}")
        plot(timings, options.out / "step.png")
    if race.failed:
        raise SystemExit(f"These failed: {'; '.join(race.failed)}")


if __name__ == "__main__":
    main()
