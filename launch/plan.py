"""`dinrec plan`: what a job would need of a cluster that is not at hand."""

import re
from collections.abc import Mapping

import numpy as np
from rich.console import Console
from rich.table import Table as Grid

from dinrec.embeddings.capacity import USABLE, Cluster, require_room
from dinrec.embeddings.plan import Plan, joint_needs
from dinrec.inputs.errors import UserError
from dinrec.inputs.system.terminal import plain
from dinrec.trainer.job.config import Job
from dinrec.trainer.model.sharded import describe_tables
from dinrec.trainer.model.tower import new_tower
from dinrec.trainer.model.traffic import traffic
from dinrec.trainer.run.folder import prepare_job

GPUS = {
    "l4": 24,
    "a10": 24,
    "a100-40": 40,
    "l40s": 48,
    "a100": 80,
    "h100": 80,
    "h200": 141,
    "b200": 180,
}
"""GB of memory. FBGEMM from PyPI has no kernels for older GPUs, such as the T4 and the V100."""


def show_plan(job: Job, shape: str, gpu: str, host_gb: float, rows: Mapping[str, int]) -> None:
    cluster = _cluster(shape, gpu, host_gb)
    sizes, lengths = _sizes(job, rows)
    tower, counts = new_tower(job), {name: np.broadcast_to(1, size) for name, size in sizes.items()}
    plans = {
        tables.key: Plan(describe_tables(tower.spec, tables, counts, lengths), tables.dim, job.embeddings, cluster)
        for tables in tower.spec.table_sets
    }
    needs = joint_needs(plans.values())
    require_room(needs, cluster, job.embeddings)
    grid = Grid("table", "rows", "sharding", "ranks", "GiB on each")
    for tables in tower.spec.table_sets:
        plan = plans[tables.key]
        for feature, placement in plan.placements().items():
            name = plain(f"{feature} ({tables.name})" if tables.name else feature)
            first, *others = placement["ranks"]
            largest = max(need.device for need in plan.needs(feature).values())
            held_by = f"{first}-{others[-1]}" if others else str(first)
            grid.add_row(name, f"{sizes[feature]:,}", placement["sharding"], held_by, f"{largest / 2**30:,.2f}")
    Console().print(grid)
    device, host = np.max(list(needs.values()), 0) / 2**30
    print(f"The fullest GPU holds {device:,.2f} GiB of tables, and can spare {USABLE * cluster.memory / 2**30:,.1f}.")
    if host:
        print(f"Its rank keeps {host:,.2f} GiB in host memory.")
    step = traffic(job, plans, tower, cluster.ranks)
    print(
        f"In a step of {job.train.batch_size:,} samples, a GPU sends {step.sent / 2**20:,.1f} MiB on average, in "
        f"{step.collectives} collectives. Removing duplicate ids makes that less."
    )


def _cluster(shape: str, gpu: str, host_gb: float) -> Cluster:
    if not (match := re.fullmatch(r"([1-9]\d{0,2})x([1-9]\d?)", shape)):
        raise UserError(f"-j {shape}: expected NODESxGPUS, such as 4x8")
    if gpu.lower() not in GPUS and not gpu.isdecimal():
        raise UserError(f"--gpu {gpu}: expected its GB of memory, or a GPU that dinrec runs on: {', '.join(GPUS)}")
    nodes, per_node = map(int, match.groups())
    return Cluster(
        nodes * per_node, per_node, "cuda", 10**9 * (GPUS.get(gpu.lower()) or int(gpu)), int(1e9 * host_gb / per_node)
    )


def _sizes(job: Job, given: Mapping[str, int]) -> tuple[dict[str, int], dict[str, float]]:
    """Each table's rows and each history's mean length. If every table's size is known, no data is read."""
    features = job.named("id", "bag")
    if unknown := set(given) - set(features):
        raise UserError(f"--rows: {unknown.pop()!r} is not among {features}")
    sizes = {name: size for name in features if (size := given.get(name, job.all_features[name].hash))}
    if len(sizes) == len(features):
        return sizes, {name: history.max_length for name, history in job.all_histories.items()}
    data = prepare_job(job)
    lengths = {name: data.splits["train"].mean_length(name) for name in job.all_histories}
    return {name: len(vocabulary) for name, vocabulary in data.encoding.vocabularies.items()} | sizes, lengths
