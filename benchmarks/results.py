"""Train every model of docs/results.md over seeds, and write its table and learning curves.

python -m benchmarks.results DOWNLOADS --keep FOLDER
"""

import json
import logging
import multiprocessing
import os
import re
import statistics
import tempfile
import time
from argparse import ArgumentParser
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.tasks import TASKS
from dinrec import trainer
from dinrec.trainer import Job, load_job
from dinrec.trainer.evaluation.metrics import relative_improvement

PAGE = Path(__file__).parent.parent / "docs/results.md"
PEER = "DeepCTR-Torch, with L2"
_DPN = {"model.name": "dpn"}
VARIANTS = {
    "base": {"model.name": "base"},
    "DIN": {},
    "DIN, no MBA": {"embeddings.mba": 0},
    "DIN, PReLU": {"model.activation": "prelu"},
    "DIN, `outer`": {"model.attention": "outer"},
    "DIN, the paper's": {"model.paper": True},
    "DIN, 10 events": {"histories.clicks.max_length": 10},
    "DPN": _DPN,
    "DPN, no retrieval": _DPN | {"model.dpn.retrieval": False},
    "DPN, no refinement": _DPN | {"model.dpn.refinement": False},
    "DPN, no pattern attention": _DPN | {"model.dpn.pattern_attention": False},
}
_ABLATION = [name for name in VARIANTS if name.startswith("DPN")]
CASES = {
    "Beauty rows": ["base", "DIN", "DIN, no MBA", "DIN, PReLU", "DIN, `outer`", *_ABLATION, PEER],
    "Beauty rows, shuffled labels": ["DIN"],
    "Beauty rows, shuffled histories": ["DIN"],
    "Beauty log": ["DIN"],
    "MovieLens rows": ["base", "DIN", "DIN, no MBA", "DIN, the paper's", "DIN, 10 events", "DPN", PEER],
    "purchases": ["DIN", "DPN"],
    "planted patterns": ["DIN", *_ABLATION],
}
Results = dict[tuple[str, str], list[dict[str, Any]]]


def kept_at(folder: Path, task: str, variant: str, seed: int) -> Path:
    return folder / (re.sub(r"\W+", "-", f"{task} {variant} {seed}") + ".json")


def train_once(jobs: dict[str, Job], folder: Path, case: tuple[str, str, int]) -> None:
    task, variant, seed = case
    if kept_at(folder, *case).exists():
        return
    logging.disable(logging.WARNING)
    began = time.process_time()
    if variant == PEER:
        from benchmarks.peer_accuracy import train_deepctr

        result = train_deepctr(jobs[task], seed)
    else:
        with tempfile.TemporaryDirectory() as run:
            settings = VARIANTS[variant] | {"train.seed": seed}
            result = trainer.train(load_job(jobs[task].model_dump(exclude_unset=True), settings), run)
    kept_at(folder, *case).write_text(json.dumps(result | {"seconds": time.process_time() - began}))
    print(*case, f"valid {result['valid']['auc']:.4f}, test {result['test']['auc']:.4f}", flush=True)


def table(results: Results) -> str:
    def mean(runs: list[dict[str, Any]], metric: str) -> float:
        return statistics.mean(run["test"][metric] or 0 for run in runs)

    lines = ["| task | model | seeds | AUC | GAUC | log loss | calibration | RelaImpr | seconds |", "|---" * 9 + "|"]
    for (task, variant), runs in results.items():
        spread = f" ± {statistics.stdev(run['test']['auc'] for run in runs):.4f}" if len(runs) > 1 else ""
        base = results.get((task, "base"))
        cells = [
            task,
            variant,
            len(runs),
            f"{mean(runs, 'auc'):.4f}{spread}",
            f"{mean(runs, 'gauc'):.4f}" if mean(runs, "gauc") else "",
            f"{mean(runs, 'logloss'):.4f}",
            f"{mean(runs, 'calibration'):.3f}",
            f"{relative_improvement(mean(runs, 'auc'), mean(base, 'auc')):+.1%}" if base else "",
            f"{statistics.mean(run['seconds'] for run in runs):.0f}",
        ]
        lines.append(f"| {' | '.join(map(str, cells))} |")
    return "\n".join(lines) + "\n"


def plot(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    tasks = [task for task, variant in results if variant == "DIN, no MBA"]
    figure = Figure((4.5 * len(tasks), 3.2), layout="constrained")
    for task, axes in zip(tasks, figure.subplots(1, len(tasks), squeeze=False)[0], strict=True):
        for variant, label, colour in (("DIN", "MBA", "#1769aa"), ("DIN, no MBA", "no MBA", "#c0504d")):
            for seed, run in enumerate(results[task, variant]):
                aucs = [validation["auc"] for validation in run["validations"]]
                axes.plot(range(1, len(aucs) + 1), aucs, ".-", color=colour, label=None if seed else label)
        axes.set(title=task, xlabel="epoch", ylabel="validation AUC")
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("downloads", type=Path, help="a folder with the public files, at any depth")
    parser.add_argument("--keep", type=Path, required=True, help="for each run's metrics; a later call goes on")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", default="", metavar="REGEX", help='train only what matches "TASK: MODEL"')
    parser.add_argument("--processes", type=int, default=os.cpu_count(), help="runs side by side, a core each")
    options, results = parser.parse_args(), defaultdict(list)
    options.keep.mkdir(parents=True, exist_ok=True)
    cases = [(task, variant, seed) for task in CASES for variant in CASES[task] for seed in range(options.seeds)]
    due = [case for case in cases if re.search(options.only, "{}: {}".format(*case))]
    jobs = {task: TASKS[task](options.downloads) for task in {task for task, _, _ in due}}
    os.environ["OMP_NUM_THREADS"] = "1"
    with multiprocessing.get_context("spawn").Pool(options.processes) as pool:
        pool.map(partial(train_once, jobs, options.keep), sorted(due, key=lambda case: case[2]), chunksize=1)
    for case in cases:
        if (path := kept_at(options.keep, *case)).exists():
            results[case[:2]].append(json.loads(path.read_text()))
    PAGE.write_text(re.sub(r"^\| task \| model .*\n(\|.*\n)*", table(results), PAGE.read_text(), flags=re.MULTILINE))
    plot(results, PAGE.with_name("curves.png"))


if __name__ == "__main__":
    main()
