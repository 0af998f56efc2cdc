"""Compare the models and their parts over seeds, and write the table and the learning curves.

python -m benchmarks.results NAME=JOB.toml ... --out results
"""

import logging
import multiprocessing
import os
import statistics
import tempfile
from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from dinrec.trainer.metrics import relative_improvement

_DPN = {"model.name": "dpn"}
VARIANTS = {
    "base": {"model.name": "base"},
    "DIN": {},
    "DIN, no MBA": {"embeddings.mba": 0},
    "DIN, PReLU": {"model.activation": "prelu"},
    "DIN, outer": {"model.attention": "outer"},
    "DIN, the paper's": {"model.paper": True, "model.attention": "concat"},
    "DPN": _DPN,
    "DPN, no retrieval": _DPN | {"model.dpn.retrieval": False},
    "DPN, no refinement": _DPN | {"model.dpn.refinement": False},
    "DPN, no pattern attention": _DPN | {"model.dpn.pattern_attention": False},
}


def trained(task: tuple[str, str, int]) -> dict[str, Any]:
    from dinrec.trainer import load_job, train

    job_file, variant, seed = task
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        return train(load_job(job_file, VARIANTS[variant] | {"train.seed": seed}), folder)


def row(data: str, variant: str, runs: list[dict[str, Any]], base: list[dict[str, Any]] | None) -> str:
    def mean(metric: str, runs: list[dict[str, Any]] = runs) -> float:
        return statistics.mean(run["test"][metric] or 0 for run in runs)

    spread = f" ± {statistics.stdev(run['test']['auc'] for run in runs):.4f}" if len(runs) > 1 else ""
    gain = f"{relative_improvement(mean('auc'), mean('auc', base)):+.1%}" if base else ""
    figures = f"{mean('auc'):.4f}{spread} | {mean('gauc'):.4f} | {mean('logloss'):.4f} | {gain}"
    return f"| {data} | {variant} | {len(runs)} | {figures} |"


def plot(results: dict[tuple[str, str], list[dict[str, Any]]], path: Path) -> None:
    from matplotlib.figure import Figure

    names = list(dict.fromkeys(data for data, _ in results))
    figure = Figure((5.5 * len(names), 3.4), layout="constrained")
    for name, axes in zip(names, figure.subplots(1, len(names), squeeze=False)[0], strict=True):
        for (data, variant), runs in results.items():
            if data == name:
                aucs = [validation["auc"] for validation in runs[0]["validations"]]
                axes.plot(range(1, len(aucs) + 1), aucs, marker="o", markersize=3, label=variant)
        axes.set(title=name, xlabel="epoch", ylabel="validation AUC")
        axes.legend(frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="+", metavar="NAME=JOB")
    parser.add_argument("--variants", nargs="+", default=list(VARIANTS), choices=VARIANTS, metavar="NAME")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--processes", type=int, default=os.cpu_count(), help="runs side by side, a core each")
    parser.add_argument("--out", type=Path, help="a folder for results.md and curves.png")
    options, results = parser.parse_args(), {}
    jobs = dict(job.split("=", 1) for job in options.jobs)
    cases = [(data, variant) for data in jobs for variant in options.variants]
    lines = ["| data | model | seeds | test AUC | GAUC | log loss | RelaImpr |", "|---" * 7 + "|"]
    os.environ["OMP_NUM_THREADS"] = "1"
    with multiprocessing.get_context("spawn").Pool(options.processes) as pool:
        runs = pool.imap(
            trained, [(jobs[data], variant, seed) for data, variant in cases for seed in range(options.seeds)]
        )
        for data, variant in cases:
            results[data, variant] = [next(runs) for _ in range(options.seeds)]
            lines.append(row(data, variant, results[data, variant], results.get((data, "base"))))
            print(lines[-1], flush=True)
    if options.out:
        options.out.mkdir(parents=True, exist_ok=True)
        (options.out / "results.md").write_text("\n".join(lines) + "\n")
        plot(results, options.out / "curves.png")


if __name__ == "__main__":
    main()
